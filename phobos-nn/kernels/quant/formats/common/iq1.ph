// For IQ1_S and IQ1_M. Each run of 8 weights is d * (2 * scale + 1) * (entry + shift), where an 11-bit index picks an
// entry of -1, 0 and 1, and the shift is an eighth either way. A lane's words start with its 16 indices, end to end, by
// step, row and column.

import "../../bits.ph"
import "../../layout.ph"
import "codes.ph"

const INDEX_BITS = 11

// upward(half) is a 1-bit field, set where that half of the lane's columns is shifted up.
fn unpack_iq1(indices: vec<u32, 6>, step: int, codebook: any, scales: Field, upward: fn, d: u32) -> Unpacked {
  let downward = centred(scale_of(scales, -0.5), 1.125, 11)
  let entries = [look_up(codebook, indices, INDEX_BITS * (4 * step + run), INDEX_BITS) for run in range(0, 4)]
  fn values(row: int, j: int) -> vec<f16, 4> {
    let offset = fma(subnormal(upward(j / 2)), slope(downward, upward(j / 2).at + 2), downward.offset)
    let affine = Affine(downward.scale, offset, downward.exponent)
    return flatten([apply(affine, Field(entries[2 * row + j / 2], j % 2 * 4 + 2 * i, 2), row) for i in range(0, 2)])
  }
  return Unpacked(values, d as vec<f16, 2>, 24 - downward.exponent + 1, 4)
}
