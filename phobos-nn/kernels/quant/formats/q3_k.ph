// Q3_K: blocks of 256 weights, each d * (scale - 32) * (code - 4). A block holds the codes' top bits and their low two,
// the low nibbles and then the top two bits of a scale for every 16 weights, and d.

import "../bits.ph"
import "../layout.ph"
import "common/codes.ph"

const COLUMNS = 256
const FILE_BYTES = 110
// Codes; both rows' scales by step, which run on into a byte of the neighbours' word; then their d.
const FIELDS = [13, 1, 1]
const CODEBOOK = NO_CODEBOOK

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  fn codes_of(step: i32) -> vec<u32, 2, 16> {
    return two_bit_codes(rows[:, 32 :+ 64], step, quarter) | one_bit_codes(rows[:, 0 :+ 32], step, quarter) << 2
  }
  put_codes(words, 4, 3, codes_of)
  fn scale(step: int) -> vec<u32, 2> {
    let low = u32(rows[:, 96 + step % 2 * 4 + quarter]) >> step / 2 * 4 & 15
    return low | (u32(rows[:, 104 + quarter]) >> 2 * step & 3) << 4
  }
  let scales = scale(0) | scale(1) << 6 | scale(2) << 12 | scale(3) << 18
  words[12 :+ 3] = [pair(scales & 0xffff), pair(scales >> 16) << quarter % 2 * 8, rows[:, 108 :+ 2] as u32]
}

fn unpack(words: vec<u32, 15>, step: int, codebook: any) -> Unpacked {
  let scale = scale_of(field_across(words[12], 16, words[13] >> ctx.lane % 2 * 8, 6 * step, 6), 32)
  return unpack_codes(words, 3, step, centred(scale, 4, 8), words[14], 4)
}
