//! Each kernel here has a fault when `BUG` is set, on the lines that end in `// !`, and none otherwise.

use phobos_ir::Chip;
use phobos_ir::device::{Device, DeviceError, Memory};
use phobos_ir::sim::Simulator;

use crate::sim::{Bench, assert_blames, source};

const SEEDS: u64 = 4;
const LENGTH: i32 = 512;

const PREAMBLE: &str = "param BUG = false
fn wait(m: any, parity: i32) { while !mbarrier_try_wait(m[0], parity) { } }
";

/// Kernels over `x`, which counts from 0, and `y`, which is zero, launched one after another.
struct Case {
    text: String,
    kernels: Vec<&'static str>,
    blocks: u32,
}

/// One kernel with this body, in which `t` is the thread.
fn kernel(threads: u32, body: &str) -> Case {
    Case { text: PREAMBLE.to_owned(), kernels: Vec::new(), blocks: 1 }.then("first", threads, body)
}

impl Case {
    fn then(mut self, name: &'static str, threads: u32, body: &str) -> Self {
        self.text += &format!(
            "@launch({threads})
            kernel {name}(x: tensor<i32>[{LENGTH}], y: tensor<i32>[{LENGTH}]) {{
              let t = ctx.thread
              {body}
            }}\n"
        );
        self.kernels.push(name);
        self
    }

    fn blocks(self, blocks: u32) -> Self {
        Self { blocks, ..self }
    }

    /// `y` after the launches, for each seed.
    fn run(&self, bug: bool) -> impl Iterator<Item = Result<Vec<i32>, DeviceError>> {
        (0..SEEDS).map(move |seed| {
            let bench = Bench::on(Simulator::new(Chip::SM_90).seed(seed).step_limit(1 << 20));
            let x = bench.upload(&Vec::from_iter(0..LENGTH));
            let y = bench.upload(&[0; LENGTH as usize]);
            for name in &self.kernels {
                let function = bench.load(source(&self.text).kernel(name).set("BUG", bug));
                bench.launch(&function, &[&x, &y], self.blocks);
            }
            bench.download(&y)
        })
    }

    /// Without the bug, `y` starts with these values.
    #[track_caller]
    fn gives(self, expected: impl IntoIterator<Item = i32>) -> Self {
        let expected = Vec::from_iter(expected);
        for outcome in self.run(false) {
            assert_eq!(outcome.unwrap_or_else(|error| panic!("{error}"))[..expected.len()], expected);
        }
        self
    }

    #[track_caller]
    fn or_fails(self, cause: &str) {
        for outcome in self.run(true) {
            let Err(error) = outcome else { panic!("the fault went unnoticed") };
            assert_blames(&error, cause, &self.text);
        }
    }
}

#[test]
fn overruns() {
    kernel(32, "y[t] = x[t - i32(BUG)] // !").gives(0..32).or_fails("overrun: 4 bytes at byte -4 of `x`");
    let body = "shared s: tensor<i32>[32]
        shared next: tensor<i32>[32]
        next[t] = 1
        s[t + i32(BUG)] = t // !
        y[t] = s[t] + next[t]";
    kernel(32, body).gives(1..33).or_fails("thread 31: overrun: 4 bytes at byte 128 of shared `s`");
}

#[test]
fn a_misaligned_vector() {
    let body = "y[t] = sum(load(x[4 * t + x[2] * i32(BUG) :+ 4])) // !";
    kernel(32, body).gives([6, 22]).or_fails("misaligned access: 16 bytes at byte 8 of `x`");
}

#[test]
fn unwritten_shared_memory() {
    let body = "shared s: tensor<i32>[32]
        if t < 31 || !BUG { s[t] = t }
        barrier()
        y[t] = s[31 - t] // !";
    kernel(32, body).gives((0..32).rev()).or_fails("reads unwritten memory at byte 124");
}

#[test]
fn undefined_arithmetic_counts_in_active_lanes_only() {
    kernel(32, "if t > 0 || BUG { y[t] = 12 / t } // !").gives([0, 12, 6, 4]).or_fails("by zero");
    kernel(64, "if t < 32 + i32(BUG) { y[t] = 1 << t } // !")
        .gives([1, 2, 4])
        .or_fails("shifts 32 bits by 32");
}

