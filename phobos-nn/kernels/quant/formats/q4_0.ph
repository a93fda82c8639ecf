// Q4_0: blocks of 32 weights, each d * (code - 8), with 4-bit codes.

import "../layout.ph"
import "common/small_blocks.ph"

const COLUMNS = 128
const FILE_BYTES = 4 * 18
const FIELDS = [8, 2, 0]
const CODEBOOK = NO_CODEBOOK

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  repack_small_blocks(rows, quarter, words, bits = 4, factors = 1)
}

fn unpack(words: vec<u32, 10>, step: int, codebook: any) -> Unpacked {
  return unpack_small_blocks(words, step, bits = 4, factors = 1)
}
