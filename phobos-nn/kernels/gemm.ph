// A projection of many rows, on tensor cores.
//
// A tile is a band of the matrix by TILE_ROWS rows of the batch. Each warp loads its own strips straight
// into registers and unpacks them there; only the activations, which `narrow.ph` has readied, pass through
// shared memory. A file of `gemm/` does the multiplying, in the way that suits the chip.

import "gemm/warpgroups.ph" as warpgroups
import "gemm/warps.ph" as warps
import "weights/layout.ph"
import "weights/matrix.ph"

// A file of `outputs/`.
param OUTPUT
param TILE_ROWS

const CORE = if chip.wgmma { warpgroups } else { warps }
const BAND = CORE.WARPS * CORE.STRIPS * STRIP

// Blocks take the tiles in turn. `narrowed` has room for whole tiles, whatever they hold past the last row.
@launch(CORE.THREADS, CORE.BLOCKS_PER_SM)
@dynshared
kernel gemm(
  narrowed: tensor<f16>[ceil_div(INPUTS, 256) * 256 / STEP, _, STEP],
  scales: tensor<f32>[ROWS],
  matrix: Matrix,
  output: OUTPUT.Output,
  failed: tensor<u32>[1],
) {
  allow_next()
  // Calls visit(part, first_strip, first_row) for each of the block's tiles. Neighbours share their weights.
  fn each_tile(visit: fn) {
    let across = ceil_div(ROWS, TILE_ROWS)
    for<unroll 1> tile in range(ctx.block.x, bands(BAND) * across, ctx.blocks.x) {
      fn in_band(part: Part, band: i32) { visit(part, band * (BAND / STRIP), tile % across * TILE_ROWS) }
      in_part(matrix, tile / across, BAND, in_band)
    }
  }

  // Lane 4p + t holds outputs 2p and 2p + 1 of a strip, for rows 2t and 2t + 1 of each octet.
  fn finish(part: Part, strip: i32, first_row: i32, sums: vec<f32, TILE_ROWS / 8, 4>) {
    if strip >= len(part.weights) { return }
    let at = part.first_output + strip * STRIP + ctx.lane / 4 * 2
    // Eight loads go out together, since none may pass a store.
    for<unroll> octet in range(0, TILE_ROWS / 8, 4) {
      let rows = [first_row + 8 * (octet + i / 2) + ctx.lane % 4 * 2 + i % 2 for i in range(0, 8)]
      let scale = [scales[min(rows[i], ROWS - 1)] for i in range(0, 8)]
      var prepared = [OUTPUT.UNPREPARED for i in range(0, 8)]
      for<unroll> i in range(0, 8) {
        if rows[i] < ROWS { prepared[i] = OUTPUT.prepare(output, rows[i], at) }
      }
      for<unroll> i in range(0, 8) {
        let four = sums[octet + i / 2]
        if rows[i] < ROWS { OUTPUT.finish(output, rows[i], at, prepared[i], [four[i % 2], four[2 + i % 2]] * scale[i]) }
      }
    }
  }

  CORE.run(TILE_ROWS, narrowed, each_tile, finish, failed)
}
