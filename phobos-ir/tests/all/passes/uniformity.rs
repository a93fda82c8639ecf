use phobos_ir::Chip;

use super::{error, lower, source};

const TILE: &str = "Y[0 :+ 4, 0 :+ 32] = X[0 :+ 4, 0 :+ 32]";
const COLLECTIVE: &str = "Y[0, ctx.thread] = shuffle_xor(X[0, ctx.thread], 1)";

/// `template` with `op` for its `OP`, on a line of its own, which is the fourth.
fn around(template: &str, op: &str) -> String {
    source("", &template.replace("OP", &format!("\n{op}\n")))
}

/// Control that is the same in every thread.
const UNIFORM: [&str; 9] = [
    "if ctx.block.x < n { OP }",
    "if X[0, 0] > 0.0 { OP }",
    "if ctx.lane == 0 { Y[1, 0] = 1.0 }; OP",
    "for i in range(ctx.thread, n, 128) { if i == 7 { break }; Y[1, i] = 1.0 }; OP",
    "for i in range(ctx.thread, 512, 128) { OP }",
    "if ctx.thread == 0 { while load<acquire>(X[0, 0]) == 0.0 {} }; OP",
    "if sum<over ctx.thread>(X[0, ctx.thread]) > 0.0 { OP }",
    "if max<over ctx.lane>(X[0, ctx.lane]) > 0.0 { OP }",
    "if sum(X[0 :+ 4, 0 :+ 64]) > 0.0 { OP }",
];

/// Control that is the same within each warp, or may well be.
const BY_WARP: [&str; 9] = [
    "for i in range(ctx.thread, n, 128) { OP }",
    "if ctx.warp == 0 { OP }",
    "if ctx.thread < 64 { OP }",
    "if (ctx.block.x * 128 + ctx.thread) / 32 >= n { return }; OP",
    "if ctx.thread >> 5 == 1 { OP }",
    "if any<over ctx.lane>(X[0, ctx.thread] > 0.0) { OP }",
    "if shuffle(X[0, ctx.thread], 3) > 0.0 { OP }",
    "if argmax<over ctx.lane>(X[0, ctx.thread]) > 3 { OP }",
    "var v = X[0, ctx.thread]; for i in range(0, 5) { v += shuffle_xor(v, 1 << i) }; if v > 0.0 { OP }",
];

const BY_LANE: [&str; 7] = [
    "if ctx.lane < 16 { OP }",
    "if elect() { OP }",
    "if ctx.thread >= n { return }; OP",
    "for i in range(ctx.lane, 40, 32) { OP }",
    "for i in range(0, n) { OP; if i == ctx.lane { break } }",
    "for i in range(0, n) { if i == ctx.lane { continue }; OP }",
    "var go = true; while go { OP; if ctx.lane / 8 == n { go = false } }",
];

fn assert_refused(template: &str, op: &str, cause: &str) {
    let message = error(&around(template, op), Chip::SM_80);
    assert!(message.contains(cause) && message.contains("k.ph:4:"), "{template}: {message}");
}

#[test]
fn tiles_and_barriers_need_the_whole_block() {
    for op in [TILE, "barrier()"] {
        UNIFORM.iter().for_each(|template| drop(lower(&around(template, op), Chip::SM_80)));
        BY_WARP
            .iter()
            .chain(&BY_LANE)
            .for_each(|template| assert_refused(template, op, "needs the whole block"));
    }
}

#[test]
fn collectives_need_the_whole_warp() {
    UNIFORM
        .iter()
        .chain(&BY_WARP)
        .for_each(|template| drop(lower(&around(template, COLLECTIVE), Chip::SM_80)));
    BY_LANE.iter().for_each(|template| assert_refused(template, COLLECTIVE, "all 32 lanes"));
}

#[test]
fn a_tile_takes_only_uniform_scalars() {
    let drifting = "var top = 0; for i in range(0, n) { OP; top += ctx.warp }";
    assert_refused(drifting, "Y[top :+ 4, 0 :+ 32] = 1.0", "differs from warp to warp");
    let scaled = "var x = X[0 :+ 4, 0 :+ 32]; OP; Y[0 :+ 4, 0 :+ 32] = x";
    assert_refused(scaled, "x *= f32(ctx.lane)", "differs from thread to thread");
}
