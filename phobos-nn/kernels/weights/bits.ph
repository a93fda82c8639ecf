// Bit fields to `f16` and back, for the formats.
//
// No conversion instruction is needed: a field that is placed in the mantissa of a power of two whose
// last place is the field's lowest bit reads as that power plus the field.

const AND_OR = 0xea

// The field of `bits` bits at bit `at` of each half of a word, less `bias`.
fn field_pair(word: u32, at: int, bits: int, bias: int) -> vec<f16, 2> {
  let low = at % 8
  require(low + bits <= 10, "a field must fit in the mantissa")
  let mask = ((1 << bits) - 1) << low
  let power = (25 - low) << 10
  let placed = logic3(word >> (at - low), mask * 0x10001, power * 0x10001, AND_OR)
  return placed as vec<f16, 2> - ((1024 >> low) + bias)
}

// Four codes of up to 8 bits in the order that `four_fields` reads them.
fn pack_four(codes: vec<u32, 4>) -> u32 { return codes[0] | codes[2] << 8 | codes[1] << 16 | codes[3] << 24 }

// The field at bit `at` of each byte.
fn four_fields(word: u32, at: int, bits: int, bias: int) -> vec<f16, 4> {
  return flatten([field_pair(word, at, bits, bias), field_pair(word, at + 8, bits, bias)])
}

// Four signed bytes, moved to the unsigned range for `four_signed`.
fn pack_signed(bytes: vec<u8, 4>) -> u32 { return bytes as u32 ^ 0x80808080 }

fn four_signed(word: u32) -> vec<f16, 4> {
  return [permute(word, 0x64646464, 0x4140), permute(word, 0x64646464, 0x4342)] as vec<f16, 4> - (1024 + 128)
}

// Four words of 6-bit bytes in three: the last is spread over the others' spare bits.
fn pack_sixes(words: vec<u32, 4>) -> vec<u32, 3> {
  return [words[i] | (words[3] >> 2 * i & 0x03030303) << 6 for i in range(0, 3)]
}

// The inverse of `pack_sixes`, but that the top two bits of each byte are left for the reader to mask.
fn unpack_sixes(packed: vec<u32, 3>) -> vec<u32, 4> {
  const CHOOSE = 0xe4
  let low = logic3(packed[0] >> 6, packed[1] >> 4, 0x03030303, CHOOSE)
  return flatten([packed, logic3(low, packed[2] >> 2, 0x0f0f0f0f, CHOOSE)])
}
