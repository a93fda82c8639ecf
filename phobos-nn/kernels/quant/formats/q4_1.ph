// Q4_1: blocks of 32 weights, each d * code + minimum, with 4-bit codes.

import "../layout.ph"
import "common/small_blocks.ph"

const COLUMNS = 128
const FILE_BYTES = 4 * 20
const FIELDS = [8, 4, 0]
const CODEBOOK = NO_CODEBOOK

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  repack_small_blocks(rows, quarter, words, bits = 4, factors = 2)
}

fn unpack(words: vec<u32, 12>, step: int, codebook: any) -> Unpacked {
  return unpack_small_blocks(words, step, bits = 4, factors = 2)
}