#[test]
fn a_collective_with_part_of_a_warp() {
    // The first shuffle changes nothing, but hides the divergence from the compiler.
    let body = "if shuffle(t, t) < 32 - i32(BUG) { y[t] = shuffle_xor(t, 1) } // !";
    kernel(64, body).gives([1, 0, 3, 2]).or_fails("needs the whole warp");
}

#[test]
fn a_runaway_loop() {
    let body = "var n = x[9]
        while n != 0 { n -= 1 + i32(BUG) } // !
        y[t] = n + 1";
    kernel(32, body).gives([1]).or_fails("runaway loop");
}

#[test]
fn a_deadlock_names_every_waiting_warp() {
    let body = "if ctx.warp == 0 {
          barrier(1, 64) // !
        } else {
          barrier(1 + i32(BUG), 64) // !
        }
        y[t] = 1";
    kernel(64, body).gives([1; 64]).or_fails("waiting at barrier 2: block [0, 0, 0], warps [1]");
}

#[test]
fn warps_that_have_exited_count_as_arrived() {
    // The compiler refuses a barrier that it can tell a warp skips. So the warps read `s[0]` in turn.
    let body = "shared s: tensor<i32>[64]
        if ctx.warp == 1 { barrier(1, 64) }
        if ctx.lane == 0 { s[0] = ctx.warp }
        sync_warp()
        let leaves = s[0] == 1
        if ctx.warp == 0 { barrier(1, 64) }
        if leaves {
          s[t] = t
          return
        }
        barrier()
        y[t] = s[t + 32]";
    kernel(64, body).gives(32..64);
}

#[test]
fn blocks_that_wait_for_each_other_must_all_fit() {
    let body = "if t == 0 {
          atomic_add(y[0], 1)
          while load<acquire>(y[0]) < ctx.blocks.x { } // !
        }";
    // Three SMs hold two of these blocks each.
    kernel(1024, body).blocks(6).gives([6]);
    kernel(1024, body).blocks(7).or_fails("deadlock, with 1 more blocks that do not fit");
}

#[test]
fn a_loop_that_rereads_a_flag_is_no_deadlock() {
    let body = "var total = 0
        for i in range(0, 100) { total += load<relaxed>(x[3]) }
        y[t] = total";
    kernel(32, body).gives([300]);
}

/// Each thread reads what thread `t ^ partner` wrote, with `sync` in between.
fn exchange(partner: i32, sync: &str) -> Case {
    let body = format!(
        "shared s: tensor<i32>[64]
        s[t] = 0
        barrier()
        s[t] = t // !
        {sync}
        y[t] = s[t ^ {partner}] // !"
    );
    kernel(64, &body).gives((0..64).map(|t| t ^ partner))
}

#[test]
fn races_between_lanes_and_between_warps() {
    exchange(1, "if BUG { y[64 + t] = shuffle(t, 0) } else { sync_warp() }").or_fails("race");
    exchange(32, "if BUG { sync_warp() } else { barrier() }").or_fails("race");
    exchange(32, "if BUG { barrier(1, 32) } else { barrier(1, 64) }").or_fails("race");
}

#[test]
fn a_write_must_wait_for_all_readers() {
    let body = "shared s: tensor<i32>[1]
        if t == 0 { s[0] = 7 }
        barrier()
        y[t] = s[0] // !
        if !BUG { barrier() }
        if t == 0 { s[0] = 8 } // !";
    kernel(128, body).gives([7; 128]).or_fails("race");
}

#[test]
fn equal_bits_and_different_bytes_are_no_race() {
    let body = "y[0] = 5
        y[1 + ctx.block.x * 64 + t] = y[0]";
    kernel(64, body).blocks(2).gives([5; 129]);
    kernel(64, "y[0] = 5 + i32(BUG) * ctx.block.x // !").blocks(2).gives([5]).or_fails("race");
    let body = "let bytes = y[0] as tensor<u8>[64]
        bytes[t % 2 * 32 + t / 2] += u8(1)";
    kernel(64, body).gives([0x0101_0101; 16]);
}

#[test]
fn a_value_that_a_whole_warp_stores_still_needs_a_barrier() {
    let body = "shared s: tensor<i32>[2]
        s[ctx.warp] = 0
        barrier()
        s[ctx.warp] = ctx.warp + 1 // !
        if !BUG { barrier() }
        y[t] = s[1 - ctx.warp] // !";
    kernel(64, body).gives([2; 32]).or_fails("race");
}

