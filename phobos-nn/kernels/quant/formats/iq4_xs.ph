// IQ4_XS: blocks of 256 weights, each d * (scale - 32) * level. A block holds d, the top two bits and then the low
// nibbles of a scale for every 32 weights, and the nibbles.

import "../bits.ph"
import "../codebooks/iq4.ph" as levels
import "../layout.ph"
import "common/levels.ph"
import "common/small_blocks.ph"

const COLUMNS = 256
const FILE_BYTES = 136
// Nibbles; both rows' scales by step, which run on into a byte of the next word; then their d.
const FIELDS = [16, 1, 2]
const CODEBOOK = levels

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  var scales: vec<u32, 2> = 0
  for<unroll 1> step in range(0, 4) {
    let group = 2 * step + quarter / 2
    put_nibbles(words, step, nibbles_of(rows[:, 8 + 16 * group :+ 16], quarter))
    let high = u32(rows[:, 2 + group / 4]) >> group % 4 * 2 & 3
    scales |= (u32(rows[:, 4 + step]) >> group % 2 * 4 & 15 | high << 4) << 6 * step
  }
  words[16 :+ 3] = [pair(scales & 0xffff), pair(scales >> 16) << quarter / 2 * 8, rows[:, 0 :+ 2] as u32]
}

fn unpack(words: vec<u32, 19>, step: int, codebook: any) -> Unpacked {
  let scale = number(field_across(words[16], 16, words[17] >> ctx.lane / 2 % 2 * 8, 6 * step, 6), 32, 0)
  return finished(scaled_levels(words, step, codebook, scale * words[18] as vec<f16, 2>), 4)
}
