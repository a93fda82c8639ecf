// Q5_K: as Q4_K, with the codes' fifth bits before their nibbles.

import "../layout.ph"
import "common/codes.ph"
import "common/minimums.ph"

const COLUMNS = 256
const FILE_BYTES = 176
const FIELDS = [20, 3, 2]
const CODEBOOK = NO_CODEBOOK

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  fn codes_of(step: i32) -> vec<u32, 2, 16> {
    return four_bit_codes(rows[:, 48 :+ 128], step, quarter) | one_bit_codes(rows[:, 16 :+ 32], step, quarter) << 4
  }
  put_codes(words, 4, 5, codes_of)
  put_six_bit_minimums(words, 5, rows[:, 0 :+ 16], quarter)
}

fn unpack(words: vec<u32, 25>, step: int, codebook: any) -> Unpacked {
  return unpack_with_minimums(words, bits = 5, scale_bits = 6, step = step, exponent = 10)
}
