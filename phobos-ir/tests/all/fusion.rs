//! Kernels as the stages of another.

use phobos_ir::device::{Device, DeviceError, Launch, Memory};
use phobos_ir::{Argument, Chip, Recording, Request, Scalar};

use crate::sim::{Bench, source};

/// Runs stage `i` on row `i` of `words`, with a whole grid barrier or none in place of its wait.
const FRAME: &str = "
    param WAITS = true
    @launch(32) @persistent
    kernel frame(words: tensor<u64>[STAGES, 4], arrivals: tensor<i32>[1]) {
      shared mine: tensor<u64>[4]
      for stage in range(0, STAGES) {
        if ctx.thread < 4 { mine[ctx.thread] = words[stage, ctx.thread] }
        barrier()
        if run_stage(stage, mine[0], [ctx.thread, ctx.warp, ctx.block.x, 0, 0, ctx.blocks.x, 1, 1]) {
          while WAITS && load<acquire>(arrivals[0]) < stage * ctx.blocks.x {}
        }
        barrier()
        if ctx.thread == 0 { atomic_add<release>(arrivals[0], 1) }
      }
    }";

/// Narrower than the next, with a barrier, a scalar, a constant and lanes that return.
const FILL: &str = "
    const STEPS: tensor<i32>[2] = [100, 200]
    @launch(64)
    kernel fill(x: tensor<i32>[N], first: i32) {
      shared turned: tensor<i32>[64]
      turned[63 - ctx.thread] = first + ctx.thread
      barrier()
      if ctx.lane >= 16 { return }
      x[ctx.block.x * 32 + ctx.warp * 16 + ctx.lane] = turned[ctx.thread] + STEPS[ctx.block.x] + N
    }";

/// Reads what the other block wrote.
const REVERSE: &str = "
    const STEPS: tensor<i32>[2] = [1000, 2000]
    @launch(128)
    kernel reverse(x: tensor<i32>[64], y: tensor<i32>[64]) {
      shared scratch: tensor<i32>[128]
      scratch[ctx.thread] = STEPS[ctx.block.x]
      barrier()
      if ctx.warp != 3 { return }
      allow_next()
      wait_for_previous()
      let at = ctx.block.x * 32 + ctx.lane
      y[at] = x[63 - at] + scratch[ctx.lane]
    }";

fn fused(stages: &[&str]) -> Request {
    source(FRAME).stages(stages.iter().map(|text| Request::text("stage.ph", text)))
}

fn run(chip: Chip, request: Request) -> Result<Vec<i32>, DeviceError> {
    let bench = Bench::new(chip);
    let (x, y, arrivals) = (bench.upload(&[0; 64]), bench.upload(&[0; 64]), bench.upload(&[0]));
    let addresses = [x.region().address(), y.region().address()];
    let words = bench.upload(&[addresses[0], 7, 64, 0, addresses[0], addresses[1], 0, 0]);
    let arguments = [
        Argument::tensor(words.region(), Scalar::U64, &[2, 4]),
        Argument::tensor(arrivals.region(), Scalar::I32, &[1]),
    ];
    bench.device.launch(&bench.stream, &Launch::new(&bench.load(request), &arguments, Some([2, 1, 1]))?)?;
    bench.download(&y)
}

#[test]
fn stages_keep_their_own_threads_parameters_and_memory() {
    let x = |at: i32| 7 + 63 - (at % 32 / 16 * 32 + at % 16) + 100 * (at / 32 + 1) + 64;
    let expected: Vec<i32> = (0..64).map(|at| x(63 - at) + 1000 * (at / 32 + 1)).collect();
    let request = fused(&[FILL, REVERSE]);
    let recorded = Recording::new(&request, &request.load().unwrap()).request();
    for (chip, request) in [(Chip::SM_75, request), (Chip::SM_90, recorded)] {
        assert_eq!(run(chip, request).unwrap(), expected, "{chip}");
    }
}

#[test]
fn a_race_between_stages_names_their_lines() {
    let message = run(Chip::SM_86, fused(&[FILL, REVERSE]).set("WAITS", false)).unwrap_err().to_string();
    assert!(message.contains("race") && message.contains("y[at] = x[63 - at]"), "{message}");
}

#[test]
fn each_stage_is_part_of_the_identity() {
    let identity = |stages: &[&str]| fused(stages).load().unwrap().identity();
    assert_ne!(identity(&[FILL, REVERSE]), identity(&[REVERSE, FILL]));
}

#[test]
fn what_cannot_be_a_stage_is_refused() {
    let whole = "@dynshared kernel k() { shared s: tensor<u8>[chip.block_shared_bytes]; s[ctx.thread] = 1 }";
    for (stages, cause) in [
        (&["kernel k() { grid_barrier() }"][..], "have a grid barrier"),
        (&["kernel k() { fence_async() }"], "cannot use bulk copies"),
        (&[whole], "bytes of shared memory, too many for sm_90"),
        (&[], "no stages"),
    ] {
        let message = fused(stages).lower(Chip::SM_90).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert!(fused(&["kernel k() { if chip.bulk_copy { fence_async() } }"]).lower(Chip::SM_90).is_ok());
}
