// A warp's product of one strip with a few rows of activations, which are the columns of a tensor core's second
// operand. A row's result does not depend on how many there are.

import "codebooks.ph"
import "layout.ph"

// Multiplies `span` columns, of which the matrix may have only `columns`, by `octets` times 8 rows. The weights lie
// in global memory if `streamed`. inputs(octet, column) gives the 16 activations from that column of the span, in row
// 8 * octet + ctx.lane / 4. Lane 4p + t gets outputs 2p and 2p + 1 of each octet's rows 2t and 2t + 1.
fn multiply(
  FORMAT: module,
  words: tensor<u32>[_],
  streamed: bool,
  codebooks: Codebooks,
  span: int,
  columns: any,
  octets: int,
  inputs: fn,
) -> vec<f32, octets, 4> {
  // Adding to -0 costs no instruction.
  var total: vec<f32, octets, 4> = -0.0
  var power = 1.0
  for<unroll> unit in range(0, span / FORMAT.COLUMNS) {
    if unit * FORMAT.COLUMNS >= columns { break }
    let packed = load_unit(FORMAT, words[unit * unit_words(FORMAT) :+ unit_words(FORMAT)], streamed)
    var sums: vec<f32, octets, 4> = 0.0
    for<unroll> step in range(0, unit_steps(FORMAT)) {
      let weights = unpack_step(FORMAT, packed, step, codebooks)
      let operands = [as_operand([weights.values(0, j), weights.values(1, j)]) for j in range(0, 4)]
      for<unroll> octet in range(0, octets) {
        let x = inputs(octet, unit * FORMAT.COLUMNS + step * STEP + ctx.lane % 4 * 16)
        for<unroll> j in range(0, 4) { sums[octet] = mma(operands[j], x[4 * j :+ 4], sums[octet]) }
        if (step + 1) % weights.steps == 0 {
          total[octet] = fma(sums[octet], [f32(weights.factor[i / 2]) for i in range(0, 4)], total[octet])
          sums[octet] = [0.0, 0.0, 0.0, 0.0]
          power = exp2(weights.shift)
        }
      }
    }
  }
  return total * power
}
