// The warp-specialised mainloop for `wgmma`. Two consumer warpgroups take one strip a warp. A producer warp keeps a
// ring of activations filled, and runs on into the next work item while the consumers finish this one.

import "../../common/pipeline.ph"
import "../../quant/layout.ph"
import "../../quant/shared_codebooks.ph"
import "../constants.ph"
import "../matrix.ph"
import "work.ph"

const WARPS = TILE_STRIPS

fn blocks_per_sm(tile_n: int) -> int { return gemm_blocks_per_sm(true, tile_n) }
// A large tile's accumulators need the registers that the producer's warpgroup gives up.
fn is_large(tile_n: int) -> bool { return blocks_per_sm(tile_n) == 1 }
fn threads(tile_n: int) -> int { return 32 * (WARPS + if is_large(tile_n) { 4 } else { 1 }) }

const RING_BYTES = 128 * 1024
const MAX_DEPTH = 16
// Products that may still run while the next operand is unpacked. With a whole step in flight, ptxas serialises them.
const IN_FLIGHT = 2

fn run(TILE_N: int, activations: tensor<f16>[_, _, K_STEP], each_work_item: fn, epilogue: fn, failed: tensor<u32>[1]) {
  const BUFFER_BYTES = 2 * TILE_N * K_STEP
  const DEPTH = min(RING_BYTES / BUFFER_BYTES, MAX_DEPTH)
  shared ring: tensor<f16>[DEPTH, TILE_N, K_STEP]
  shared full: tensor<u64>[DEPTH]
  shared empty: tensor<u64>[DEPTH]
  if ctx.thread < DEPTH {
    mbarrier_init(full[ctx.thread], 1)
    mbarrier_init(empty[ctx.thread], WARPS)
    fence_async()
  }
  let codebooks = open_codebooks(FORMATS, ctx.warps)
  barrier()
  var pipe = PipelineState(0, 0)

  fn producer(work: WorkItem) {
    const STEPS = unit_steps(work.part.FORMAT)
    wait_for_previous()
    for<unroll 1> step in range(first_unit(work) * STEPS, end_unit(work) * STEPS) {
      await_phase(empty[pipe.index], pipe.phase ^ 1, failed)
      if elect() {
        mbarrier_arrive(full[pipe.index], BUFFER_BYTES)
        copy_bulk(ring[pipe.index], activations[step, work.first_row], BUFFER_BYTES, full[pipe.index])
      }
      pipe = advanced(pipe, 1, DEPTH)
    }
  }

  fn consumer(work: WorkItem) {
    let part = work.part
    const FORMAT = part.FORMAT
    let strip = work.first_strip + ctx.warp
    let weights = part.weights[min(strip, len(part.weights) - 1)]
    start_prefetching(work, weights)
    var upcoming = load_unit(FORMAT, weights[first_unit(work)], in_global = true)
    wait_for_previous()
    var sums: vec<f32, TILE_N / 8, 4> = 0.0
    // The buffer that products in flight still read.
    var held = -1
    fn release() {
      if held >= 0 && ctx.lane == 0 { mbarrier_arrive(empty[held]) }
    }
    for<unroll 1> unit in range(first_unit(work), end_unit(work)) {
      prefetch_weights(work, weights, unit)
      let packed = upcoming
      upcoming = load_unit(FORMAT, weights[min(unit + 1, end_unit(work) - 1)], in_global = true)
      for<unroll> step in range(0, unit_steps(FORMAT)) {
        await_phase(full[pipe.index], pipe.phase, failed)
        let unpacked = unpack_step(FORMAT, packed, step, codebooks)
        for<unroll> j in range(0, 4) {
          // An operand is unpacked while the ones before it are multiplied.
          wgmma_wait(IN_FLIGHT)
          if j == IN_FLIGHT { release() }
          wgmma(sums, fragment(unpacked, j), ring[pipe.index, 0, 16 * j])
        }
        held = pipe.index
        pipe = advanced(pipe, 1, DEPTH)
      }
      // With one step to a unit, the next might be unpacked into the registers that this one still reads.
      if unit_steps(FORMAT) == 1 { wgmma_wait(0) }
    }
    wgmma_wait(0, sums)
    release()
    epilogue(work, strip, sums)
  }

  if ctx.warp >= WARPS {
    if is_large(TILE_N) { release_registers(24) }
    if ctx.warp == WARPS { each_work_item(producer) }
  } else {
    if is_large(TILE_N) { take_registers(240) }
    each_work_item(consumer)
  }
}
