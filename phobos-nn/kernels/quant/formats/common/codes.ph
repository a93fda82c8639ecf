// For formats whose weights are linear in their codes. A lane's words start with the codes, by step, row and column.

import "../../bits.ph"
import "../../layout.ph"

// codes_of(step) gives the lane's codes from the file.
fn put_codes(words: tensor<u32>[_], steps: int, bits: int, codes_of: fn) {
  for<unroll 1> step in range(0, steps) {
    let codes = flatten(codes_of(step))
    words[bits * step :+ bits] = pack_pairs([pair(codes[i :+ 2]) for i in range(0, 32, 2)], bits)
  }
}

// A step's `values`, given dequantize(field, row) for a pair.
fn by_pairs(words: any, bits: int, step: int, dequantize: fn) -> fn {
  fn values(row: int, j: int) -> vec<f16, 4> {
    return flatten([dequantize(packed_pair(words, bits, 16 * step + 8 * row + 2 * j + i), row) for i in range(0, 2)])
  }
  return values
}

// Small whole scales have this exponent, the largest that `number` can give any field.
const SCALE_EXPONENT = 5

// Turns codes into (code * scale + offset) * 2^(exponent - 24), with one instruction for a pair besides its mask. scale
// * 2^exponent must be finite. Both vectors go by row, and `offset` already has its power of two.
record Affine { scale: vec<f16, 2>, offset: vec<f16, 2>, exponent: int }

fn scale_of(field: Field, bias: any) -> vec<f16, 2> { return number(field, bias, SCALE_EXPONENT) }

// For (code - bias) * scale.
fn centred(scale: vec<f16, 2>, bias: any, exponent: int) -> Affine {
  return Affine(scale, scale * (-bias * exp2(exponent - 24 - SCALE_EXPONENT)), exponent)
}

// For code - bias.
fn unscaled(bias: int) -> Affine { return centred(f16([exp2(SCALE_EXPONENT) for row in range(0, 2)]), bias, 15) }

// What multiplies a subnormal whose code starts at bit `at`.
fn slope(affine: Affine, at: int) -> vec<f16, 2> { return affine.scale * exp2(affine.exponent - SCALE_EXPONENT - at) }

fn apply(affine: Affine, field: Field, row: int) -> vec<f16, 2> {
  return fma(subnormal(field), slope(affine, field.at)[row], affine.offset[row])
}

// `factors` holds the f16 of each row that multiplies all of this for `steps` steps.
fn unpack_codes(words: any, bits: int, step: int, affine: Affine, factors: u32, steps: int) -> Unpacked {
  fn dequantize(field: Field, row: int) -> vec<f16, 2> { return apply(affine, field, row) }
  return Unpacked(by_pairs(words, bits, step, dequantize), factors as vec<f16, 2>, 24 - affine.exponent, steps)
}

// The 2-bit codes of the K formats, where each run of 32 bytes holds 128 and those 32 apart share a byte.
fn two_bit_codes(bytes: tensor<u8>[2, 64], step: i32, quarter: i32) -> vec<u32, 2, 16> {
  return u32(bytes[:, step / 2 * 32 + quarter % 2 * 16 :+ 16]) >> step % 2 * 4 + quarter / 2 * 2 & 3
}

// One bit of each code, where the bits of those 32 apart share a byte.
fn one_bit_codes(bytes: tensor<u8>[2, 32], step: i32, quarter: i32) -> vec<u32, 2, 16> {
  return u32(bytes[:, quarter % 2 * 16 :+ 16]) >> 2 * step + quarter / 2 & 1
}
