//! Each kind of tile op, over shapes, types and block sizes that are awkward for layouts.

use phobos_ir::Scalar::{self, BF16, F16, F32, F64, I8, I32, I64};

use super::case::{Case, Tensor};
use super::examples::inner;

/// Rows, columns and threads.
const SHAPES: [[usize; 3]; 9] = [
    [1, 1, 64],
    [1, 300, 128],
    [37, 1, 32],
    [3, 5, 96],
    [16, 64, 128],
    [24, 40, 192],
    [64, 8, 256],
    [5, 96, 160],
    [2, 512, 1024],
];

/// A kernel of one block, with tiles of `R` by `C` elements of `T`. Types take turns over the shapes.
fn over_shapes(
    name: &str,
    types: &[Scalar],
    kernel: &str,
    finish: impl Fn(Case, Tensor, [usize; 2]) -> Case,
) -> Vec<Case> {
    let source = format!("param R; param C; param T; param THREADS\n@launch(THREADS)\n@grid(1)\n{kernel}");
    let case = |(&[rows, columns, threads], &element): (&[usize; 3], &Scalar)| {
        let case = Case::new(name, &source)
            .set("R", rows)
            .set("C", columns)
            .set("THREADS", threads)
            .set("T", element);
        finish(case, Tensor::random(element, &[rows, columns], 7), [rows, columns])
    };
    SHAPES.iter().zip(types.iter().cycle()).map(case).collect()
}

pub fn windows() -> Vec<Case> {
    let kernel = "kernel shift(X: tensor<T>[M, N], Y: tensor<T>[M, N], down: i32, right: i32) {
      Y[0 :+ R, 0 :+ C] = X[down :+ R, right :+ C] + 1
    }";
    let cases =
        [(0, 0, 0), (-1, 8, 8), (1, -3, 1), (0, -16, -1)].map(|(down, right, wider): (i32, i32, isize)| {
            over_shapes("shift", &[F32, I8, F16, F64], kernel, |case, x, [rows, columns]| {
                let width = columns.saturating_add_signed(wider).max(1);
                let x = Tensor::random(x.element, &[rows, width], 3);
                let read = |i: usize, j: usize| {
                    let (i, j) =
                        (i.checked_add_signed(down as isize)?, j.checked_add_signed(right as isize)?);
                    (i < rows && j < width).then(|| x.at(i, j))
                };
                let y = Tensor::matrix(x.element, rows, width, |i, j| {
                    if j < columns { read(i, j).unwrap_or(0.0) + 1.0 } else { 99.0 }
                });
                case.input(&x).output(y).scalar(down).scalar(right)
            })
        });
    cases.into_iter().flatten().collect()
}

pub fn reductions() -> Vec<Case> {
    let kernel =
        "kernel reduce(X: tensor<T>[R, C], sums: tensor<T>[R], Y: tensor<T>[R, C], all: tensor<T>[1]) {
      var x = X[:, :]
      sums[:] = rowsum(x)
      let least = transpose(rowmin(transpose(x + 20)))
      Y[:, :] = x - rowmax(x - 20) + least + max(x)
      let total = sum(x)
      if ctx.thread == ctx.threads - 1 { all[0] = total }
    }";
    over_shapes("reduce", &[F32, I32, F16, I64, F64], kernel, |case, x, [rows, columns]| {
        let most = |values: &[f64]| values.iter().copied().fold(f64::MIN, f64::max);
        let least = |j| (0..rows).map(|i| x.at(i, j)).fold(f64::MAX, f64::min);
        let sums = Tensor::matrix(x.element, 1, rows, |_, i| x.row(i).iter().sum()).reshaped(&[rows]);
        let y = Tensor::matrix(x.element, rows, columns, |i, j| {
            x.at(i, j) - most(x.row(i)) + least(j) + most(&x.values) + 40.0
        });
        let all = Tensor::matrix(x.element, 1, 1, |_, _| x.values.iter().sum()).reshaped(&[1]);
        case.input(&x).output(sums).output(y).output(all)
    })
}

