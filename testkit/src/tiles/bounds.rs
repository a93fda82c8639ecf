//! A view ends where it says, and an index outside is outside in any integer type.

use phobos_ir::Scalar::{self, F16, F32, I8, I32, I64, U8, U32, U64};

use super::case::{Case, Tensor};
use super::library::{case, list};

/// Views that lie inside an axis of 12, cross either end, are empty, or run backwards.
const VIEWS: [[i32; 2]; 7] = [[0, 10], [4, 8], [3, 6], [9, 20], [-2, 5], [5, 5], [8, 3]];

/// Where position `at` of the view `first : end` is in an axis of `length`, if it exists.
fn locate([first, end]: [i32; 2], at: i32, length: usize) -> Option<usize> {
    (at >= 0 && first + at < end)
        .then(|| usize::try_from(first + at).ok())
        .flatten()
        .filter(|&at| at < length)
}

/// Loads, stores and gathers through a view of each axis, whose bounds are constants or scalars.
pub fn views_of_views() -> Vec<Case> {
    let x = Tensor::random(F32, &[12, 12, 12], 1);
    let mut cases = Vec::new();
    for (turn, axis) in (0..3 * VIEWS.len()).map(|turn| (turn, turn % 3)) {
        let view @ [first, end] = VIEWS[turn / 3];
        let (plane, top, left) = (2 + turn as i32 % 2 * 2, turn as i32 % 4 - 1, [0, -1, 4][turn / 2 % 3]);
        let source = |i: usize, j: usize| {
            let mut position = [plane, top + i as i32, left + j as i32].into_iter().enumerate();
            position.try_fold(0, |offset, (own, at)| {
                Some(12 * offset + locate(if own == axis { view } else { [0, 12] }, at, 12)?)
            })
        };
        let read = Tensor::matrix(F32, 8, 16, |i, j| source(i, j).map_or(0.0, |at| x.values[at]));
        let mut after = x.clone();
        (0..8 * 16).filter_map(|at| source(at / 16, at % 16)).for_each(|at| after.values[at] = 7.0);

        let mut subscripts = [":".to_owned(), ":".to_owned(), ":".to_owned()];
        subscripts[axis] = if turn % 4 < 2 { "first : end".to_owned() } else { format!("{first} : {end}") };
        let body = format!(
            "let mine = X[{}]
            Y[:, :] = mine[plane, {top} :+ 8, {left} :+ 16]
            Z[:, :] = gather(mine[plane], {top} + iota(8, 1, 0), {left} + iota(1, 16, 1))
            mine[plane, {top} :+ 8, {left} :+ 16] = 7.0",
            subscripts.join(", ")
        );
        let parameters = "X: tensor<f32>[P, M, N], Y: tensor<f32>[8, 16], Z: tensor<f32>[8, 16], first: i32, end: i32, plane: i32";
        let case = case("view", 64, parameters, &body).updated(&x, after).output(read.clone()).output(read);
        cases.push(case.scalar(first).scalar(end).scalar(plane));
    }

    // Sequences of different lengths, laid end to end.
    let ragged = "@grid(B) kernel k(X: tensor<f32>[T], Starts: tensor<i32>[_], Y: tensor<f32>[B]) {
      let sequence = X[Starts[ctx.block.x] : Starts[ctx.block.x + 1]]
      Y[ctx.block.x] = sum(sequence[0 :+ 32])
    }";
    let sums =
        Case::new("ragged", ragged).input(&list(F32, [1.0; 40])).input(&list(I32, [0.0, 10.0, 30.0, 30.0]));
    cases.push(sums.output(list(F32, [10.0, 20.0, 0.0])));

    // Every enclosing view counts, in a function, under another shape, and in shared memory.
    let counting = list(F32, (1..=16).map(f64::from));
    for (body, kept) in [
        ("Y[:] = X[2 : 6][1 : 12][-3 :+ 16]", 4..7),
        ("fn pad(v: tensor<f32>[_]) { Y[:] = v[-5 :+ 16] }; pad(X[5 :+ 3])", 6..9),
        ("Y[:] = gather(X[3 : 9][1 :+ 8], iota(16) - 4)", 5..10),
        ("Y[:] = (X[0 : 4][N - 8] as tensor<f32>[8])[0 :+ 16]", 0..0),
        ("Y[:] = (X as tensor<f32>[-N])[0 :+ 16]", 0..0),
        ("var t = X[0 :+ 16]; Y[:] = t[0 :+ 1, 4 : 8][:, -4 :+ 16]", 5..9),
    ] {
        let y = list(F32, (1..=16).map(|at| if kept.contains(&at) { f64::from(at) } else { 0.0 }));
        cases.push(
            case("nested", 32, "X: tensor<f32>[N], Y: tensor<f32>[16]", body).input(&counting).output(y),
        );
    }
    cases
}

