// Q2_0: blocks of 64 weights, each d * (code - 1). A block holds d, then the 2-bit codes in order.

import "../layout.ph"
import "common/codes.ph"

const COLUMNS = 256
const FILE_BYTES = 4 * 18
// Codes; then both rows' d by step.
const FIELDS = [8, 0, 4]
const CODEBOOK = NO_CODEBOOK

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  fn codes_of(step: i32) -> vec<u32, 2, 16> {
    let packed = rows[:, 18 * step + 2 + 4 * quarter :+ 4] as vec<u32, 2>
    return [[packed[row] >> 2 * i & 3 for i in range(0, 16)] for row in range(0, 2)]
  }
  put_codes(words, 4, 2, codes_of)
  words[8 :+ 4] = [rows[:, 18 * step :+ 2] as u32 for step in range(0, 4)]
}

fn unpack(words: vec<u32, 12>, step: int, codebook: any) -> Unpacked {
  return unpack_codes(words, 2, step, unscaled(1), words[8 + step], 1)
}