pub fn rearrangements() -> Vec<Case> {
    let kernel = "kernel turn(X: tensor<T>[R, C], Y: tensor<T>[C, R], Z: tensor<T>[R, C]) {
      var x = X[:, :]
      Y[:, :] = where(transpose(x > 0), transpose(x), T(iota(C, R, 0) % 7))
      Z[:, :] = tril(x) + X[:, 0 :+ 1] * X[0 :+ 1, :]
    }";
    over_shapes("turn", &[F16, F32, I8, F64], kernel, |case, x, [rows, columns]| {
        let y = Tensor::matrix(x.element, columns, rows, |j, i| {
            if x.at(i, j) > 0.0 { x.at(i, j) } else { (j % 7) as f64 }
        });
        let z = Tensor::matrix(x.element, rows, columns, |i, j| {
            f64::from(j <= i) * x.at(i, j) + x.at(i, 0) * x.at(0, j)
        });
        case.input(&x).output(y).output(z)
    })
}

/// Tiles and lanes take turns on the same memory. The simulator reports any barrier that is missing.
pub fn orderings() -> Vec<Case> {
    let kernel = "kernel rotate(X: tensor<T>[R, C], rounds: i32) {
      for round in range(0, rounds) {
        X[:, :] = X[:, 1 :+ C]
        if ctx.thread == ctx.threads - 1 { X[0, C - 1] = X[R - 1, 0] + 1 }
      }
    }";
    let mut cases = over_shapes("rotate", &[F32, I32], kernel, |case, x, [rows, columns]| {
        let after = (0..3).fold(x.clone(), |x, _| {
            let mut moved =
                Tensor::matrix(x.element, rows, columns, |i, j| x.row(i).get(j + 1).copied().unwrap_or(0.0));
            moved.values[columns - 1] = moved.at(rows - 1, 0) + 1.0;
            moved
        });
        case.updated(&x, after).scalar(3)
    });
    let kernel = "kernel mirror(X: tensor<T>[R, C], Y: tensor<T>[R, C], rounds: i32) {
      var from = X[:, :]
      for round in range(0, rounds) {
        var to: tile<T>[R, C] = 0
        for i in range(ctx.thread, R * C, ctx.threads) { to[i / C, i % C] = from[R - 1 - i / C, C - 1 - i % C] }
        from = to + 1
      }
      if ctx.thread >= R { return }
      for j in range(0, C) { Y[ctx.thread, j] = from[ctx.thread, j] }
    }";
    let mirrors = over_shapes("mirror", &[F32, I8, F16], kernel, |case, x, [rows, columns]| {
        let at = |i: usize, j| {
            if rows > 32 && i >= 32 && columns == 1 {
                99.0
            } else {
                x.at(rows - 1 - i, columns - 1 - j) + 3.0
            }
        };
        case.input(&x).output(Tensor::matrix(x.element, rows, columns, at)).scalar(3)
    });
    cases.extend(mirrors);
    cases
}

const PRODUCTS: &str = "param M; param N; param BK; param T; param SUM; param FORM; param THREADS
@launch(THREADS)
@grid(1)
ATTRIBUTES
kernel products(A: tensor<T>[M, K], At: tensor<T>[K, M], B: tensor<T>[K, N], Bt: tensor<T>[N, K], C: tensor<SUM>[M, N]) {
  var total = C[:, :]
  for k in range(0, K, BK) {
    let a = A[:, k :+ BK]
    let b = B[k :+ BK, :]
    if FORM == 0 { total += dot(a, b) }
    if FORM == 1 { total += dot_t(a, Bt[:, k :+ BK]) }
    if FORM == 2 { total += dot(transpose(At[k :+ BK, :]), b) }
    if FORM == 3 { total += dot(a * 2, b) - dot(SUM(a), transpose(Bt[:, k :+ BK])) }
  }
  C[:, :] = total
}";

