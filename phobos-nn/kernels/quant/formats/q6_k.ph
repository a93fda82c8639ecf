// Q6_K: blocks of 256 weights, each d * scale * (code - 32). A block holds the codes' low nibbles, their
// top two bits, a signed byte of scale for every 16 weights, and d.

import "../bits.ph"
import "../layout.ph"
import "common/codes.ph"

const COLUMNS = 256
const FILE_BYTES = 210
// Codes; both rows' scales by step; then their d.
const FIELDS = [26, 0, 1]
const CODEBOOK = NO_CODEBOOK

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  fn codes_of(step: i32) -> vec<u32, 2, 16> {
    let low = u32(rows[:, step / 2 * 64 + quarter * 16 :+ 16]) >> step % 2 * 4 & 15
    return low | two_bit_codes(rows[:, 128 :+ 64], step, quarter) << 4
  }
  put_codes(words, 4, 6, codes_of)
  let scales = [pair(u32(rows[:, 192 + 4 * step + quarter]) ^ 128) for step in range(0, 4)]
  words[24 :+ 3] = [join(scales[:2], 8), join(scales[2:], 8), rows[:, 208 :+ 2] as u32]
}

fn unpack(words: vec<u32, 27>, step: int, codebook: any) -> Unpacked {
  let scale = scale_of(field_at(words[24 + step / 2], step % 2 * 8, 8), 128)
  return unpack_codes(words, 6, step, centred(scale, 32, 8), words[26], 4)
}
