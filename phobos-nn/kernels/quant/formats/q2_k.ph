// Q2_K: blocks of 256 weights. A block holds a 4-bit scale and minimum for every 16, the 2-bit codes, then d and dmin.

import "../layout.ph"
import "common/codes.ph"
import "common/minimums.ph"

const COLUMNS = 256
const FILE_BYTES = 84
const FIELDS = [10, 0, 2]
const CODEBOOK = NO_CODEBOOK

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  fn codes_of(step: i32) -> vec<u32, 2, 16> { return two_bit_codes(rows[:, 16 :+ 64], step, quarter) }
  put_codes(words, 4, 2, codes_of)
  fn group(step: int) -> vec<u32, 2, 2> {
    let both = u32(rows[:, 4 * step + quarter])
    return [both & 15, both >> 4]
  }
  put_minimums(words, 2, 4, rows[:, 80 :+ 4], group)
}

fn unpack(words: vec<u32, 12>, step: int, codebook: any) -> Unpacked {
  return unpack_with_minimums(words, bits = 2, scale_bits = 4, step = step, exponent = 11)
}
