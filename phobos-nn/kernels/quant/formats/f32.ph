// F32: rounded to f16 on the way in, as a tensor core would need them anyway.

import "../layout.ph"

const COLUMNS = 64
const FILE_BYTES = 256
const FIELDS = [16, 0, 0]
const CODEBOOK = NO_CODEBOOK

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  words[0 :+ 16] = f16(rows[:, 64 * quarter :+ 64] as vec<f32, 32>) as vec<u32, 16>
}

fn unpack(words: vec<u32, 16>, step: int, codebook: any) -> Unpacked { return halves(words) }
