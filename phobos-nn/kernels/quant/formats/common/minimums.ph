// For Q2_K, Q4_K and Q5_K, whose weights are d * scale * code - dmin * minimum.
//
// They are kept as d * (scale * code + ratio * minimum), which leaves one factor for the whole unit. After the codes
// come the scales and minimums by step, then both rows' d, then their ratios.

import "../../bits.ph"
import "../../layout.ph"
import "codes.ph"

// group(step) gives the lane's scales and then its minimums, by row. `factors` are d and dmin.
fn put_minimums(words: tensor<u32>[_], bits: int, scale_bits: int, factors: tensor<u8>[2, 4], group: fn) {
  let d = f32(factors[:, 0 :+ 2] as vec<f16, 2>)
  let dmin = f32(factors[:, 2 :+ 2] as vec<f16, 2>)
  // The ratio has to be finite. Where d is next to nothing it grows, and the scales shrink to match.
  let smallest = abs(dmin) * exp2(-14) + exp2(-24)
  let factor = f16(where(abs(d) < smallest, where(d < 0.0, -smallest, smallest), d))
  fn two_pairs(both: vec<u32, 2, 2>) -> vec<u32, 2> {
    return [pair(u32(round(f32(both[0]) * (d / f32(factor))))), pair(both[1])]
  }
  let pairs = flatten([two_pairs(group(step)) for step in range(0, 4)])
  words[4 * bits :+ scale_bits / 2] = pack_pairs(pairs, scale_bits)
  words[4 * bits + scale_bits / 2 :+ 2] = [factor as u32, f16(-dmin / f32(factor)) as u32]
}

fn unpack_with_minimums<N>(words: vec<u32, N>, bits: int, scale_bits: int, step: int, exponent: int) -> Unpacked {
  let scale = scale_of(packed_pair(words[4 * bits :], scale_bits, 2 * step), 0)
  let minimum = packed_pair(words[4 * bits :], scale_bits, 2 * step + 1)
  let ratio = words[N - 1] as vec<f16, 2>
  let offset = fma(raised(minimum, exponent - 24), ratio, ratio * -exp2(exponent - 14 - minimum.at))
  return unpack_codes(words, bits, step, Affine(scale, offset, exponent), words[N - 2], 4)
}

// Q4_K and Q5_K start with d, dmin, and twelve bytes that hold a 6-bit scale and minimum for every 32 weights.
fn put_six_bit_minimums(words: tensor<u32>[_], bits: int, start: tensor<u8>[2, 16], quarter: i32) {
  fn group(step: int) -> vec<u32, 2, 2> {
    let at = 4 + (2 * step + quarter / 2) % 4
    let low = [u32(start[:, at]), u32(start[:, at + 4])]
    if step < 2 { return low & 63 }
    return [u32(start[:, at + 8]) & 15, u32(start[:, at + 8]) >> 4] | low >> 6 << 4
  }
  put_minimums(words, bits, 6, start[:, 0 :+ 4], group)
}

// Each run of 32 bytes holds 32 codes in its low nibbles, and the next 32 in its high ones.
fn four_bit_codes(bytes: tensor<u8>[2, 128], step: i32, quarter: i32) -> vec<u32, 2, 16> {
  return u32(bytes[:, 32 * step + quarter % 2 * 16 :+ 16]) >> quarter / 2 * 4 & 15
}
