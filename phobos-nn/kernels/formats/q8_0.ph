// Q8_0: blocks of 32 weights, each an f16 scale and then 32 signed bytes.

import "../weights/bits.ph"
import "../weights/layout.ph"

const COLUMNS = 128
const FILE_BYTES = 4 * BLOCK_BYTES
// Codes by step, row and column; then the two rows' scales by step.
const FIELDS = [16, 2, 0]

const BLOCK_BYTES = 34

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32) -> vec<u32, 18> {
  var words: vec<u32, 18> = 0
  for<unroll> step in range(0, 2) {
    let block = rows[:, (2 * step + quarter / 2) * BLOCK_BYTES :+ BLOCK_BYTES]
    let codes = block[:, 2 + quarter % 2 * 16 :+ 16] as vec<u8, 8, 4>
    words[8 * step :+ 8] = [pack_signed(codes[i]) for i in range(0, 8)]
    words[16 + step] = block[:, 0 :+ 2] as u32
  }
  return words
}

fn unpack(words: vec<u32, 18>, step: int) -> Codes {
  let codes = [four_signed(words[8 * step + i]) for i in range(0, 8)] as vec<f16, 2, 16>
  return Codes(codes, words[16 + step] as vec<f16, 2>, 0.0)
}
