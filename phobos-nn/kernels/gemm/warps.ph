// Multiplies with `mma`: four warps of two strips each, which fetch the activations together.

import "../weights/layout.ph"
import "../weights/matrix.ph"

const WARPS = 4
const STRIPS = 2
const THREADS = 32 * WARPS
const BLOCKS_PER_SM = 2

const STAGES = if chip.async_copy { 4 } else { 2 }

fn run(TILE_ROWS: int, narrowed: tensor<f16>[_, _, STEP], each_tile: fn, finish: fn, failed: tensor<u32>[1]) {
  const PIECES = TILE_ROWS * 8 / THREADS
  shared ring: tensor<f16>[STAGES, TILE_ROWS, 8, 8]
  wait_for_previous()

  fn multiply(part: Part, first_strip: i32, first_row: i32) {
    const FORMAT = part.FORMAT
    const STEPS = units(FORMAT) * unit_steps(FORMAT)
    let strips = [first_strip + ctx.warp * STRIPS + i for i in range(0, STRIPS)]
    fn load_units(unit: i32) -> any {
      let present = min(strips, len(part.weights) - 1)
      return [load_unit(FORMAT, part.weights[present[i], unit], streamed = true) for i in range(0, STRIPS)]
    }

    // Without async copies a step's activations wait in registers while the one before is multiplied.
    var held: vec<f16, PIECES, 8> = 0.0
    fn pieces(start: any) -> any { return (start as tensor<f16>[PIECES, THREADS, 8])[:, ctx.thread] }
    fn request(step: i32) {
      if step < STEPS {
        let from = pieces(narrowed[step, first_row])
        if chip.async_copy {
          for<unroll> i in range(0, PIECES) { copy_async(pieces(ring[step % STAGES])[i], from[i]) }
        } else {
          held = load(from)
        }
      }
      if chip.async_copy { copy_commit() }
    }
    fn arrive(step: i32) {
      if chip.async_copy { copy_wait(STAGES - 2) } else { store(pieces(ring[step % STAGES]), held) }
      barrier()
      request(step + STAGES - 1)
    }

    var upcoming = load_units(0)
    for<unroll> step in range(0, STAGES - 1) { request(step) }
    var sums: vec<f32, STRIPS, TILE_ROWS / 8, 4> = 0.0
    for<unroll 1> unit in range(0, units(FORMAT)) {
      let packed = upcoming
      upcoming = load_units(min(unit + 1, units(FORMAT) - 1))
      for<unroll> within in range(0, unit_steps(FORMAT)) {
        let step = unit * unit_steps(FORMAT) + within
        arrive(step)
        let weights = [FORMAT.unpack(packed[i], within) for i in range(0, STRIPS)]
        for<unroll> j in range(0, 4) {
          let operands = [fragment(weights[i], j) for i in range(0, STRIPS)]
          for<unroll> octet in range(0, TILE_ROWS / 8, 2) {
            let row = 8 * octet + (ctx.lane / 16 * 8 + ctx.lane % 8)
            let inputs = load_matrix(ring[step % STAGES, row, 2 * j + ctx.lane / 8 % 2 ^ ctx.lane % 8], 4)
            for<unroll> i in range(0, STRIPS) {
              sums[i, octet] = mma(operands[i], inputs[:4], sums[i, octet])
              sums[i, octet + 1] = mma(operands[i], inputs[4:], sums[i, octet + 1])
            }
          }
        }
      }
    }
    for<unroll> i in range(0, STRIPS) { finish(part, strips[i], first_row, sums[i]) }
    barrier()
  }
  each_tile(multiply)
}
