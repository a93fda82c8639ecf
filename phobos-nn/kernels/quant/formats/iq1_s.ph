// IQ1_S: blocks of 256 weights. A block holds d, the low bytes of the indices, and 16 bits for every 32 weights: the
// top three bits of four indices, the scale, and whether the shift is downward.

import "../bits.ph"
import "../codebooks/iq1.ph" as grid
import "../layout.ph"
import "common/iq1.ph"

const COLUMNS = 256
const FILE_BYTES = 50
// Indices, which run on into a half of the neighbours' word; both rows' scales and shifts by step; then their d.
const FIELDS = [5, 2, 1]
const CODEBOOK = grid

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  fn put_run(step: i32, row: i32, run: i32, position: i32) {
    let group = u32(rows[row, 34 + position / 4 * 2 :+ 2] as u16)
    put_bits(words, INDEX_BITS * (4 * step + run), u32(rows[row, 2 + position]) | (group >> position % 4 * 3 & 7) << 8)
    words[6] |= (group >> 12 & 7) << 16 * row + 4 * step + 1 | (group >> 15 ^ 1) << 16 * row + 4 * step
  }
  each_eight(quarter, put_run)
  words[5] = words[5] << quarter % 2 * 16
  words[7] = rows[:, 0 :+ 2] as u32
}

fn unpack(words: vec<u32, 8>, step: int, codebook: any) -> Unpacked {
  let indices = flatten([words[:5], words[5] >> ctx.lane % 2 * 16])
  fn upward(half: int) -> Field { return Field(words[6] >> step / 2 * 8, step % 2 * 4, 1) }
  return unpack_iq1(indices, step, codebook, Field(upward(0).word, upward(0).at + 1, 3), upward, words[7])
}
