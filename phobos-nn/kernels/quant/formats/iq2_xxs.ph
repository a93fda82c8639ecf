// IQ2_XXS: blocks of 256 weights. A block holds d, then for every 32 weights four indices, their signs and the scale.

import "../bits.ph"
import "../codebooks/iq2_xxs.ph" as grid
import "../layout.ph"
import "common/signs.ph"

const COLUMNS = 256
const FILE_BYTES = 66
// Indices; the neighbours' signs and scales by step; then both rows' d.
const FIELDS = [4, 8, 1]
const CODEBOOK = grid

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  fn put_run(step: i32, row: i32, run: i32, position: i32) {
    let group = rows[row, 2 + position / 4 * 8 :+ 8]
    words[step] |= u32(group[position % 4]) << 8 * run
    put_signs_and_scale(words[4 + 2 * step :+ 2], group[4 :+ 4] as u32, quarter, row, run, IQ2_NIBBLES)
  }
  each_eight(quarter, put_run)
  words[12] = rows[:, 0 :+ 2] as u32
}

fn unpack(words: vec<u32, 13>, step: int, codebook: any) -> Unpacked {
  let both = words[4 + 2 * step :+ 2]
  return unpack_iq2(words, 32 * step, 8, codebook, own_signs(both), shared_scales(both), words[12])
}
