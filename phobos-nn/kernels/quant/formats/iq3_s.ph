// IQ3_S: blocks of 256 weights. A block holds d, the low byte of an index for every 4 weights, the indices' top bits, a
// sign for each weight, and a 4-bit scale for every 32.

import "../bits.ph"
import "../codebooks/iq3_s.ph" as grid
import "../layout.ph"
import "common/signs.ph"

const COLUMNS = 256
const FILE_BYTES = 110
// Indices; signs by step; both rows' scales by step; then their d.
const FIELDS = [13, 1, 1]
const CODEBOOK = grid

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  fn put_run(step: i32, row: i32, run: i32, position: i32) {
    let high = u32(rows[row, 66 + position / 4]) >> position % 4 * 2
    let indices = u32(rows[row, 2 + 2 * position :+ 2]) | ([high, high >> 1] & 1) << 8
    put_bits(words, 18 * (4 * step + run), join(indices, 9))
    words[9 + step] |= spread_signs(u32(rows[row, 74 + position]), run, IQ3_NIBBLES)
    words[13] |= (u32(rows[row, 106 + step]) >> quarter / 2 * 4 & 15) << 16 * row + 4 * step
  }
  each_eight(quarter, put_run)
  words[14] = rows[:, 0 :+ 2] as u32
}

fn unpack(words: vec<u32, 15>, step: int, codebook: any) -> Unpacked {
  return unpack_iq3(words, 72 * step, 9, codebook, words[9 + step], field_at(words[13], 4 * step, 4), words[14], 1)
}
