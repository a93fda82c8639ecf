// The mainloop for `mma`: four warps of two strips each, which load the activations together.

import "../../quant/layout.ph"
import "../../quant/shared_codebooks.ph"
import "../constants.ph"
import "../matrix.ph"
import "work.ph"

const WARPS = 4
const STRIPS = TILE_STRIPS / WARPS
const THREADS = 32 * WARPS

fn threads(tile_n: int) -> int { return THREADS }
fn blocks_per_sm(tile_n: int) -> int { return gemm_blocks_per_sm(false, tile_n) }

const DEPTH = if chip.async_copy { 4 } else { 2 }

fn run(TILE_N: int, activations: tensor<f16>[_, _, K_STEP], each_work_item: fn, epilogue: fn, failed: tensor<u32>[1]) {
  const PIECE_ROWS = THREADS / 8
  const PIECES = TILE_N / PIECE_ROWS
  shared ring: tensor<f16>[DEPTH, TILE_N, 8, 8]
  let codebooks = open_codebooks(FORMATS, WARPS)

  fn mainloop(work: WorkItem) {
    let part = work.part
    const FORMAT = part.FORMAT
    let strips = [work.first_strip + ctx.warp * STRIPS + i for i in range(0, STRIPS)]
    let present = min(strips, len(part.weights) - 1)
    fn load_units(unit: i32) -> any {
      return [load_unit(FORMAT, part.weights[present[i], unit], in_global = true) for i in range(0, STRIPS)]
    }

    // Without async copies a step's activations wait in registers while the one before is multiplied.
    var held: vec<f16, PIECES, 8> = 0.0
    fn pieces(start: any) -> any { return (start as tensor<f16>[PIECES, THREADS, 8])[:, ctx.thread] }
    fn request(step: i32) {
      if step < end_unit(work) * unit_steps(FORMAT) {
        let from = pieces(activations[step, work.first_row])
        if chip.async_copy {
          for<unroll> i in range(0, PIECES) {
            if i * PIECE_ROWS < work.rows { copy_async(pieces(ring[step % DEPTH])[i], from[i]) }
          }
        } else {
          for<unroll> i in range(0, PIECES) {
            if i * PIECE_ROWS < work.rows { held[i] = load(from[i]) }
          }
        }
      }
      if chip.async_copy { copy_commit() }
    }
    fn arrive(step: i32) {
      if chip.async_copy { copy_wait(DEPTH - 2) } else { store(pieces(ring[step % DEPTH]), held) }
      barrier()
      request(step + DEPTH - 1)
    }

    for<unroll> i in range(0, STRIPS) { start_prefetching(work, part.weights[present[i]]) }
    var upcoming = load_units(first_unit(work))
    wait_for_previous()
    for<unroll> step in range(0, DEPTH - 1) { request(first_unit(work) * unit_steps(FORMAT) + step) }
    var sums: vec<f32, STRIPS, TILE_N / 8, 4> = 0.0
    for<unroll 1> unit in range(first_unit(work), end_unit(work)) {
      for<unroll> i in range(0, STRIPS) { prefetch_weights(work, part.weights[present[i]], unit) }
      let packed = upcoming
      upcoming = load_units(min(unit + 1, end_unit(work) - 1))
      for<unroll> within in range(0, unit_steps(FORMAT)) {
        let step = unit * unit_steps(FORMAT) + within
        arrive(step)
        let weights = [unpack_step(FORMAT, packed[i], within, codebooks) for i in range(0, STRIPS)]
        for<unroll> j in range(0, 4) {
          let operands = [fragment(weights[i], j) for i in range(0, STRIPS)]
          for<unroll> n_tile in range(0, TILE_N / 8, 2) {
            if 8 * n_tile >= work.rows { break }
            let row = 8 * n_tile + (ctx.lane / 16 * 8 + ctx.lane % 8)
            let inputs = load_matrix(ring[step % DEPTH, row, 2 * j + ctx.lane / 8 % 2 ^ ctx.lane % 8], 4)
            for<unroll> i in range(0, STRIPS) {
              sums[i, n_tile] = mma(operands[i], inputs[:4], sums[i, n_tile])
              sums[i, n_tile + 1] = mma(operands[i], inputs[4:], sums[i, n_tile + 1])
            }
          }
        }
      }
    }
    for<unroll> i in range(0, STRIPS) { epilogue(work, strips[i], sums[i]) }
    barrier()
  }
  each_work_item(mainloop)
}
