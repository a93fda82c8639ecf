//! Sums, scans and products that keep their range, updates that happen once, and work in place.

use phobos_ir::Scalar::{self, F32, I8, I16, I32, I64, U8, U16, U32};

use super::case::{Case, Tensor};
use super::library::{case, list};

pub fn narrow_sums() -> Vec<Case> {
    let summing = |(element, value, total): (Scalar, f64, Scalar)| {
        let parameters = format!("X: tensor<{element}>[4, 256], Y: tensor<{total}>[6, 256]");
        let body = "let t = ctx.thread
            Y[0, :] = sum(X[:, :])
            Y[1, :] = rowsum(X[0 :+ 1, :]) + type_of(Y[0, 0])(0)
            Y[2, :] = cumsum(X[0, :])
            Y[3, t] = sum(X[:, t / 8 * 8 :+ 8])
            Y[4, t] = sum<over ctx.thread>(X[0, t])
            Y[5, t] = cumsum<over ctx.lane>(X[0, t])";
        let y =
            Tensor::matrix(total, 6, 256, |i, j| value * [1024, 256, j + 1, 32, 256, j % 32 + 1][i] as f64);
        case("narrow", 256, &parameters, body).input(&Tensor::matrix(element, 4, 256, |_, _| value)).output(y)
    };
    let kinds = [
        (I8, 1.0, I32),
        (I8, -128.0, I64),
        (U8, 255.0, I32),
        (U8, 200.0, U32),
        (I16, -32768.0, I32),
        (U16, 65535.0, U32),
        (U16, 40000.0, I64),
    ];
    kinds.map(summing).into()
}

/// A tile of one axis is scanned along it, however it was computed.
pub fn scans_of_one_axis() -> Vec<Case> {
    let x = Tensor::random(F32, &[100], 1);
    let scan = |of: &dyn Fn(usize) -> f64| list(F32, (0..100).map(|end| (0..=end).map(of).sum()));
    let own = scan(&|i| x.values[i]);
    let cases = [
        ("Y[:] = cumsum(X[:] * 1.0)", own.clone()),
        ("Y[:] = cumsum(X[:] + 0.0, 0)", own.clone()),
        ("var x = X[:]; for i in range(0, len(X)) { x = max(x, -9.0) }; Y[:] = cumsum(x)", own.clone()),
        ("var x: tile<f32>[100] = 0.0; x[ctx.thread] = 1.0; Y[:] = cumsum(x)", scan(&|i| f64::from(i < 64))),
        ("Y[:] = cumsum(f32(iota(100)))", scan(&|i| i as f64)),
        ("Y[:] = cumsum(cumsum(X[:]))", scan(&|i| own.values[i])),
        ("Y[:] = cumsum(gather(X, 99 - iota(100)))", scan(&|i| x.values[99 - i])),
        ("Y[:] = cumsum(X[:] - rowmax(X[:]))", scan(&|i| x.values[i] - 1.0)),
        ("Y[:] = cumsum(tril(X[:]))", scan(&|i| f64::from(i == 0) * x.values[0])),
        ("fn scan(x: any) -> any { return cumsum(-x) }; Y[:] = scan(-X[:])", own.clone()),
        // One row of a matrix has nothing above it.
        ("Y[:] = cumsum((X as tensor<f32>[1, 100])[:, :] * 1.0)", x.clone()),
    ];
    let parameters = "X: tensor<f32>[100], Y: tensor<f32>[100]";
    cases.map(|(body, y)| case("scan", 64, parameters, body).input(&x).output(y)).into()
}

/// The forms that the errors for a repeated update recommend, and the atomics that may be repeated.
pub fn single_updates() -> Vec<Case> {
    let body = "let total = sum(X[:])
        if ctx.thread == 0 { atomic_add(Y[0], total); Y[1] += total }
        atomic_add(Y[2], per_thread(total))
        let of_warp = sum<over ctx.lane>(X[ctx.thread])
        if ctx.lane == 0 { atomic_add(Y[3], of_warp) }
        atomic_max(Y[4], total); atomic_min(Y[5], -total); atomic_or(Y[6], total); atomic_and(Y[7], 1); atomic_swap(Y[8], total)";
    let after = list(I32, [131.0, 131.0, 16387.0, 131.0, 128.0, -128.0, 131.0, 1.0, 128.0]);
    let case = case("updates", 128, "X: tensor<i32>[128], Y: tensor<i32>[9]", body);
    vec![case.input(&list(I32, [1.0; 128])).updated(&list(I32, [3.0; 9]), after)]
}