pub fn products() -> Vec<Case> {
    let shapes = [
        [1, 1, 1, 32],
        [1, 72, 16, 128],
        [5, 3, 6, 64],
        [48, 40, 24, 96],
        [64, 64, 32, 128],
        [16, 8, 128, 256],
        [96, 24, 8, 192],
    ];
    // So broad that a product by FMA stages its operands by rows, in each of the four forms.
    let broad = [[80, 96, 6, 128], [64, 32, 16, 96], [64, 64, 8, 32], [96, 160, 12, 256]];
    let kinds = [
        (F16, F32, "@tensorcore"),
        (F32, F32, ""),
        (BF16, F32, "@tensorcore\n@pipeline(4)"),
        (F32, F32, "@tensorcore\n@pipeline(off)"),
        (I8, I32, "@pipeline(2)"),
        (F64, F64, "@tensorcore\n@dynshared"),
        (F32, F32, "@tensorcore\n@dynshared"),
        (F32, F32, "@tensorcore(f16)"),
    ];
    let mut cases = Vec::new();
    for (turn, (element, sum, attributes)) in kinds.into_iter().enumerate() {
        let shapes = shapes.into_iter().chain(broad.into_iter().filter(|_| attributes.is_empty()));
        for (form, [m, n, bk, threads]) in (turn..).zip(shapes) {
            let k = if form % 3 == 0 { 3 * bk + 1 } else { 5 * bk };
            let (a, b, c) = (
                Tensor::random(element, &[m, k], 1),
                Tensor::random(element, &[k, n], 2),
                Tensor::random(sum, &[m, n], 3),
            );
            let (at, bt) = (
                Tensor::matrix(element, k, m, |i, j| a.at(j, i)),
                Tensor::matrix(element, n, k, |i, j| b.at(j, i)),
            );
            let after = Tensor::matrix(sum, m, n, |i, j| c.at(i, j) + inner(a.row(i), |k| b.at(k, j)));
            let case = Case::new("products", &PRODUCTS.replace("ATTRIBUTES", attributes));
            let case = case
                .set("M", m)
                .set("N", n)
                .set("BK", bk)
                .set("T", element)
                .set("SUM", sum)
                .set("FORM", form % 4);
            cases.push(
                case.set("THREADS", threads).input(&a).input(&at).input(&b).input(&bt).updated(&c, after),
            );
        }
    }
    cases
}

/// One product feeds the next, in nested loops, with an operand that never changes and pages from a table.
const CHAIN: &str = "param M; param D; param BN; param THREADS
@launch(THREADS)
@grid(1)
@dynshared
ATTRIBUTES
kernel chain(Q: tensor<f16>[M, D], P: tensor<f16>[_, D], pages: tensor<i32>[PAGES], O: tensor<f32>[M, D], rounds: i32) {
  var out: tile<f32>[M, D] = 0.0
  for round in range(0, rounds) {
    for page in range(round, PAGES) {
      let first = pages[page] * BN
      let scores = dot_t(Q[:, :], P[first :+ BN, :])
      out += dot(scores - rowmax(scores), f32(P[first :+ BN, :]))
    }
  }
  O[:, :] = out
}";

pub fn chains() -> Vec<Case> {
    let pages = Tensor { element: I32, shape: vec![4], values: vec![2.0, 0.0, 3.0, 1.0] };
    let shapes = [[64, 32, 32, 128], [16, 16, 64, 128], [3, 24, 20, 32], [32, 8, 8, 64]];
    let case = |attributes, [m, d, bn, threads]: [usize; 4]| {
        let (q, p) = (Tensor::random(F16, &[m, d], 1), Tensor::random(F16, &[4 * bn, d], 2));
        let from_page = |i: usize, j: usize, page: usize| {
            let first = pages.values[page] as usize * bn;
            let scores: Vec<_> = (0..bn).map(|key| inner(q.row(i), |k| p.at(first + key, k))).collect();
            let peak = scores.iter().copied().fold(f64::MIN, f64::max);
            (0..bn).map(|key| (scores[key] - peak) * p.at(first + key, j)).sum::<f64>()
        };
        let o = Tensor::matrix(F32, m, d, |i, j| {
            (0..5).flat_map(|round| round..4).map(|page| from_page(i, j, page)).sum()
        });
        let case = Case::new("chain", &CHAIN.replace("ATTRIBUTES", attributes));
        case.set("M", m)
            .set("D", d)
            .set("BN", bn)
            .set("THREADS", threads)
            .input(&q)
            .input(&p)
            .input(&pages)
            .output(o)
            .scalar(5)
    };
    ["@tensorcore(f16)", "@tensorcore", ""]
        .into_iter()
        .flat_map(|attributes| shapes.map(|shape| case(attributes, shape)))
        .collect()
}
