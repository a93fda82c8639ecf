// For the IQ2 and IQ3 formats, whose weights are d * (scale + 0.5) * magnitude, times a power of two and a sign.
// Indices pick the magnitudes from a codebook.
//
// A lane has four runs of 8 weights in a step, by row and column. Their signs make one word, with a nibble for each
// place in a run and a bit of it for each run.

import "../../bits.ph"
import "../../layout.ph"
import "codes.ph"

const EXPONENT = 11
// The nibble of each place.
const IQ2_NIBBLES = [0, 1, 2, 3, 4, 5, 6, 7]
const IQ3_NIBBLES = [0, 2, 4, 6, 1, 3, 5, 7]

fn spread_signs(signs: u32, run: i32, NIBBLES: any) -> u32 {
  return sum([(signs >> place & 1) << 4 * NIBBLES[place] for place in range(0, 8)]) << run
}

// Where a run always has an even number of negative weights, the file has seven signs. They are kept as running
// parities, whose differences give all eight. That leaves the word's top nibble free.
fn spread_seven_signs(signs: u32, run: i32, NIBBLES: any) -> u32 {
  let spread = spread_signs(signs & 127, run, NIBBLES)
  let twos = spread ^ spread << 4
  let fours = twos ^ twos << 8
  return (fours ^ fours << 16) & ones(28)
}

fn eight_signs(parities: u32) -> u32 { return parities & ones(28) ^ parities << 4 }

// IQ2_XXS and IQ3_XXS follow the signs of 32 weights with their scale. Neighbours have the same scales, so they share
// both their words of signs, each of which carries one row's.
fn put_signs_and_scale(both: tensor<u32>[2], file: u32, quarter: i32, row: i32, run: i32, NIBBLES: any) {
  both[quarter % 2] |= spread_seven_signs(file >> 7 * (quarter % 2 * 2 + run % 2), run, NIBBLES)
  both[row] |= file >> 28 << 28
}

fn own_signs(both: vec<u32, 2>) -> u32 { return eight_signs(where(ctx.lane % 2 == 0, both[0], both[1])) }
fn shared_scales(both: vec<u32, 2>) -> Field { return Field(permute(both[0], both[1], 0x7733), 4, 4) }

// The step's indices lie end to end from bit `first` of `words`. An entry's nibbles and their signs select bytes.
fn unpack_iq2(words: any, first: int, bits: int, codebook: any, signs: u32, scales: Field, d: u32) -> Unpacked {
  const BIAS = 64
  const MAGNITUDES = [8, 25, 43]
  // The fourth byte is never selected. Were the word a constant, ptxas would move it to a register anew for each use.
  let positive = join(u32(BIAS + MAGNITUDES), 8) | u32(ctx.lane) << 24
  let affine = centred(scale_of(scales, -0.5), BIAS, EXPONENT)
  let entries = [look_up(codebook, words, first + bits * run, bits) for run in range(0, 4)]
  fn values(row: int, j: int) -> vec<f16, 4> {
    let run = 2 * row + j / 2
    let selectors = logic3(if run < 3 { signs << 2 - run } else { signs >> 1 }, 0x44444444, entries[run], AND_OR)
    // Adding 0 brings the upper half down without the logic pipe, which is the busier.
    let upper = ([(selectors as vec<f16, 2>)[1] for i in range(0, 2)] + 0.0) as u32
    let bytes = permute(positive, join(u32(BIAS - MAGNITUDES), 8), if j % 2 == 0 { selectors } else { upper })
    let widened = [permute(bytes, 0, 0x4140), permute(bytes, 0, 0x4342)] as vec<f16, 4>
    return fma(widened, slope(affine, 0)[row], affine.offset[row])
  }
  return Unpacked(values, d as vec<f16, 2>, 24 - EXPONENT - 2, 4)
}

// Likewise, with two indices to a run, and times 2^power. A magnitude is the low byte of a subnormal, and its sign
// the high one.
fn unpack_iq3(
  words: any,
  first: int,
  bits: int,
  codebook: any,
  signs: u32,
  scales: Field,
  d: u32,
  power: int,
) -> Unpacked {
  let scale = scale_of(scales, -0.5) * exp2(EXPONENT - SCALE_EXPONENT)
  let entries = [look_up(codebook, words, first + bits * i, bits) for i in range(0, 8)]
  fn values(row: int, j: int) -> vec<f16, 4> {
    let low = entries[4 * row + j]
    let high = signs << 7 - j % 2 * 4 - (2 * row + j / 2) & 0x80808080
    return [permute(low, high, 0x5140), permute(low, high, 0x7362)] as vec<f16, 4> * scale[row]
  }
  return Unpacked(values, d as vec<f16, 2>, 24 - EXPONENT + power, 4)
}
