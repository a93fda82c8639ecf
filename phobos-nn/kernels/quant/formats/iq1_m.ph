// IQ1_M: blocks of 256 weights. A block holds the low bytes of the indices; a nibble for each, with its top three bits
// and whether its shift is downward; and for every 64 weights 16 bits, with four scales and a nibble of d.

import "../bits.ph"
import "../codebooks/iq1.ph" as grid
import "../layout.ph"
import "common/iq1.ph"

const COLUMNS = 256
const FILE_BYTES = 56
// Indices, and a byte of shifts for each row; both rows' scales by step, in a byte of the neighbours' word and a
// nibble of the next; then their d.
const FIELDS = [6, 1, 2]
const CODEBOOK = grid

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  fn put_run(step: i32, row: i32, run: i32, position: i32) {
    let high = u32(rows[row, 32 + position / 2]) >> position % 2 * 4
    put_bits(words, INDEX_BITS * (4 * step + run), u32(rows[row, position]) | (high & 7) << 8)
    words[5] |= (!high >> 3 & 1) << 16 + 8 * row + 2 * step + run % 2
  }
  each_eight(quarter, put_run)
  let groups = u32(rows[:, 48 :+ 8] as vec<u16, 2, 4>)
  let scales = [join(groups[row] >> 3 * quarter & 7, 3) for row in range(0, 2)]
  let d = [join(groups[row] >> 12, 4) for row in range(0, 2)]
  words[6 :+ 3] = [pair(scales & 255) << quarter % 2 * 8, pair(scales >> 8) << 4 * quarter, pair(d)]
}

fn unpack(words: vec<u32, 9>, step: int, codebook: any) -> Unpacked {
  let scales = field_across(words[6] >> ctx.lane % 2 * 8, 8, words[7] >> ctx.lane % 4 * 4, 3 * step, 3)
  fn upward(half: int) -> Field { return Field(permute(words[5], 0, 0x4342) >> step / 2 * 4 + half, step % 2 * 2, 1) }
  return unpack_iq1(words[:6], step, codebook, scales, upward, words[8])
}
