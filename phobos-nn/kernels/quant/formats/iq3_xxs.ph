// IQ3_XXS: blocks of 256 weights. A block holds d, an index for every 4 weights, and the signs and scale of every 32.

import "../bits.ph"
import "../codebooks/iq3_xxs.ph" as grid
import "../layout.ph"
import "common/signs.ph"

const COLUMNS = 256
const FILE_BYTES = 98
// Indices; the neighbours' signs and scales by step; then both rows' d.
const FIELDS = [8, 8, 1]
const CODEBOOK = grid

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  fn put_run(step: i32, row: i32, run: i32, position: i32) {
    put_bits(words, 16 * (4 * step + run), u32(rows[row, 2 + 2 * position :+ 2] as u16))
    let file = rows[row, 66 + position / 4 * 4 :+ 4] as u32
    put_signs_and_scale(words[8 + 2 * step :+ 2], file, quarter, row, run, IQ3_NIBBLES)
  }
  each_eight(quarter, put_run)
  words[16] = rows[:, 0 :+ 2] as u32
}

fn unpack(words: vec<u32, 17>, step: int, codebook: any) -> Unpacked {
  let both = words[8 + 2 * step :+ 2]
  return unpack_iq3(words, 64 * step, 8, codebook, own_signs(both), shared_scales(both), words[16], -1)
}
