// TQ2_0: blocks of 256 weights, each d * (code - 1). A block holds the 2-bit codes, then d.

import "../layout.ph"
import "common/codes.ph"

const COLUMNS = 256
const FILE_BYTES = 66
// Codes; then both rows' d.
const FIELDS = [8, 0, 1]
const CODEBOOK = NO_CODEBOOK

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  fn codes_of(step: i32) -> vec<u32, 2, 16> { return two_bit_codes(rows[:, 0 :+ 64], step, quarter) }
  put_codes(words, 4, 2, codes_of)
  words[8] = rows[:, 64 :+ 2] as u32
}

fn unpack(words: vec<u32, 9>, step: int, codebook: any) -> Unpacked {
  return unpack_codes(words, 2, step, unscaled(1), words[8], 4)
}