/// A product of views, in a loop that is pipelined. Whole tensors of these shapes would come by TMA.
pub fn products_of_views() -> Vec<Case> {
    let kernel = "param T
    @grid(1) @aligned(K = 8, N = 8) @tensorcore @dynshared
    kernel k(A: tensor<T>[M, K], B: tensor<T>[K, N], C: tensor<f32>[M, N], top: i32, bottom: i32, first: i32, end: i32) {
      let a = A[top : bottom, first : end]
      let b = B[first : K, 0 : 24]
      var total: tile<f32>[64, 32] = 1.0
      for k in range(0, K, 32) { total += dot(a[0 :+ 64, k :+ 32], b[k :+ 32, 0 :+ 32]) }
      C[top : bottom][0 :+ 64, 0 :+ 32] = total
    }";
    let product = |(element, [top, bottom, first, end]): (Scalar, [usize; 4])| {
        let (a, b) = (Tensor::random(element, &[96, 128], 1), Tensor::random(element, &[128, 32], 2));
        let c = Tensor::matrix(F32, 96, 32, |i, j| match (top..bottom).contains(&i) {
            true => 1.0 + (first..end).filter(|_| j < 24).map(|k| a.at(i, k) * b.at(k, j)).sum::<f64>(),
            false => 99.0,
        });
        let case = Case::new("grouped", kernel).set("T", element).input(&a).input(&b).output(c);
        [top, bottom, first, end].into_iter().fold(case, |case, bound| case.scalar(bound as i32))
    };
    [(F16, [0, 10, 0, 128]), (F16, [10, 70, 8, 80]), (F16, [7, 30, 3, 45]), (F32, [20, 50, 4, 100])]
        .map(product)
        .into()
}

pub fn wide_indices() -> Vec<Case> {
    let x = Tensor::matrix(F32, 4, 8, |i, j| (8 * i + j + 1) as f64);
    let two_32 = 1i64 << 32;
    let indices = [
        (I64, 1),
        (I64, -2),
        (I64, two_32 + 1),
        (I64, 1 - two_32),
        (I64, two_32 - 2),
        (I64, i64::MIN),
        (U64, 2),
        (U64, two_32 + 1),
        (U32, 3),
        (U32, two_32 - 2),
        (I32, i32::MAX.into()),
        (I8, -1),
        (U8, 255),
    ];
    let indexing = |(element, index): (Scalar, i64)| {
        let at = |i: i128, j: i128| match (0..4).contains(&i) && (0..8).contains(&j) {
            true => x.at(i as usize, j as usize),
            false => 0.0,
        };
        let wide = i128::from(index);
        let y = Tensor::matrix(F32, 7, 8, |row, j| match (row, j as i128) {
            (0..=2, j) => at(wide, j),
            (3 | 4, j) => at(1, wide + j),
            (_, j) => at(1, if j < wide { j } else { -1 }),
        });
        let after = Tensor::matrix(F32, 4, 8, |i, j| if i as i128 == wide { 0.5 } else { x.at(i, j) });
        let body = "let i = I[0]
            Y[0, :] = X[i, :]
            Y[1, :] = gather(X, I[0 :+ 1], iota(8))
            Y[2, :] = gather(X[i], iota(8))
            Y[3, :] = X[1, i :+ 8]
            Y[4, :] = X[1, i : i64(i) + 8][0 :+ 8]
            Y[5, :] = X[1, 0 : i][0 :+ 8]
            Y[6, :] = X[1, 0 :+ i][0 :+ 8]
            X[i, :] = 0.5";
        let parameters = format!("X: tensor<f32>[V, 8], I: tensor<{element}>[1], Y: tensor<f32>[7, 8]");
        let mut case = case("index", 32, &parameters, body);
        case.name = format!("index {index} of {element}");
        case.updated(&x, after).input(&list(element, [index as f64])).output(y)
    };
    indices.map(indexing).into()
}
