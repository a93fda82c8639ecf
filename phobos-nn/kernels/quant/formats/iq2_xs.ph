// IQ2_XS: blocks of 256 weights. A block holds d, a 9-bit index and seven signs for every 8 weights, and a 4-bit scale
// for every 16.

import "../bits.ph"
import "../codebooks/iq2_xs.ph" as grid
import "../layout.ph"
import "common/signs.ph"

const COLUMNS = 256
const FILE_BYTES = 74
// For each step, 28 bits of signs and 36 of indices; both rows' scales by step; then their d.
const FIELDS = [9, 0, 1]
const CODEBOOK = grid

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  fn put_run(step: i32, row: i32, run: i32, position: i32) {
    let code = u32(rows[row, 2 + 2 * position :+ 2] as u16)
    words[2 * step] |= spread_seven_signs(code >> 9, run, IQ2_NIBBLES)
    put_bits(words, 64 * step + 28 + 9 * run, code & 511)
    words[8] |= (u32(rows[row, 66 + position / 4]) >> position / 2 % 2 * 4 & 15) << 16 * row + 4 * step
  }
  each_eight(quarter, put_run)
  words[9] = rows[:, 0 :+ 2] as u32
}

fn unpack(words: vec<u32, 10>, step: int, codebook: any) -> Unpacked {
  let scales = field_at(words[8], 4 * step, 4)
  return unpack_iq2(words, 64 * step + 28, 9, codebook, eight_signs(words[2 * step]), scales, words[9])
}
