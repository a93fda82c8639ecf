// Multiplies with `wgmma`: two warpgroups of one strip a warp, and a third whose first warp keeps a ring of
// activations filled, running on into the next tile while the others finish this one.

import "../pass.ph"
import "../weights/layout.ph"
import "../weights/matrix.ph"

const WARPS = 8
const STRIPS = 1
const THREADS = 32 * (WARPS + 4)
const BLOCKS_PER_SM = 1

const RING_BYTES = 128 * 1024
// Products that may still run while the next operand is unpacked. With a whole step in flight, ptxas serialises them.
const IN_FLIGHT = 2

fn run(TILE_ROWS: int, narrowed: tensor<f16>[_, _, STEP], each_tile: fn, finish: fn, failed: tensor<u32>[1]) {
  const STAGE_BYTES = 2 * TILE_ROWS * STEP
  const STAGES = RING_BYTES / STAGE_BYTES
  shared ring: tensor<f16>[STAGES, TILE_ROWS, STEP]
  shared full: tensor<u64>[STAGES]
  shared empty: tensor<u64>[STAGES]
  if ctx.thread < STAGES {
    mbarrier_init(full[ctx.thread], 1)
    mbarrier_init(empty[ctx.thread], WARPS)
    fence_async()
  }
  barrier()
  wait_for_previous()
  var cursor = Cursor(0, 0)

  fn supply(part: Part, first_strip: i32, first_row: i32) {
    for<unroll 1> step in range(0, units(part.FORMAT) * unit_steps(part.FORMAT)) {
      await_phase(empty[cursor.slot], cursor.parity ^ 1, failed)
      if elect() {
        mbarrier_arrive(full[cursor.slot], STAGE_BYTES)
        copy_bulk(ring[cursor.slot], narrowed[step, first_row], STAGE_BYTES, full[cursor.slot])
      }
      cursor = advanced(cursor, 1, STAGES)
    }
  }

  fn multiply(part: Part, first_strip: i32, first_row: i32) {
    const FORMAT = part.FORMAT
    let strip = first_strip + ctx.warp
    let weights = part.weights[min(strip, len(part.weights) - 1)]
    var upcoming = load_unit(FORMAT, weights[0], streamed = true)
    var sums: vec<f32, TILE_ROWS / 8, 4> = 0.0
    // The slot that unfinished products still read.
    var held = -1
    fn release() {
      if held >= 0 && ctx.lane == 0 { mbarrier_arrive(empty[held]) }
    }
    for<unroll 1> unit in range(0, units(FORMAT)) {
      let packed = upcoming
      upcoming = load_unit(FORMAT, weights[min(unit + 1, units(FORMAT) - 1)], streamed = true)
      for<unroll> step in range(0, unit_steps(FORMAT)) {
        await_phase(full[cursor.slot], cursor.parity, failed)
        let unpacked = FORMAT.unpack(packed, step)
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
    finish(part, strip, first_row, sums)
  }

  if ctx.warp >= WARPS {
    release_registers(24)
    if ctx.warp == WARPS { each_tile(supply) }
  } else {
    take_registers(240)
    each_tile(multiply)
  }
}
