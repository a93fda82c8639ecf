// For TQ1_0 and PTQ1_0, whose weights are -d, 0 or d, five to a byte.
//
// Resident, a byte is the sign and magnitude of a number whose five digits in base 3 are the weights themselves.
// Masked, it is a subnormal f16, and a product that stays subnormal is rounded to a whole number: so dividing by 3
// takes one multiplication, and a digit one more. A lane's 64 pairs take 13 pairs of bytes: two in each of its own
// six words, and one of the two in the word that it shares with its neighbour.

import "../../bits.ph"
import "../../layout.ph"

const POWERS = [1, 3, 9, 27, 81]
// The first number of a half lies at these bits, and the second does once the half's bytes are swapped.
const SIGN_AND_MAGNITUDE = 0x807f807f
const KEEP_BYTES = 0x3210
const SWAP_BYTES = 0x2301

// In the file a byte is a fraction whose digits are the weights plus 1. A block has runs of `run`, `run / 2` and
// `run / 8` bytes, then d. Each run gives all its first digits, then its second ones, and so on.
fn trit_of(bytes: tensor<u8>[_], run: int, column: i32) -> i32 {
  let weight = u32(column) % (8 * run)
  let start = where(weight < 5 * run, u32(0), where(weight < 15 * run / 2, u32(run), 3 * run / 2))
  let length = where(weight < 5 * run, u32(run), where(weight < 15 * run / 2, u32(run / 2), run / 8))
  let place = weight - 5 * start
  let byte = bytes[i32(u32(column) / (8 * run) * (13 * run / 8 + 2) + start + (place & length - 1))]
  return ((i32(byte) * POWERS[i32(place >> count_ones(length - 1))] & 255) * 3 >> 8) - 1
}

fn put_trits(words: tensor<u32>[_], rows: tensor<u8>[2, _], quarter: i32, run: int) {
  for<unroll 1> group in range(0, 13) {
    var numbers: vec<i32, 2> = 0
    for<unroll 1> digit in range(0, 5) {
      let index = min(5 * group + 4 - digit, 63)
      let column = index / 16 * 64 + 16 * quarter + index % 8 * 2
      numbers = 3 * numbers + [trit_of(rows[index / 8 % 2], run, column + i) for i in range(0, 2)]
    }
    let second = where(group < 12, group, quarter) % 2 == 1
    let both = pair(u32(abs(numbers) | numbers & 0x8000))
    words[group / 2] |= permute(both, 0, where(second, u32(SWAP_BYTES), KEEP_BYTES))
  }
}

// `d` holds both rows' scales, which last for `steps` steps.
fn unpack_trits(words: any, step: int, d: u32, steps: int) -> Unpacked {
  fn pair_at(index: int) -> vec<f16, 2> {
    let group = index / 5
    let order = if group < 12 { SWAP_BYTES } else { where(ctx.lane % 2 == 1, u32(SWAP_BYTES), KEEP_BYTES) }
    let word = if group < 12 && group % 2 == 0 { words[group / 2] } else { permute(words[group / 2], 0, order) }
    let numbers = (word & SIGN_AND_MAGNITUDE) as vec<f16, 2>
    fn quotient(digit: int) -> vec<f16, 2> { return numbers * (1.0 / POWERS[digit]) }
    return if index % 5 == 4 { quotient(4) } else { fma(quotient(index % 5 + 1), -3.0, quotient(index % 5)) }
  }
  fn values(row: int, j: int) -> vec<f16, 4> {
    return flatten([pair_at(16 * step + 8 * row + 2 * j + i) for i in range(0, 2)])
  }
  return Unpacked(values, d as vec<f16, 2>, 24, steps)
}