/// The last block to arrive adds up what all have written, and resets the counter.
fn last_block_sums(before: &str, after: &str) -> Case {
    let body = format!(
        "shared ticket: tensor<i32>[1]
        y[128 + ctx.block.x * 64 + t] = t // !
        {before}
        if t == 0 {{ ticket[0] = atomic_add(y[64], 1) }}
        barrier()
        if ticket[0] == ctx.blocks.x - 1 {{
          {after}
          var total = 0
          for block in range(0, ctx.blocks.x) {{ total += y[128 + block * 64 + 63 - t] }} // !
          y[t] = total
          if t == 0 {{ y[64] = 0 }}
        }}"
    );
    kernel(64, &body).blocks(5).gives((0..64).rev().map(|t| 5 * t).chain([0]))
}

#[test]
fn the_last_block_to_arrive_needs_both_fences_and_the_barrier() {
    last_block_sums("if !BUG { fence() }; barrier()", "fence()").or_fails("race");
    last_block_sums("fence(); if !BUG { barrier() }", "fence()").or_fails("race");
    last_block_sums("barrier(); if t == 0 { fence() }", "if !BUG { fence() }").or_fails("race");
}

#[test]
fn a_flag_orders_blocks_only_with_release_and_acquire() {
    for (store, load) in [("relaxed", "acquire"), ("release", "relaxed")] {
        let body = format!(
            "if ctx.block.x == 1 {{
              y[64 + t] = t // !
              barrier()
              if t == 0 {{ if BUG {{ store<{store}>(y[200], 1) }} else {{ store<release>(y[200], 1) }} }}
            }} else {{
              if t == 0 {{ while (if BUG {{ load<{load}>(y[200]) }} else {{ load<acquire>(y[200]) }}) == 0 {{ }} }}
              barrier()
              y[t] = y[64 + t] // !
            }}"
        );
        kernel(64, &body).blocks(2).gives(0..64).or_fails("race");
    }
}

#[test]
fn a_read_only_load_of_written_data() {
    let body = "y[32 + t] = t // !
        y[t] = if BUG { load<read_only>(y[32 + t]) } else { y[32 + t] } // !";
    kernel(32, body).gives(0..32).or_fails("as read-only");
}

#[test]
fn async_copies_land_at_their_wait() {
    let pipeline = |wait: &str, reader: &str| {
        let body = format!(
            "shared s: tensor<i32>[2, 128]
            copy_async(s[0, 4 * t :+ 4], x[4 * t :+ 4])
            copy_commit()
            copy_async(s[1, 4 * t :+ 4], x[128 + 4 * t :+ 4], t < 16) // !
            copy_commit()
            copy_wait(1)
            y[32 + t] = s[0, 4 * t]
            {wait}
            y[t] = s[1, 4 * ({reader})] // !"
        );
        kernel(32, &body)
    };
    let expected = |t| if t < 16 { 128 + 4 * t } else { 0 };
    pipeline("copy_wait(i32(BUG))", "t").gives((0..32).map(expected)).or_fails("may still be in flight");
    let others = pipeline("if BUG { barrier(); copy_wait(0) } else { copy_wait(0); barrier() }", "31 - t");
    others.gives((0..32).rev().map(expected)).or_fails("race");
}

#[test]
fn the_source_of_a_copy_is_in_use_until_its_wait() {
    let body = "shared s: tensor<i32>[32]
        copy_async(s[t :+ 1], x[t :+ 1]) // !
        copy_commit()
        if !BUG { copy_wait(0) }
        x[t] = -1 // !
        copy_wait(0)
        y[t] = s[t]";
    kernel(32, body).gives(0..32).or_fails("read by an async copy");
}

