// Multiplies with `mma`: four warps of two strips each, which fetch the activations together.

import "../weights/codebooks.ph"
import "../weights/layout.ph"
import "../weights/matrix.ph"
import "job.ph"

const WARPS = 4
const STRIPS = 2
const THREADS = 32 * WARPS

fn threads(tile_rows: int) -> int { return THREADS }
fn blocks_per_sm(tile_rows: int) -> int { return 2 }

const STAGES = if chip.async_copy { 4 } else { 2 }

fn run(TILE_ROWS: int, narrowed: tensor<f16>[_, _, STEP], each_job: fn, finish: fn, failed: tensor<u32>[1]) {
  const PIECE_ROWS = THREADS / 8
  const PIECES = TILE_ROWS / PIECE_ROWS
  shared ring: tensor<f16>[STAGES, TILE_ROWS, 8, 8]
  let codebooks = open_codebooks(FORMATS, WARPS)

  fn multiply(job: Job) {
    let part = job.part
    const FORMAT = part.FORMAT
    let strips = [job.first_strip + ctx.warp * STRIPS + i for i in range(0, STRIPS)]
    let present = min(strips, len(part.weights) - 1)
    fn load_units(unit: i32) -> any {
      return [load_unit(FORMAT, part.weights[present[i], unit], streamed = true) for i in range(0, STRIPS)]
    }

    // Without async copies a step's activations wait in registers while the one before is multiplied.
    var held: vec<f16, PIECES, 8> = 0.0
    fn pieces(start: any) -> any { return (start as tensor<f16>[PIECES, THREADS, 8])[:, ctx.thread] }
    fn request(step: i32) {
      if step < end_unit(job) * unit_steps(FORMAT) {
        let from = pieces(narrowed[step, job.first_row])
        if chip.async_copy {
          for<unroll> i in range(0, PIECES) {
            if i * PIECE_ROWS < job.rows { copy_async(pieces(ring[step % STAGES])[i], from[i]) }
          }
        } else {
          for<unroll> i in range(0, PIECES) {
            if i * PIECE_ROWS < job.rows { held[i] = load(from[i]) }
          }
        }
      }
      if chip.async_copy { copy_commit() }
    }
    fn arrive(step: i32) {
      if chip.async_copy { copy_wait(STAGES - 2) } else { store(pieces(ring[step % STAGES]), held) }
      barrier()
      request(step + STAGES - 1)
    }

    for<unroll> i in range(0, STRIPS) { start_looking_ahead(job, part.weights[present[i]]) }
    var upcoming = load_units(first_unit(job))
    wait_for_previous()
    for<unroll> step in range(0, STAGES - 1) { request(first_unit(job) * unit_steps(FORMAT) + step) }
    var sums: vec<f32, STRIPS, TILE_ROWS / 8, 4> = 0.0
    for<unroll 1> unit in range(first_unit(job), end_unit(job)) {
      for<unroll> i in range(0, STRIPS) { look_ahead(job, part.weights[present[i]], unit) }
      let packed = upcoming
      upcoming = load_units(min(unit + 1, end_unit(job) - 1))
      for<unroll> within in range(0, unit_steps(FORMAT)) {
        let step = unit * unit_steps(FORMAT) + within
        arrive(step)
        let weights = [unpack_step(FORMAT, packed[i], within, codebooks) for i in range(0, STRIPS)]
        for<unroll> j in range(0, 4) {
          let operands = [fragment(weights[i], j) for i in range(0, STRIPS)]
          for<unroll> octet in range(0, TILE_ROWS / 8, 2) {
            if 8 * octet >= job.rows { break }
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
    for<unroll> i in range(0, STRIPS) { finish(job, strips[i], sums[i]) }
    barrier()
  }
  each_job(multiply)
}
