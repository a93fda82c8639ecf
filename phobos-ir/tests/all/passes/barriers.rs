//! That no barrier is missing is checked in the simulator. These check that none is spare.

use phobos_ir::Chip;
use phobos_ir::ir::{Inst, Op};
use phobos_testkit::tiles::examples::{ATTENTION, GEMM, GEMM_F16, ROWS, SAXPY, SOFTMAX};

use super::{lower, source};

/// A `|` for each barrier, within brackets for each loop and braces for each branch that has one.
fn outline(block: &[Inst]) -> String {
    let part =
        |inst: &Inst| match (&inst.op, inst.blocks.iter().map(|inner| outline(inner)).collect::<String>()) {
            (Op::Barrier { .. }, _) => "|".to_owned(),
            (_, inner) if inner.is_empty() => inner,
            (Op::For { .. } | Op::Loop(_), inner) => format!("[{inner}]"),
            (_, inner) => format!("{{{inner}}}"),
        };
    block.iter().map(part).collect()
}

fn barriers(body: &str) -> String {
    let body = format!("let x = X[0 :+ 4, 0 :+ 128]; let y = Y[0 :+ 4, 0 :+ 128]\n{body}");
    outline(&lower(&source("", &body), Chip::SM_80).body)
}

#[test]
fn a_pipelined_loop_has_one_barrier() {
    for chip in [Chip::SM_75, Chip::SM_80] {
        for kernel in [GEMM, GEMM_F16] {
            assert_eq!(outline(&lower(kernel, chip).body), "[|]");
        }
        assert_eq!(outline(&lower(ATTENTION, chip).body), "[|]");
    }
}

#[test]
fn a_ring_has_barriers_only_before_its_loop() {
    assert_eq!(outline(&lower(GEMM_F16, Chip::SM_90).body), "|");
    // The second is for the queries.
    assert_eq!(outline(&lower(ATTENTION, Chip::SM_90).body), "||");
}

#[test]
fn a_thread_that_keeps_to_its_own_elements_needs_none() {
    assert_eq!(outline(&lower(SAXPY, Chip::SM_80).body), "");
    assert_eq!(barriers("y += x; y *= 2.0"), "");
    assert_eq!(barriers("y = x - rowmax(x)"), "");
    assert_eq!(barriers("for i in range(0, n, 512) { Y[0 :+ 1, i :+ 512] += 1.0 }"), "");
    assert_eq!(outline(&lower(SOFTMAX, Chip::SM_80).body), "");
}

#[test]
fn other_threads_elements_need_one() {
    assert_eq!(barriers("y = Y[1 :+ 4, 0 :+ 128]"), "|");
    assert_eq!(barriers("y = x; X[0, ctx.thread] = Y[1, ctx.thread]"), "|");
    // Here three warps read copies of what the first one writes.
    assert_eq!(barriers("Y[0 :+ 1, 0 :+ 32] += 1.0"), "|");
}

#[test]
fn the_authors_barrier_counts() {
    assert_eq!(barriers("y = x; barrier(); X[0, ctx.thread] = Y[1, ctx.thread]"), "|");
}

#[test]
fn a_barrier_stands_outside_code_that_only_reads() {
    assert_eq!(outline(&lower(ROWS, Chip::SM_80).body), "|");
    assert_eq!(barriers("var t = x; for i in range(0, n) { Y[i, ctx.thread] = t[i, 0] }"), "|");
}

#[test]
fn a_round_waits_for_the_one_before() {
    assert_eq!(barriers("for i in range(0, n, 256) { Y[0 :+ 1, i :+ 512] += 1.0 }"), "[|]");
    assert_eq!(barriers("for i in range(0, n) { var t = x; Y[i, ctx.thread] = t[i, 0] }"), "[||]");
}

#[test]
fn atomics_on_a_tile_do_not_wait_for_each_other() {
    let body = "var t = x; atomic_add(t[0, ctx.lane], 1.0); atomic_add(t[1, ctx.lane], 1.0); y = t";
    assert_eq!(barriers(body), "||");
}

#[test]
fn lane_code_orders_its_own_buffers() {
    assert_eq!(barriers("shared s: tensor<f32>[128]; y = x; s[ctx.thread] = 1.0; s[ctx.thread] += 1.0"), "");
}