#[test]
fn a_copy_passes_unwritten_bytes_on() {
    let text = "@launch(32)
        kernel relay(x: tensor<i32>[64], y: tensor<i32>[32]) {
          shared s: tensor<i32>[64]
          copy_async(s[2 * ctx.thread :+ 2], x[2 * ctx.thread :+ 2])
          copy_commit()
          copy_wait(0)
          y[ctx.thread] = s[2 * ctx.thread] // !
        }";
    let bench = Bench::new(Chip::SM_80);
    let (function, y) = (bench.load(source(text)), bench.upload(&[1; 32]));
    let x = bench.device.allocate(256).unwrap();
    bench.device.fill(&bench.stream, x.region().part(0, 248), 0).unwrap();
    bench.launch(&function, &[&x, &y], 1);
    assert_blames(&bench.download::<i32>(&y).unwrap_err(), "thread 31: reads unwritten", text);
    bench.device.fill(&bench.stream, x.region().part(0, 252), 0).unwrap();
    bench.launch(&function, &[&x, &y], 1);
    assert_eq!(bench.download::<i32>(&y).unwrap(), [0; 32]);
}

/// Warp 2 streams `x` through two slots to the others. `bug` picks the fault, and `lines` are to blame.
fn ring(bug: &str, lines: &[&str]) -> Case {
    let mut body = "shared slots: tensor<i32>[2, 64]
        shared full: tensor<u64>[2]
        shared empty: tensor<u64>[2]
        if t < 2 {
          mbarrier_init(full[t], 1) // init
          mbarrier_init(empty[t], 2)
          if !NO_FENCE { fence_async() }
        }
        barrier()
        var total = 0
        for chunk in range(0, 8) {
          let slot = chunk % 2
          let phase = chunk / 2 % 2
          if ctx.warp == 2 {
            while !mbarrier_try_wait(empty[slot], phase ^ 1) { } // reclaim
            if elect() {
              mbarrier_arrive(full[slot], 256 + 16 * i32(TOO_MANY_BYTES))
              copy_bulk(slots[slot, 0], x[64 * chunk], 256, full[slot]) // copy
            }
          } else {
            while !mbarrier_try_wait(full[slot], phase) { } // acquire
            total += slots[slot, t] // read
            if !NO_READ_FENCE && (ctx.lane < 31 || !ONE_LANE_UNFENCED) { fence_async() }
            if !NO_SYNC { sync_warp() }
            if ctx.lane == 0 { mbarrier_arrive(empty[slot]) }
          }
        }
        if t < 64 { y[t] = total }"
        .replace(bug, "BUG");
    for other in ["NO_FENCE", "NO_READ_FENCE", "ONE_LANE_UNFENCED", "TOO_MANY_BYTES", "NO_SYNC"] {
        body = body.replace(other, "false");
    }
    for line in lines {
        body = body.replace(&format!("// {line}"), "// !");
    }
    kernel(96, &body).gives((0..64).map(|t| 8 * t + 64 * 28))
}

#[test]
fn a_ring_of_bulk_copies() {
    ring("NO_FENCE", &["init", "copy"]).or_fails("no async fence");
    for bug in ["NO_READ_FENCE", "ONE_LANE_UNFENCED"] {
        ring(bug, &["read", "copy"]).or_fails("no async fence since an ordinary read");
    }
    ring("NO_SYNC", &["read", "copy"]).or_fails("race");
    ring("TOO_MANY_BYTES", &["reclaim", "acquire"]).or_fails("0 of 1 arrivals and 16 bytes to come");
}

/// One bulk copy, with `before` and `after` around it.
fn bulk_copy(before: &str, after: &str) -> Case {
    let body = format!(
        "shared s: tensor<i32>[32]
        shared full: tensor<u64>[1]
        if t == 0 {{ mbarrier_init(full[0], 1); fence_async() }}
        {before}
        barrier()
        if t == 0 {{
          mbarrier_arrive(full[0], 128)
          copy_bulk(s[0], x[0], 128, full[0]) // !
        }}
        {after}"
    );
    kernel(32, &body).gives(0..32)
}

#[test]
fn bulk_copies_land_at_their_wait() {
    // A fresh mbarrier passes for having ended a phase of parity 1. Wanting two arrivals keeps it fresh.
    let early = "if t == 0 { mbarrier_init(full[0], 1 + i32(BUG)); fence_async() }";
    bulk_copy(early, "wait(full, i32(BUG))\ny[t] = s[t] // !").or_fails("may still be in flight");
    bulk_copy("", "if !BUG { wait(full, 0); y[t] = s[t] }").or_fails("ends without waiting");
    let overwritten = "s[t] = -1 // !\nif !BUG { fence_async() }";
    bulk_copy(overwritten, "wait(full, 0); y[t] = s[t]").or_fails("no async fence");
}

