// Q8_0: blocks of 32 weights, each an f16 scale and then 32 signed bytes.

import "../bits.ph"
import "../layout.ph"

const COLUMNS = 128
const FILE_BYTES = 4 * 34
// Codes by step, row and column; then the two rows' scales by step.
const FIELDS = [16, 2, 0]
const CODEBOOK = NO_CODEBOOK

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  for<unroll 1> step in range(0, 2) {
    let block = rows[:, (2 * step + quarter / 2) * 34 :+ 34]
    let codes = block[:, 2 + quarter % 2 * 16 :+ 16] as vec<u8, 8, 4>
    words[8 * step :+ 8] = [pack_signed(codes[i]) for i in range(0, 8)]
    words[16 + step] = block[:, 0 :+ 2] as u32
  }
}

fn unpack(words: vec<u32, 18>, step: int, codebook: any) -> Unpacked {
  let scale = words[16 + step] as vec<f16, 2>
  fn values(row: int, j: int) -> vec<f16, 4> { return four_signed(words[8 * step + 4 * row + j]) * scale[row] }
  return finished(values, 2)
}
