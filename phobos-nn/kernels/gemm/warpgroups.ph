// Multiplies with `wgmma`: two warpgroups of one strip a warp, and one more warp that keeps a ring of
// activations filled, running on into the next job while the others finish this one.

import "../pass.ph"
import "../weights/codebooks.ph"
import "../weights/layout.ph"
import "../weights/matrix.ph"
import "job.ph"

const WARPS = 8
const STRIPS = 1

// A tall tile's sums need the registers that the loader's warpgroup gives up. Two blocks of short ones share an SM.
fn is_tall(tile_rows: int) -> bool { return tile_rows > 32 }
fn threads(tile_rows: int) -> int { return 32 * (WARPS + if is_tall(tile_rows) { 4 } else { 1 }) }
fn blocks_per_sm(tile_rows: int) -> int { return if is_tall(tile_rows) { 1 } else { 2 } }

const RING_BYTES = 128 * 1024
const MOST_STAGES = 16
// Products that may still run while the next operand is unpacked. With a whole step in flight, ptxas serialises them.
const IN_FLIGHT = 2

fn run(TILE_ROWS: int, narrowed: tensor<f16>[_, _, STEP], each_job: fn, finish: fn, failed: tensor<u32>[1]) {
  const STAGE_BYTES = 2 * TILE_ROWS * STEP
  const STAGES = min(RING_BYTES / STAGE_BYTES, MOST_STAGES)
  shared ring: tensor<f16>[STAGES, TILE_ROWS, STEP]
  shared full: tensor<u64>[STAGES]
  shared empty: tensor<u64>[STAGES]
  if ctx.thread < STAGES {
    mbarrier_init(full[ctx.thread], 1)
    mbarrier_init(empty[ctx.thread], WARPS)
    fence_async()
  }
  let codebooks = open_codebooks(FORMATS, ctx.warps)
  barrier()
  var cursor = Cursor(0, 0)

  fn supply(job: Job) {
    const STEPS = unit_steps(job.part.FORMAT)
    wait_for_previous()
    for<unroll 1> step in range(first_unit(job) * STEPS, end_unit(job) * STEPS) {
      await_phase(empty[cursor.slot], cursor.parity ^ 1, failed)
      if elect() {
        mbarrier_arrive(full[cursor.slot], STAGE_BYTES)
        copy_bulk(ring[cursor.slot], narrowed[step, job.first_row], STAGE_BYTES, full[cursor.slot])
      }
      cursor = advanced(cursor, 1, STAGES)
    }
  }

  fn multiply(job: Job) {
    let part = job.part
    const FORMAT = part.FORMAT
    let strip = job.first_strip + ctx.warp
    let weights = part.weights[min(strip, len(part.weights) - 1)]
    start_looking_ahead(job, weights)
    var upcoming = load_unit(FORMAT, weights[first_unit(job)], streamed = true)
    wait_for_previous()
    var sums: vec<f32, TILE_ROWS / 8, 4> = 0.0
    // The slot that unfinished products still read.
    var held = -1
    fn release() {
      if held >= 0 && ctx.lane == 0 { mbarrier_arrive(empty[held]) }
    }
    for<unroll 1> unit in range(first_unit(job), end_unit(job)) {
      look_ahead(job, weights, unit)
      let packed = upcoming
      upcoming = load_unit(FORMAT, weights[min(unit + 1, end_unit(job) - 1)], streamed = true)
      for<unroll> step in range(0, unit_steps(FORMAT)) {
        await_phase(full[cursor.slot], cursor.parity, failed)
        let unpacked = unpack_step(FORMAT, packed, step, codebooks)
        for<unroll> j in range(0, 4) {
          // An operand is unpacked while the ones before it are multiplied.
          wgmma_wait(IN_FLIGHT)
          if j == IN_FLIGHT { release() }
          wgmma(sums, fragment(unpacked, j), ring[cursor.slot, 0, 16 * j])
        }
        held = cursor.slot
        cursor = advanced(cursor, 1, STAGES)
      }
      // With one step to a unit, the next might be unpacked into the registers that this one still reads.
      if unit_steps(FORMAT) == 1 { wgmma_wait(0) }
    }
    wgmma_wait(0, sums)
    release()
    finish(job, strip, sums)
  }

  if ctx.warp >= WARPS {
    if is_tall(TILE_ROWS) { release_registers(24) }
    if ctx.warp == WARPS { each_job(supply) }
  } else {
    if is_tall(TILE_ROWS) { take_registers(240) }
    each_job(multiply)
  }
}
