// PTQ1_0: blocks of 128 weights, in 26 bytes of trits and then d.

import "../layout.ph"
import "common/trits.ph"

const COLUMNS = 256
const FILE_BYTES = 2 * 28
// Trits; then both rows' d by block.
const FIELDS = [6, 1, 2]
const CODEBOOK = NO_CODEBOOK

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  put_trits(words, rows, quarter, run = 16)
  words[7 :+ 2] = [rows[:, 26 :+ 2] as u32, rows[:, 54 :+ 2] as u32]
}

fn unpack(words: vec<u32, 9>, step: int, codebook: any) -> Unpacked {
  return unpack_trits(words, step, words[7 + step / 2], steps = 2)
}
