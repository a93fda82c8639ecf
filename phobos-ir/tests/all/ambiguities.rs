//! Code that cannot mean what it seems to is refused: by the compiler, at launch, or in the simulator.

use phobos_ir::Scalar::{F32, I64};
use phobos_ir::device::{Device, Launch, Memory};
use phobos_ir::{Argument, Chip};

use crate::sim::{Bench, source};

#[track_caller]
fn assert_refused(bodies: &[&str], cause: &str) {
    for body in bodies {
        let text = format!(
            "kernel k(X: tensor<f32>[128], A: tensor<f32>[M, 64], I: tensor<i32>[8], n: i32) {{\n{body}\n}}"
        );
        let Err(error) = source(&text).lower(Chip::SM_80) else { panic!("this compiles: {body}") };
        assert!(error.to_string().contains(cause), "expected `{cause}` for `{body}` in:\n{error}");
    }
}

#[test]
fn an_update_that_every_thread_would_repeat_is_refused() {
    let in_the_block = [
        "atomic_add(X[0], sum(X[:]))",
        "atomic_add(X[ctx.block.x], sum<over ctx.thread>(A[0, ctx.lane]))",
        "if n > 0 { for i in range(0, n) { atomic_add<release>(I[i], 1) } }",
        "atomic_xor(I[0], n)",
        "atomic_compare_swap(I[0], 0, n)",
        "I[1] = atomic_max(I[0], n)",
        "I[1] = atomic_min(I[0], n)",
        "I[1] = atomic_and(I[0], n)",
        "I[1] = atomic_or(I[0], n)",
        "I[1] = atomic_swap(I[0], n)",
        "X[0] += sum(A[0, :])",
        "I[n] = I[n] * 2 + 1",
    ];
    assert_refused(&in_the_block, "`if ctx.thread == 0`");
    let in_a_warp =
        ["atomic_add(X[0], sum<over ctx.lane>(X[ctx.thread]))", "if ctx.warp == 0 { atomic_add(I[0], 1) }"];
    assert_refused(
        &in_a_warp,
        "`if ctx.lane == 0`, and to do it in each lane, write the value as `per_thread(x)`",
    );
}

#[test]
fn a_named_slice_is_not_read_after_it_was_overwritten() {
    let bodies = [
        "let a = X[0 :+ 64]; let b = X[64 :+ 64]; X[0 :+ 64] = a - b; X[64 :+ 64] = b + a",
        "let a = A[n, :]; A[n + I[0], :] = 0.0; X[0 :+ 64] = a",
        "let a = X[0 :+ 64]; X[63] = 0.0; A[0, :] = a",
        "let a = X[0 :+ 64]; if ctx.thread == 0 { atomic_add(X[5], 1.0) }; var b = a",
        "let a = X[0 :+ 64]; if n > 0 { X[32 :+ 64] = 0.0 }; A[0, 0] = sum(a)",
        "let a = X[0 :+ 64]; for i in range(0, n) { A[i, :] = a; X[0 :+ 64] = 1.0 }",
        "let a = X[0 :+ 64]; for i in range(0, n) { A[i, :] = a; if i == 2 { X[0] = 1.0; continue } }",
        "let a = X[0 :+ 64]; for i in range(0, n) { if i == 2 { X[0] = 1.0; break } }; A[0, :] = a",
        "let a = X[0 :+ 64]; fn clear() { if n > 0 { X[0] = 0.0; return } }; clear(); A[0, :] = a",
        "let a = X[2 * ctx.lane :+ 2]; X[2 * ctx.lane :+ 2] = 0.0; A[0, 2 * ctx.lane :+ 2] = a",
        "let both = [X[0 :+ 64], X[64 :+ 64]]; X[0 :+ 64] = both[1]; X[64 :+ 64] = both[0]",
        "fn swap(a: tensor<f32>[64], b: tensor<f32>[64]) { let old = a; a = b; b = old }; swap(A[0], A[1])",
        "fn shift(a: any) { X[0 :+ 64] = 0.0; X[64 :+ 64] = a }; shift(X[0 :+ 64])",
        "var t = A[0 :+ 2, :]; let row = t[0 :+ 1, :]; t = t * 2.0; A[2 :+ 1, :] = row",
        "let a = X[0 :+ 64]; X[0 :+ 64] = 0.0; A[0, :] = gather(a, iota(64))",
    ];
    assert_refused(&bodies, "a `let` does not copy");
}

