// For IQ4_NL, IQ4_XS and MXFP4, whose nibbles choose among 16 levels. A lane's words start with the nibbles, by step,
// row and column. The codebook has the levels' magnitudes, a byte each; the first eight are negative.

import "../../bits.ph"

fn put_nibbles(words: tensor<u32>[_], step: i32, codes: vec<u32, 2, 16>) {
  words[4 * step :+ 4] = [join(flatten(codes)[i :+ 8], 4) for i in range(0, 32, 8)]
}

// A step's `values`.
fn scaled_levels(words: any, step: int, codebook: tensor<u32>[8], scale: vec<f16, 2>) -> fn {
  // There are two copies. What all lanes hold alike, ptxas would move to a register anew for each use.
  let table = load(codebook[ctx.lane % 2 * 4 :+ 4])
  // A selector of 8 or more gives the sign of the byte that it picks, which is 0. So each half of the table answers
  // only for its own codes.
  fn values(row: int, j: int) -> vec<f16, 4> {
    let nibbles = words[4 * step + 2 * row + j / 2] >> j % 2 * 16
    let negative = permute(table[0], table[1], nibbles)
    return four_signed(permute(table[2], table[3], nibbles ^ 0x8888) - negative + 0x80808080) * scale[row]
  }
  return values
}