/// Ways to turn the halves of `X` in place, which the check for overwritten slices must let through.
pub fn work_in_place() -> Vec<Case> {
    let x = Tensor::random(F32, &[128], 1);
    let turned =
        (0..128).map(|i| 2.0 * x.values[i] + if i < 64 { -x.values[i + 64] } else { x.values[i - 64] });
    let after = list(F32, turned);
    let bodies = [
        "var a = X[0 :+ 64]; let b = X[64 :+ 64]; X[0 :+ 64] = 2.0 * a - b; X[64 :+ 64] = 2.0 * b + a",
        "let a = X[n :+ 64]; let b = X[n + 64 :+ 64]; var old = a; a = 2.0 * a; a -= b; b = b + old; b += b - old",
        "let a = X[0 :+ 64]; let b = X[64 :+ 64]; var new = 2.0 * b + a
         if n == 0 { X[0 :+ 64] = 2.0 * a - b } else { X[0 :+ 64] = a }
         X[64 :+ 64] = new",
        "let a = X[0 :+ 64]; let b = X[64 :+ 64]; var old = a
         if n == 1 { X[0 :+ 64] = 0.0; return }
         X[0 :+ 64] = 2.0 * a; X[0 :+ 64] = a[:] - b; X[64 :+ 64] = 2.0 * b + old",
    ];
    bodies
        .map(|body| {
            case("turn", 64, "X: tensor<f32>[128], n: i32", body).updated(&x, after.clone()).scalar(0)
        })
        .into()
}

/// The sums of a broad product by FMA keep the sign of a zero on their way to memory.
pub fn signed_zeros() -> Vec<Case> {
    let body = "var total = C[:, :]; total += dot(A[:, :], transpose(-A[:, :])); C[:, :] = total; C[:, :] = where(1.0 / C[:, :] < 0.0, 1.0, 2.0)";
    let filled = |columns, value: f64| Tensor::matrix(F32, 64, columns, |_, _| value);
    let case = case("zeros", 128, "A: tensor<f32>[64, 8], C: tensor<f32>[64, 64]", body);
    vec![case.input(&filled(8, 0.0)).updated(&filled(64, -0.0), filled(64, 1.0))]
}

/// `@tensorcore` keeps the range of `f32`, which `f16` would turn into infinities and zeros.
pub fn products_of_f32() -> Vec<Case> {
    let kernel = "@grid(1) @tensorcore
    kernel k(A: tensor<f32>[64, 32], B: tensor<f32>[32, 64], C: tensor<f32>[64, 64]) { C[:, :] = dot(A[:, :], B[:, :]) }";
    let scaled = |shape: [usize; 2], seed, by: f64| {
        let x = Tensor::random(F32, &shape, seed);
        Tensor { values: x.values.iter().map(|value| value * by).collect(), ..x }
    };
    let product = |a: Tensor, b: Tensor| {
        let c = Tensor::matrix(F32, 64, 64, |i, j| (0..32).map(|k| a.at(i, k) * b.at(k, j)).sum());
        Case::new("range", kernel).input(&a).input(&b).output(c)
    };
    let powers = [[17, 0], [0, -27], [100, -90], [-60, -50]];
    let mut cases = Vec::from(
        powers.map(|[a, b]| product(scaled([64, 32], 1, 2f64.powi(a)), scaled([32, 64], 2, 2f64.powi(b)))),
    );
    let diagonal = |value: f64| Tensor::matrix(F32, 32, 64, |i, j| if i == j { value } else { 0.0 });
    // Operands are rounded to nearest: truncation would be off by 2^-10 here. The largest `f32` stays finite.
    let below_two = Tensor::matrix(F32, 64, 32, |_, _| 2.0 - 2f64.powi(-14));
    cases.push(product(below_two, diagonal(1.0)).within(2f64.powi(-14)));
    let largest = Tensor::matrix(F32, 64, 32, |_, _| f32::MAX.into());
    cases.push(product(largest, diagonal(2f64.powi(-126))).within(2f64.powi(-9)));
    cases
}