#[test]
fn a_scan_of_a_row_of_unclear_rank_asks_for_the_axis() {
    let bodies = ["A[0, :] = cumsum(A[0 :+ 1, :] + X[0 :+ 64])", "A[0, :] = cumsum(tile<f32>[64](1.0))"];
    assert_refused(&bodies, "write `cumsum(x, 1)`");
}

#[test]
fn the_simulator_reports_lane_code_that_leaves_a_view() {
    let bench = Bench::new(Chip::SM_80);
    let (x, y) = (bench.upload(&[1f32; 64]), bench.upload(&[0f32; 32]));
    for (statement, last, first_wrong) in [
        ("y[ctx.lane] = x[8 :+ 32][ctx.lane + n]", 0, 1),
        ("y[ctx.lane] = x[8 :+ 32][ctx.lane + n]", 0, -1),
        ("if ctx.lane == 0 { y[0] = sum(x[0 : n][0 :+ 8]) }", 8, 7),
        ("if ctx.lane == 0 { store(x[4 : 12][n :+ 4], 0.0) }", 4, 8),
        ("if ctx.lane == 0 { atomic_add(x[0 : 4][n], 1.0) }", 3, 4),
        ("y[ctx.lane] = x[n + i64(ctx.lane)]", 32, 1 << 32),
    ] {
        let text = format!(
            "@launch(32) @grid(1) kernel k(x: tensor<f32>[64], y: tensor<f32>[32], n: i64) {{ {statement} }}"
        );
        let function = bench.load(source(&text));
        let run = |n: i64| {
            let tensors =
                [(&x, 64), (&y, 32)].map(|(it, length)| Argument::tensor(it.region(), F32, &[length]));
            let arguments = [&tensors[..], &[Argument::scalar(I64, n as u64)]].concat();
            bench.device.launch(&bench.stream, &Launch::new(&function, &arguments, None).unwrap()).unwrap();
            bench.device.synchronize(&bench.stream)
        };
        run(last).unwrap_or_else(|fault| panic!("{fault}"));
        assert!(run(first_wrong).is_err_and(|fault| fault.to_string().contains("overrun")), "{statement}");
    }
}

#[test]
fn a_launch_is_refused_exactly_if_a_written_tensor_shares_a_byte() {
    let bench = Bench::new(Chip::SM_80);
    let text = "@grid(1) kernel k(a: tensor<f32>[_, _] stride LA, b: tensor<f32>[_, _] stride LB, y: tensor<f32>[_, _] stride LY) {
      y[0 :+ 4, 0 :+ 4] = a[0 :+ 4, 0 :+ 4] + b[0 :+ 4, 0 :+ 4]
    }";
    let (function, memory) = (bench.load(source(text)), bench.upload(&[0f32; 128]));
    // The first element, rows, columns and stride.
    let mut matrices = Vec::new();
    for first in [0, 4, 8, 20] {
        let shapes = [
            [1, 4, 4],
            [3, 4, 4],
            [3, 4, 8],
            [5, 4, 12],
            [2, 5, 12],
            [4, 3, 16],
            [4, 9, 16],
            [0, 4, 8],
            [3, 0, 8],
        ];
        matrices.extend(shapes.map(|[rows, columns, stride]| [first, rows, columns, stride]));
    }
    let argument = |[first, rows, columns, stride]: [usize; 4]| {
        Argument::tensor(memory.region().part(4 * first, usize::MAX), F32, &[rows, columns])
            .row_stride(stride)
    };
    let elements = |[first, rows, columns, stride]: [usize; 4]| {
        (0..rows).fold(0u128, |bits, row| bits | ((1 << columns) - 1) << (first + row * stride))
    };
    for &read in &matrices {
        for &written in &matrices {
            // Tensors that are only read may be the same.
            let refusal = Launch::new(&function, &[read, read, written].map(argument), None).err();
            assert_eq!(
                refusal.is_some(),
                elements(read) & elements(written) != 0,
                "{read:?} and {written:?}"
            );
            assert!(
                refusal.is_none_or(|error| error.to_string().contains("it writes `y`, which overlaps `a`"))
            );
        }
    }
}
