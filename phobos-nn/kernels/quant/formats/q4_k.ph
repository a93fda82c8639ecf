// Q4_K: blocks of 256 weights. A block holds d and dmin, a 6-bit scale and minimum for every 32, and the 4-bit codes.

import "../layout.ph"
import "common/codes.ph"
import "common/minimums.ph"

const COLUMNS = 256
const FILE_BYTES = 144
const FIELDS = [16, 3, 2]
const CODEBOOK = NO_CODEBOOK

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  fn codes_of(step: i32) -> vec<u32, 2, 16> { return four_bit_codes(rows[:, 16 :+ 128], step, quarter) }
  put_codes(words, 4, 4, codes_of)
  put_six_bit_minimums(words, 4, rows[:, 0 :+ 16], quarter)
}

fn unpack(words: vec<u32, 21>, step: int, codebook: any) -> Unpacked {
  return unpack_with_minimums(words, bits = 4, scale_bits = 6, step = step, exponent = 9)
}
