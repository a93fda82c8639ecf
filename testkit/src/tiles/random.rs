//! Seeded programs that chain tile ops at random, so that layouts meet in ways that no example has.

use std::rc::Rc;

use phobos_ir::Scalar::F32;

use super::case::{Case, Tensor};
use super::examples::inner;

const PROGRAMS: u64 = 40;
const SIDE: usize = 72;

/// The tensor `X`, which the program reads and writes, followed by its variables.
type State = Vec<Tensor>;
type Step = Rc<dyn Fn(&mut State)>;
type Element = Rc<dyn Fn(&State, usize, usize) -> f64>;

struct Writer {
    seed: u64,
    extents: [usize; 3],
    /// Of the variables `t1`, `t2` and so on.
    shapes: Vec<[usize; 2]>,
}

impl Writer {
    fn below(&mut self, limit: usize) -> usize {
        self.seed = self.seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.seed >> 33) as usize % limit
    }

    fn extent(&mut self) -> usize {
        self.extents[self.below(3)]
    }

    /// A variable of this shape, if there is one.
    fn variable(&mut self, shape: [usize; 2]) -> Option<usize> {
        let fitting: Vec<_> =
            (1..).zip(&self.shapes).filter(|(_, it)| **it == shape).map(|(v, _)| v).collect();
        (!fitting.is_empty()).then(|| fitting[self.below(fitting.len())])
    }

    /// An expression whose values are whole and small, and so exact on tensor cores.
    fn expression(&mut self, [rows, columns]: [usize; 2], depth: usize) -> (String, Element) {
        let clamped = |text: String, at: Element| -> (String, Element) {
            (format!("min(max({text}, -40.0), 40.0)"), Rc::new(move |s, i, j| at(s, i, j).clamp(-40.0, 40.0)))
        };
        match if depth == 0 { self.below(3) } else { 2 + self.below(7) } {
            0 => {
                let (top, left) = (self.below(3) * 4, self.below(3) * 7);
                let at = move |s: &State, i, j| {
                    if top + i < SIDE && left + j < SIDE { s[0].at(top + i, left + j) } else { 0.0 }
                };
                (format!("X[{top} :+ {rows}, {left} :+ {columns}]"), Rc::new(at))
            }
            1 | 2 => match self.variable([rows, columns]) {
                Some(v) => (format!("t{v}"), Rc::new(move |s, i, j| s[v].at(i, j))),
                None if self.below(2) == 0 => {
                    (format!("f32(iota({rows}, {columns}, 0) % 3)"), Rc::new(|_, i, _| (i % 3) as f64))
                }
                None => self.expression([rows, columns], 0),
            },
            3 => {
                let (text, at) = self.expression([columns, rows], depth - 1);
                (format!("transpose({text})"), Rc::new(move |s, i, j| at(s, j, i)))
            }
            4 => {
                let other = [[rows, columns], [1, columns], [rows, 1]][self.below(3)];
                let ((a, a_at), (b, b_at)) =
                    (self.expression([rows, columns], depth - 1), self.expression(other, depth - 1));
                clamped(
                    format!("{a} - {b}"),
                    Rc::new(move |s, i, j| a_at(s, i, j) - b_at(s, i % other[0], j % other[1])),
                )
            }
            5 => {
                let width = self.extent();
                let ((a, a_at), (b, b_at)) =
                    (self.expression([rows, columns], 0), self.expression([rows, width], 0));
                let at =
                    move |s: &State, i, j| a_at(s, i, j) + (0..width).map(|k| b_at(s, i, k)).sum::<f64>();
                clamped(format!("{a} + rowsum({b})"), Rc::new(at))
            }
            kind => {
                let (k, transposed) = (self.extent(), kind == 6);
                let (a, a_at) = self.expression([rows, k], 0);
                let (b, b_at) = self.expression(if transposed { [columns, k] } else { [k, columns] }, 0);
                let at = move |s: &State, i, j| {
                    let row: Vec<_> = (0..k).map(|k| a_at(s, i, k)).collect();
                    inner(&row, |k| if transposed { b_at(s, j, k) } else { b_at(s, k, j) })
                };
                clamped(format!("{}({a}, {b})", if transposed { "dot_t" } else { "dot" }), Rc::new(at))
            }
        }
    }

    /// Sets variable `v`.
    fn assignment(&mut self, v: usize, shape: [usize; 2]) -> (String, Step) {
        let (text, at) = self.expression(shape, 2);
        let step = move |s: &mut State| {
            let value = Tensor::matrix(F32, shape[0], shape[1], |i, j| at(s, i, j));
            s.resize(s.len().max(v + 1), value.clone());
            s[v] = value;
        };
        (format!("t{v} = {text}\n"), Rc::new(step))
    }

    fn statement(&mut self, depth: usize) -> (String, Step) {
        let v = 1 + self.below(self.shapes.len());
        let [rows, columns] = self.shapes[v - 1];
        match self.below(if depth == 0 { 6 } else { 9 }) {
            0 => {
                let (top, left) = (self.below(2) * 8, self.below(2) * 3);
                let step = move |s: &mut State| {
                    let inside = |i: usize, j: usize| {
                        (top..top + rows).contains(&i) && (left..left + columns).contains(&j)
                    };
                    s[0] = Tensor::matrix(F32, SIDE, SIDE, |i, j| {
                        if inside(i, j) { s[v].at(i - top, j - left) } else { s[0].at(i, j) }
                    });
                };
                (format!("X[{top} :+ {rows}, {left} :+ {columns}] = t{v}\n"), Rc::new(step))
            }
            1 => {
                let (row, column) = (self.below(rows), self.below(columns));
                let text =
                    format!("if ctx.thread == ctx.threads - 3 {{ t{v}[0, 0] = -t{v}[{row}, {column}] }}\n");
                (text, Rc::new(move |s| s[v].values[0] = -s[v].at(row, column)))
            }
            2..5 => self.assignment(v, [rows, columns]),
            // A loop that can be pipelined.
            5 => {
                let (piece, end) = (self.extent().max(8), [40, SIDE, 0][self.below(5) % 3]);
                let text = format!(
                    "for k in range(two - 2, {end}, {piece}) {{ t{v} += dot(X[0 :+ {rows}, k :+ {piece}], X[k :+ {piece}, 0 :+ {columns}]) }}\n\
                     t{v} = min(max(t{v}, -40.0), 40.0)\n"
                );
                let depth = end.next_multiple_of(piece).min(SIDE);
                let step = move |s: &mut State| {
                    let at = |i, j| s[v].at(i, j) + inner(&s[0].row(i)[..depth], |k| s[0].at(k, j));
                    s[v] = Tensor::matrix(F32, rows, columns, |i, j| at(i, j).clamp(-40.0, 40.0));
                };
                (text, Rc::new(step))
            }
            _ => {
                let heads = [
                    ("for i in range(0, two)", 2),
                    ("for i in range(2, two)", 0),
                    ("if two == 2", 1),
                    ("if two == 3", 0),
                ];
                let (head, times) = heads[self.below(6) % 4];
                let (texts, steps): (String, Vec<_>) = (0..2).map(|_| self.statement(depth - 1)).unzip();
                let step =
                    move |s: &mut State| (0..times).for_each(|_| steps.iter().for_each(|step| step(s)));
                (format!("{head} {{\n{texts}}}\n"), Rc::new(step))
            }
        }
    }
}

