// MXFP4: blocks of 32 weights, each 2^(e - 128) * level. A block holds the byte e, then the nibbles.

import "../bits.ph"
import "../codebooks/fp4.ph" as levels
import "../layout.ph"
import "common/levels.ph"
import "common/small_blocks.ph"

const COLUMNS = 128
const FILE_BYTES = 4 * 17
// Nibbles; then both rows' scales by step, each the high byte of an f16.
const FIELDS = [8, 1, 0]
const CODEBOOK = levels

// Scales are kept this many powers of two too large, so that the least f16 still shows in a high byte.
const HEADROOM = 8

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  for<unroll 1> step in range(0, 2) {
    let block = rows[:, (2 * step + quarter / 2) * 17 :+ 17]
    // The file's negative levels come last.
    put_nibbles(words, step, nibbles_of(block[:, 1 :+ 16], quarter) ^ 8)
    let scale = (min(u32(block[:, 0]) + (HEADROOM - 1), 255) << 23) as vec<f32, 2>
    words[8] |= (f16(scale) as u32 & 0xff00ff00) >> 8 * step
  }
}

fn unpack(words: vec<u32, 9>, step: int, codebook: any) -> Unpacked {
  let scale = (words[8] << 8 * step & 0xff00ff00) as vec<f16, 2> * exp2(-HEADROOM)
  return finished(scaled_levels(words, step, codebook, scale), 2)
}
