// For Q4_0, Q4_1, Q5_0 and Q5_1. A block has 32 weights: an f16 scale, perhaps an f16 minimum, perhaps the fifth bits
// of the codes, and their nibbles. With no minimum the codes are centred.
//
// A unit is four blocks. After the codes come both rows' scales by step, then any minimums.

import "../../bits.ph"
import "../../layout.ph"
import "codes.ph"

// The low nibbles are a block's first 16 codes.
fn nibbles_of(bytes: tensor<u8>[2, 16], quarter: i32) -> vec<u32, 2, 16> { return u32(bytes) >> quarter % 2 * 4 & 15 }

fn repack_small_blocks(rows: tensor<u8>[2, _], quarter: i32, words: tensor<u32>[_], bits: int, factors: int) {
  const BYTES = 2 * factors + 4 * bits
  fn start(step: i32) -> i32 { return (2 * step + quarter / 2) * BYTES }
  fn codes_of(step: i32) -> vec<u32, 2, 16> {
    let nibbles = nibbles_of(rows[:, start(step) + BYTES - 16 :+ 16], quarter)
    if bits == 4 { return nibbles }
    let fifths = u32(rows[:, start(step) + 2 * factors + quarter % 2 * 2 :+ 2] as vec<u16, 2>)
    return nibbles | [[fifths[row] >> i & 1 for i in range(0, 16)] for row in range(0, 2)] << 4
  }
  put_codes(words, 2, bits, codes_of)
  words[2 * bits :+ 2 * factors] = [rows[:, start(i % 2) + i / 2 * 2 :+ 2] as u32 for i in range(0, 2 * factors)]
}

fn unpack_small_blocks(words: any, step: int, bits: int, factors: int) -> Unpacked {
  let scale = words[2 * bits + step] as vec<f16, 2>
  fn dequantize(field: Field, row: int) -> vec<f16, 2> {
    if factors == 1 { return number(field, 1 << bits - 1, 0) * scale[row] }
    return fma(number(field, 0, 0), scale[row], (words[2 * bits + 2 + step] as vec<f16, 2>)[row])
  }
  return finished(by_pairs(words, bits, step, dequantize), 2)
}