#[test]
fn every_kind_of_load_needs_a_fence_before_a_copy_over_it() {
    let loads = ["s[t]", "load<relaxed>(s[t])", "load_matrix(s[4 * (t % 8)], 1)[0]"];
    let copies = ["copy_bulk(s[0], x[0], 128, full[0])", "load_box(s[0 :+ 32], x, [0], full[0])"];
    // The fence may stand in the readers, or in the thread that copies once it has waited for them.
    let fences = ["if !BUG { fence_async() }; barrier()", "barrier(); if !BUG && t == 0 { fence_async() }"];
    for load in loads {
        for (copy, fence) in copies.into_iter().flat_map(|copy| fences.map(|fence| (copy, fence))) {
            let body = format!(
                "shared s: tensor<i32>[256]
                shared full: tensor<u64>[1]
                if t == 0 {{ mbarrier_init(full[0], 1) }}
                s[t] = 0
                fence_async()
                barrier()
                let old = {load} // !
                {fence}
                if t == 0 {{
                  mbarrier_arrive(full[0], 128)
                  {copy} // !
                }}
                wait(full, 0)
                y[t] = s[t] + old"
            );
            kernel(32, &body).gives(0..32).or_fails("no async fence since an ordinary read");
        }
    }
}

#[test]
fn an_mbarrier_is_initialised_first_and_counts_its_arrivals() {
    let body = "shared m: tensor<u64>[2]
        if t == 0 { mbarrier_init(m[0], 32) }
        barrier()
        mbarrier_arrive(m[x[0] + i32(BUG)]) // !
        wait(m, 0)
        y[t] = 1";
    kernel(32, body).gives([1]).or_fails("not initialised");
    let body = "shared m: tensor<u64>[1]
        if t == 0 { mbarrier_init(m[0], 1) }
        barrier()
        if t <= i32(BUG) { mbarrier_arrive(m[0], 16) } // !
        y[t] = 1";
    kernel(32, body).gives([1]).or_fails("one arrival too many");
}

/// Multiplies ones by ones, 16 deep. The arguments are lines of the kernel.
fn wgmma(fill: &str, fence: &str, start: &str, finish: &str) -> Case {
    let body = format!(
        "shared b: tensor<f16>[8, 64]
        for i in range(t, 512, 128) {{ b[i / 64, i % 64] = 1.0 }} {fill}
        {fence}
        barrier()
        let a: vec<f16, 8> = 1.0
        var sums: vec<f32, 4> = 0.0
        wgmma(sums, a, b[0, 0]) {start}
        {finish}"
    );
    kernel(128, &body).gives([16; 128])
}

#[test]
fn wgmma_holds_its_operands_until_its_wait() {
    let (fence, finish) = ("fence_async()", "wgmma_wait(0, sums); y[t] = i32(sums[3])");
    wgmma("// !", "if !BUG { fence_async() }", "// !", finish).or_fails("no async fence");
    let early = "if !BUG { wgmma_wait(0, sums) }\ny[t] = i32(sums[3]) // !";
    wgmma("", fence, "", early).or_fails("while a wgmma is in flight");
    let reuse = format!("wgmma_wait(i32(BUG))\nbarrier()\nif t == 0 {{ b[0, 0] = 2.0 }} // !\n{finish}");
    wgmma("", fence, "// !", &reuse).or_fails("read by a wgmma");
}

#[test]
fn a_wait_frees_only_the_groups_that_it_covers() {
    let groups = |fence: &str, wait: &str| {
        format!(
            "wgmma_wait(0, sums)
            var other: vec<f32, 4> = 7.0
            {fence}
            wgmma_start(other, a, b[:, 0 :+ 16], false) {}
            wgmma_commit()
            wgmma(sums, a, b[0, 0])
            {wait}
            y[t] = i32(other[0])
            wgmma_wait(0, sums)",
            if fence.contains("BUG") { "// !" } else { "" }
        )
    };
    let early = groups("wgmma_fence(a)", "wgmma_wait(1 + i32(BUG), other) // !");
    wgmma("", "fence_async()", "", &early).or_fails("leaves in flight");
    let unfenced = groups("if !BUG { wgmma_fence(a) }", "wgmma_wait(1, other)");
    wgmma("", "fence_async()", "", &unfenced).or_fails("needs a `wgmma_fence`");
}

