// Q5_1: blocks of 32 weights, each d * code + minimum, with 5-bit codes.

import "../layout.ph"
import "common/small_blocks.ph"

const COLUMNS = 128
const FILE_BYTES = 4 * 24
const FIELDS = [10, 4, 0]
const CODEBOOK = NO_CODEBOOK

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  repack_small_blocks(rows, quarter, words, bits = 5, factors = 2)
}

fn unpack(words: vec<u32, 14>, step: int, codebook: any) -> Unpacked {
  return unpack_small_blocks(words, step, bits = 5, factors = 2)
}
