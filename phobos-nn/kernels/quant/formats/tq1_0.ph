// TQ1_0: blocks of 256 weights, in 52 bytes of trits and then d.

import "../layout.ph"
import "common/trits.ph"

const COLUMNS = 256
const FILE_BYTES = 54
// Trits; then both rows' d.
const FIELDS = [6, 1, 1]
const CODEBOOK = NO_CODEBOOK

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  put_trits(words, rows, quarter, run = 32)
  words[7] = rows[:, 52 :+ 2] as u32
}

fn unpack(words: vec<u32, 8>, step: int, codebook: any) -> Unpacked {
  return unpack_trits(words, step, words[7], steps = 4)
}