pub fn program(seed: u64) -> Case {
    let mut writer = Writer { seed, extents: [0; 3], shapes: Vec::new() };
    writer.extents =
        [[1, 3, 8, 16], [16, 20, 32, 33], [12, 32, 48, 64]].map(|choices| choices[writer.below(4)]);
    let mut before = Tensor::random(F32, &[SIDE, SIDE], seed);
    before.values.iter_mut().for_each(|value| *value = (*value * 2.0).round());
    let (mut body, mut state) = (String::new(), vec![before.clone()]);
    for turn in 1..=9 {
        let shape = [writer.extent(), writer.extent()];
        let (text, step) = if turn <= 4 { writer.assignment(turn, shape) } else { writer.statement(2) };
        body += &if turn <= 4 { format!("var {text}") } else { text };
        writer.shapes.extend((turn <= 4).then_some(shape));
        step(&mut state);
    }
    let outputs: String =
        (1..).zip(&writer.shapes).map(|(v, shape)| format!(", Y{v}: tensor<f32>{shape:?}")).collect();
    body.extend((1..=4).map(|v| format!("Y{v}[:, :] = t{v}\n")));
    let (threads, cores) =
        ([64, 96, 128, 256][writer.below(4)], ["", "@tensorcore(f16)", "", "@tensorcore"][writer.below(4)]);
    let source = format!(
        "@launch({threads}) @grid(1) @dynshared {cores}\nkernel k(two: i32, X: tensor<f32>[M, N]{outputs}) {{\n{body}}}"
    );
    let mut case = Case::new("random", &source).scalar(2).updated(&before, state.remove(0));
    case.name = source;
    state.into_iter().fold(case, Case::output)
}

pub fn programs() -> Vec<Case> {
    (0..PROGRAMS).map(program).collect()
}
