//! What is checked of cooperative launches, tensor maps and products in flight, before a kernel runs.

use phobos_ir::device::{Launch, Memory};
use phobos_ir::{Argument, Chip, Scalar};

use crate::sim::{Bench, source};

/// The grid that a kernel over one `f32` matrix gets, on three SMs.
fn grid(
    attributes: &str,
    body: &str,
    shape: [usize; 2],
    given: Option<[u32; 3]>,
) -> Result<[u32; 3], String> {
    let bench = Bench::new(Chip::SM_90);
    let text = format!("@launch(1024) {attributes} kernel k(x: tensor<f32>[M, N]) {{\n{body}\n}}");
    let (function, x) = (bench.load(source(&text)), bench.upload(&[0f32; 1024]));
    let launch = Launch::new(&function, &[Argument::tensor(x.region(), Scalar::F32, &shape)], given);
    launch.map(|launch| launch.grid()).map_err(|error| error.to_string())
}

#[test]
fn a_persistent_grid_is_what_the_device_holds() {
    assert_eq!(grid("@persistent", "", [1, 1], None), Ok([6, 1, 1]));
    assert_eq!(grid("@persistent @grid(M)", "", [4, 1], None), Ok([4, 1, 1]));
    assert_eq!(grid("@persistent @grid(M, N)", "", [40, 2], None), Ok([3, 2, 1]));
    assert_eq!(grid("@persistent @grid(M)", "", [0, 1], None), Ok([0, 1, 1]));
    for refused in
        [grid("@persistent", "", [1, 1], Some([7, 1, 1])), grid("@grid(M)", "grid_barrier()", [7, 1], None)]
    {
        assert!(refused.unwrap_err().contains("its 7 blocks wait for each other, and the device holds 6"));
    }
}

#[test]
fn a_tensor_that_boxes_cannot_be_cut_from_is_refused() {
    let launch =
        |shape| grid("@grid(1)", "shared s: tensor<f32>[8, 32]\nstore_box(x, [0, 0], s)", shape, None);
    assert!(launch([3, 12]).is_ok());
    assert!(
        launch([3, 10]).unwrap_err().contains("`x` is copied in boxes, so its rows must be a multiple of 16")
    );
    assert!(launch([0, 12]).unwrap_err().contains("must not be empty"));
}

fn compiles(body: &str) -> Result<(), String> {
    let text = format!(
        "kernel k(x: tensor<f16>[N, 128, 8], y: tensor<f32>[128, 4]) {{
          shared b: tensor<f16>[8, 64]
          var sums: vec<f32, 4> = 0.0
          fn fresh(i: i32) -> vec<f16, 8> {{ return load(x[i, ctx.thread]) }}
          fn multiply(a: vec<f16, 8>) {{ wgmma(sums, a, b) }}
          {body}
          wgmma_wait(0, sums)
          store(y[ctx.thread], sums)
        }}"
    );
    source(&text).lower(Chip::SM_90).map(drop).map_err(|error| error.to_string())
}

#[test]
fn a_round_may_not_overwrite_fragments_in_flight() {
    for wrong in [
        "for i in range(0, N) { multiply(fresh(i)) }",
        "for i in range(0, N) { let a = fresh(i); wgmma_wait(0); multiply(a) }",
        "for i in range(0, N) { wgmma_wait(1); multiply(fresh(i) * 2.0) }",
        "for i in range(0, N) { multiply(fresh(i)); if i == 3 { continue }; wgmma_wait(0) }",
        "for i in range(0, N) { let a = fresh(i); for j in range(0, N) { wgmma_wait(0); multiply(a) } }",
        "var a = fresh(0); for i in range(0, N) { wgmma_wait(0); multiply(a); a = fresh(i) }",
        "for i in range(0, N) { let a = fresh(i); wgmma_fence(sums, a); wgmma_start(sums, a, b[:, 0 :+ 16]); wgmma_wait(0) }",
    ] {
        let message = compiles(wrong).expect_err(wrong);
        assert!(message.contains("the next round of the loop computes them anew"), "{wrong}: {message}");
    }
    for right in [
        "for i in range(0, N) { multiply(fresh(i)); wgmma_wait(0) }",
        "for i in range(0, N) { wgmma_wait(0); multiply(fresh(i)) }",
        "for i in range(0, N) { for<unroll> j in range(0, 2) { wgmma_wait(1); multiply(fresh(i + j)) } }",
        "var a = fresh(0); for i in range(0, N) { multiply(a) }",
        "let a = fresh(0); for i in range(0, N) { multiply(a * 2.0) }",
        "multiply(fresh(0)); multiply(fresh(1))",
    ] {
        assert_eq!(compiles(right), Ok(()), "{right}");
    }
}
