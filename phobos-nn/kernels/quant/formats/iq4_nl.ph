// IQ4_NL: blocks of 32 weights, each d * level. A block holds d, then the nibbles.

import "../codebooks/iq4.ph" as levels
import "../layout.ph"
import "common/levels.ph"
import "common/small_blocks.ph"

const COLUMNS = 128
const FILE_BYTES = 4 * 18
// Nibbles; then both rows' d by step.
const FIELDS = [8, 2, 0]
const CODEBOOK = levels

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  for<unroll 1> step in range(0, 2) {
    let block = rows[:, (2 * step + quarter / 2) * 18 :+ 18]
    put_nibbles(words, step, nibbles_of(block[:, 2 :+ 16], quarter))
    words[8 + step] = block[:, 0 :+ 2] as u32
  }
}

fn unpack(words: vec<u32, 10>, step: int, codebook: any) -> Unpacked {
  return finished(scaled_levels(words, step, codebook, words[8 + step] as vec<f16, 2>), 2)
}
