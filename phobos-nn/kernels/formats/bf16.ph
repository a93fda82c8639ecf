// BF16: the weights themselves.

import "../weights/layout.ph"

const COLUMNS = 64
const FILE_BYTES = 128
const FIELDS = [16, 0, 0]

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32) -> vec<u32, 16> {
  return rows[:, 32 * quarter :+ 32] as vec<u32, 16>
}

fn unpack(words: vec<u32, 16>, step: int) -> Codes { return Codes(words as vec<bf16, 2, 16>, 1.0, 0.0) }
