// IQ2_S: blocks of 256 weights. A block holds d, the low bytes of the indices, a sign for each weight, the indices' top
// two bits, and a 4-bit scale for every 16 weights.

import "../bits.ph"
import "../codebooks/iq2_s.ph" as grid
import "../layout.ph"
import "common/signs.ph"

const COLUMNS = 256
const FILE_BYTES = 82
// Indices; signs by step; both rows' scales by step; then their d.
const FIELDS = [10, 0, 1]
const CODEBOOK = grid

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  fn put_run(step: i32, row: i32, run: i32, position: i32) {
    let high = u32(rows[row, 66 + position / 4]) >> position % 4 * 2 & 3
    put_bits(words, 10 * (4 * step + run), u32(rows[row, 2 + position]) | high << 8)
    words[5 + step] |= spread_signs(u32(rows[row, 34 + position]), run, IQ2_NIBBLES)
    words[9] |= (u32(rows[row, 74 + position / 4]) >> position / 2 % 2 * 4 & 15) << 16 * row + 4 * step
  }
  each_eight(quarter, put_run)
  words[10] = rows[:, 0 :+ 2] as u32
}

fn unpack(words: vec<u32, 11>, step: int, codebook: any) -> Unpacked {
  return unpack_iq2(words, 40 * step, 10, codebook, words[5 + step], field_at(words[9], 4 * step, 4), words[10])
}
