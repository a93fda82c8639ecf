// F16: the weights themselves.

import "../layout.ph"

const COLUMNS = 64
const FILE_BYTES = 128
const FIELDS = [16, 0, 0]
const CODEBOOK = NO_CODEBOOK

fn repack(rows: tensor<u8>[2, FILE_BYTES], quarter: i32, words: tensor<u32>[_]) {
  words[0 :+ 16] = rows[:, 32 * quarter :+ 32] as vec<u32, 16>
}

fn unpack(words: vec<u32, 16>, step: int, codebook: any) -> Unpacked { return halves(words) }
