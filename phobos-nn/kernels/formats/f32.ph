// F32: the weights themselves.

import "../weights/layout.ph"

const COLUMNS = 64
const FILE_BYTES = 256
const FIELDS = [32, 0, 0]

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32) -> vec<u32, 32> {
  return rows[:, 64 * quarter :+ 64] as vec<u32, 32>
}

fn unpack(words: vec<u32, 32>, step: int) -> Codes { return Codes(words as vec<f32, 2, 16>, 1.0, 0.0) }