#[test]
fn boxes_are_cut_at_the_edge_and_hold_their_buffer_until_the_wait() {
    let body = |first: &str, finish: &str| {
        format!(
            "shared s: tensor<i32>[256]
            shared m: tensor<u64>[1]
            if t == 0 {{
              mbarrier_init(m[0], 1)
              fence_async()
              mbarrier_arrive(m[0], 32)
              load_box(s[0 :+ 8], x, [508 + {first}
              wait(m, 0)
              {finish}
            }}"
        )
    };
    let gives = |first, finish| kernel(32, &body(first, finish)).gives([508, 509, 510, 511, 0, 0, 0, 0]);
    let stored = "store_box(y, [0], s[0 :+ 8]); store_box_commit(); store_box_wait(0)";
    gives("i32(BUG)], m[0]) // !", stored).or_fails("must start at a multiple of 16 bytes");
    let unawaited = "store_box(y, [0], s[0 :+ 8]); store_box_commit(); store_box_wait(i32(BUG)) // !";
    gives("0], m[0])", unawaited).or_fails("without waiting for this store");
    let reused = format!("{unawaited}\ns[0] = 1 // !");
    gives("0], m[0])", &reused).or_fails("may still be in flight");
}

#[test]
fn a_grid_barrier_orders_what_comes_before_its_arrival() {
    let body = "let block = ctx.block.x
        if BUG { y[64 + 64 * block + t] = 0 }
        let early = if BUG { grid_arrive() } else { u32(0) }
        y[64 + 64 * block + t] = block + t + 1 // !
        let met = if BUG { grid_wait(early) } else { grid_barrier() }
        if block == 0 { y[t] = y[64 + 64 * 2 + 63 - t] * i32(met) } // !";
    kernel(64, body).blocks(3).gives((3..67).rev()).or_fails("race");
    let absent = "if ctx.block.x > 0 || !BUG { y[0] = i32(grid_barrier()) }";
    let case = kernel(32, absent).blocks(2).gives([1]);
    assert!(case.run(true).all(|outcome| outcome.unwrap_err().to_string().contains("deadlock")));
}

#[test]
fn a_dependent_launch_overlaps_the_one_before() {
    let reads_early = "if !BUG { wait_for_previous() }
        let value = y[32 + t] // !
        wait_for_previous()
        y[t] = value";
    let case = kernel(32, "allow_next()\ny[32 + t] = t // !").then("second", 32, reads_early);
    case.gives(0..32).or_fails("earlier launch `first`");

    let writes_early = "if !BUG { wait_for_previous() }
        x[t] = -1 // !
        wait_for_previous()";
    kernel(32, "y[t] = x[t] // !").then("second", 32, writes_early).gives(0..32).or_fails("race");
}

#[test]
fn overlapping_launches_may_share_a_counter() {
    let body = "if BUG { y[t] += 2 } else { atomic_add(y[t], 2) } // !
        wait_for_previous()";
    kernel(32, "atomic_add(y[t], 1) // !").then("second", 32, body).gives([3; 32]).or_fails("earlier launch");
}

#[test]
fn a_barrier_passes_one_warps_wait_on() {
    let body = "if ctx.warp == 0 { wait_for_previous() }
        if !BUG { barrier() }
        y[t] = load<relaxed>(y[64 + t]) // !";
    kernel(64, "store<relaxed>(y[64 + t], t) // !").then("second", 64, body).gives(0..64).or_fails("race");
}

#[test]
fn a_launch_two_back_has_finished_only_if_the_one_between_waited() {
    let chain = |second, third| {
        kernel(32, "y[32 + t] = t // !").then("second", 32, second).then("third", 32, third).gives(0..32)
    };
    let after_wait = "wait_for_previous()\ny[t] = y[32 + t] // !";
    chain("if x[0] == i32(BUG) { wait_for_previous() }", after_wait).or_fails("earlier launch `first`");
    let before_wait = "y[t] = y[32 + t] // !\nwait_for_previous()";
    chain("if BUG { allow_next() }; wait_for_previous(); allow_next()", before_wait).or_fails("race");
}
