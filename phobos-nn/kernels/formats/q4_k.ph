// Q4_K: blocks of 256 weights, each d * scale * code - dmin * minimum. A block holds d and dmin as f16,
// twelve bytes with a 6-bit scale and minimum for every 32 weights, and the 4-bit codes.

import "../weights/bits.ph"
import "../weights/layout.ph"

const COLUMNS = 256
const FILE_BYTES = 144
// Codes by step and column, the second row in the high nibbles; then both rows' scales and minimums by
// step; then their d, and their -dmin.
const FIELDS = [16, 3, 2]

fn scale_and_minimum(packed: tensor<u8>[12], group: i32) -> vec<u32, 2> {
  let low = u32([packed[group % 4], packed[group % 4 + 4]])
  let nibbles = u32(packed[group % 4 + 8]) >> [0, 4] & 15
  return where(group < 4, low & 63, nibbles | low >> 6 << 4)
}

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32) -> vec<u32, 21> {
  var words: vec<u32, 21> = 0
  var groups: vec<u32, 4> = 0
  for<unroll> step in range(0, 4) {
    let codes = u32(rows[:, 16 + 32 * step + quarter % 2 * 16 :+ 16]) >> quarter / 2 * 4 & 15
    words[4 * step :+ 4] = [pack_four(codes[0, i :+ 4] | codes[1, i :+ 4] << 4) for i in range(0, 16, 4)]
    let group = [scale_and_minimum(rows[row, 4 :+ 12], 2 * step + quarter / 2) for row in range(0, 2)]
    groups[step] = pack_four(flatten([group[:, 0], group[:, 1]]))
  }
  words[16 :+ 3] = pack_sixes(groups)
  words[19 :+ 2] = [rows[:, 0 :+ 2] as u32, rows[:, 2 :+ 2] as u32 ^ 0x80008000]
  return words
}

fn unpack(words: vec<u32, 21>, step: int) -> Codes {
  let codes = [flatten([four_fields(words[4 * step + i], 4 * row, 4, 0) for i in range(0, 4)]) for row in range(0, 2)]
  let factors = four_fields(unpack_sixes(words[16 :+ 3])[step], 0, 6, 0) * words[19 :+ 2] as vec<f16, 4>
  return Codes(codes, factors[0 :+ 2], factors[2 :+ 2])
}
