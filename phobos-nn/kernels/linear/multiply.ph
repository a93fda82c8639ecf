// The inner product of a matvec: one warp multiplies a K slice of a strip by a few rows of activations. Those are the
// columns of the tensor core's B operand, so a row's result does not depend on how many there are.

import "../quant/layout.ph"
import "../quant/shared_codebooks.ph"

// Multiplies `k_slice` columns, of which the matrix may have only `columns`, by `n_tiles` n8 tiles of rows.
// inputs(n_tile, column) gives the 16 activations from that column of the slice, in row 8 * n_tile + ctx.lane / 4. Lane
// 4p + t gets outputs 2p and 2p + 1, for rows 2t and 2t + 1 of each n8 tile.
fn multiply(
  FORMAT: module,
  words: tensor<u32>[_],
  in_global: bool,
  codebooks: Codebooks,
  k_slice: int,
  columns: any,
  n_tiles: int,
  inputs: fn,
) -> vec<f32, n_tiles, 4> {
  // Adding to -0 costs no instruction.
  var total: vec<f32, n_tiles, 4> = -0.0
  var power = 1.0
  for<unroll> unit in range(0, k_slice / FORMAT.COLUMNS) {
    if unit * FORMAT.COLUMNS >= columns { break }
    let packed = load_unit(FORMAT, words[unit * unit_words(FORMAT) :+ unit_words(FORMAT)], in_global)
    var sums: vec<f32, n_tiles, 4> = 0.0
    for<unroll> step in range(0, unit_steps(FORMAT)) {
      let weights = unpack_step(FORMAT, packed, step, codebooks)
      let operands = [as_operand([weights.values(0, j), weights.values(1, j)]) for j in range(0, 4)]
      for<unroll> n_tile in range(0, n_tiles) {
        let x = inputs(n_tile, unit * FORMAT.COLUMNS + step * K_STEP + ctx.lane % 4 * 16)
        for<unroll> j in range(0, 4) { sums[n_tile] = mma(operands[j], x[4 * j :+ 4], sums[n_tile]) }
        if (step + 1) % weights.steps == 0 {
          total[n_tile] = fma(sums[n_tile], [f32(weights.factor[i / 2]) for i in range(0, 4)], total[n_tile])
          sums[n_tile] = [0.0, 0.0, 0.0, 0.0]
          power = exp2(weights.shift)
        }
      }
    }
  }
  return total * power
}
