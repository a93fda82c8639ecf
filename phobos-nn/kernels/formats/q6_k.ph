// Q6_K: blocks of 256 weights, each d * scale * (code - 32). A block holds the codes' low nibbles, their
// top two bits, a signed byte of scale for every 16 weights, and d as f16.

import "../weights/bits.ph"
import "../weights/layout.ph"

const COLUMNS = 256
const FILE_BYTES = 210
// Codes by step and row, 16 to three words, and both rows' scales by step; then their d.
const FIELDS = [26, 0, 1]

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32) -> vec<u32, 27> {
  var words: vec<u32, 27> = 0
  for<unroll> step in range(0, 4) {
    let low = u32(rows[:, step / 2 * 64 + quarter * 16 :+ 16]) >> step % 2 * 4 & 15
    let high = u32(rows[:, 128 + step / 2 * 32 + quarter % 2 * 16 :+ 16]) >> step % 2 * 4 + quarter / 2 * 2 & 3
    let codes = low | high << 4
    for<unroll> row in range(0, 2) {
      words[6 * step + 3 * row :+ 3] = pack_sixes([pack_four(codes[row, i :+ 4]) for i in range(0, 16, 4)])
    }
  }
  let scales = [load(rows[:, 192 + 4 * step + quarter]) for step in range(0, 4)]
  words[24 :+ 2] = [pack_signed(flatten(scales[step :+ 2])) for step in range(0, 4, 2)]
  words[26] = rows[:, 208 :+ 2] as u32
  return words
}

fn unpack(words: vec<u32, 27>, step: int) -> Codes {
  fn row_of(packed: vec<u32, 3>) -> vec<f16, 16> {
    return flatten([four_fields(unpack_sixes(packed)[i], 0, 6, 32) for i in range(0, 4)])
  }
  let scale = four_signed(words[24 + step / 2])[step % 2 * 2 :+ 2] * words[26] as vec<f16, 2>
  return Codes([row_of(words[6 * step + 3 * row :+ 3]) for row in range(0, 2)], scale, 0.0)
}
