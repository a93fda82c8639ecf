// Bit fields to `f16` and back, for the formats. A pair is two codes, one in each half of a word.
//
// No conversion instruction is needed. A field that is masked where it lies is a subnormal number, and so is
// proportional to its code. And placed in the mantissa of a power of two, it reads as that power plus the code.

const BOTH_HALVES = 0x10001
// Tables for `logic3`: a & b | c, and a where c is set but else b.
const AND_OR = 0xea
const CHOOSE = 0xe4

fn ones(bits: int) -> int { return (1 << bits) - 1 }

// A pair that lies at bit `at` of each half, within the mantissa. The word's other bits may be anything.
record Field { word: u32, at: int, bits: int }

fn field_at(word: u32, at: int, bits: int) -> Field {
  let shift = if at + bits <= 10 { 0 } else if at >= 8 { 8 } else { at }
  return Field(word >> shift, at - shift, bits)
}

// The same, where each half's bits go on in `high` after the first `low_bits`.
fn field_across(low: u32, low_bits: int, high: u32, at: int, bits: int) -> Field {
  if at + bits <= low_bits { return field_at(low, at, bits) }
  if at >= low_bits { return field_at(high, at - low_bits, bits) }
  return Field(logic3(low >> at, high << low_bits - at, ones(low_bits - at) * BOTH_HALVES, CHOOSE), 0, bits)
}

fn mask_of(field: Field) -> int { return (ones(field.bits) << field.at) * BOTH_HALVES }

// code * 2^(field.at - 24)
fn subnormal(field: Field) -> vec<f16, 2> { return (field.word & mask_of(field)) as vec<f16, 2> }

// (code + 2^(10 - field.at)) * 2^exponent
fn raised(field: Field, exponent: int) -> vec<f16, 2> {
  return logic3(field.word, mask_of(field), (25 - field.at + exponent << 10) * BOTH_HALVES, AND_OR) as vec<f16, 2>
}

// (code - bias) * 2^exponent
fn number(field: Field, bias: any, exponent: int) -> vec<f16, 2> {
  return raised(field, exponent) - (exp2(10 - field.at) + bias) * exp2(exponent)
}

fn pair(codes: vec<u32, 2>) -> u32 { return codes[0] | codes[1] << 16 }

// Codes side by side, the first lowest.
fn join<N>(codes: vec<u32, N>, bits: int) -> u32 { return sum([codes[i] << bits * i for i in range(0, N)]) }

// Pairs of 2 to 6 bits are packed in groups of this many words. Each word takes as many whole pairs as fit, and the
// rest of the group's pairs lie in the words' spare bits.
fn group_words(bits: int) -> int { return if bits % 2 == 0 { bits / 2 } else { bits } }

fn pack_pairs<N>(pairs: vec<u32, N>, bits: int) -> vec<u32, N * bits / 16> {
  const WORDS = group_words(bits)
  const WHOLE = 16 / bits
  const SPARE = 16 % bits
  fn word(at: int) -> u32 {
    let group = pairs[at / WORDS * (16 * WORDS / bits) :+ 16 * WORDS / bits]
    let whole = join(group[at % WORDS * WHOLE :+ WHOLE], bits)
    if SPARE == 0 { return whole }
    return whole | (join(group[WORDS * WHOLE :], bits) >> at % WORDS * SPARE & ones(SPARE) * BOTH_HALVES) << 16 - SPARE
  }
  return [word(at) for at in range(0, N * bits / 16)]
}

fn packed_pair<N>(words: vec<u32, N>, bits: int, index: int) -> Field {
  const WORDS = group_words(bits)
  const WHOLE = 16 / bits
  const SPARE = 16 % bits
  // One shift brings all of a word's upper pairs into the mantissa.
  const LOWER = ceil_div(WHOLE, 2)
  let group = words[index / (16 * WORDS / bits) * WORDS :+ WORDS]
  let place = index % (16 * WORDS / bits)
  if place < WORDS * WHOLE {
    return Field(group[place / WHOLE] >> place % WHOLE / LOWER * LOWER * bits, place % WHOLE % LOWER * bits, bits)
  }
  let first = (place - WORDS * WHOLE) * bits
  let at = min((WHOLE - LOWER) * bits, 10 - bits)
  fn target_bit(word: int) -> int { return at + word * SPARE - first }
  fn piece(word: int) -> u32 { return group[word] >> 16 - SPARE - target_bit(word) }
  var gathered = piece(first / SPARE)
  for<unroll> word in range(first / SPARE + 1, ceil_div(first + bits, SPARE)) {
    gathered = logic3(gathered, piece(word), ones(target_bit(word)) * BOTH_HALVES, CHOOSE)
  }
  return Field(gathered, at, bits)
}

// The `bits` bits from bit `at` of consecutive words.
fn read_bits<N>(words: vec<u32, N>, at: int, bits: int) -> u32 {
  if at % 32 + bits <= 32 { return words[at / 32] >> at % 32 & ones(bits) }
  return u32(words[at / 32 :+ 2] as u64 >> at % 32) & ones(bits)
}

// The entry that those bits name. For a byte, one instruction gives its address.
fn look_up(codebook: tensor<u32>[_], words: any, at: int, bits: int) -> u32 {
  if bits != 8 || at % 8 != 0 { return codebook[i32(read_bits(words, at, bits))] }
  let offset = dot4(words[at / 32] as vec<u8, 4>, u32(4 << at % 32) as vec<u8, 4>, 0)
  return load((codebook[0] as tensor<u8>[4 * len(codebook)])[i32(offset) :+ 4]) as u32
}

// Sets bits for `read_bits`. The word after them must exist.
fn put_bits(words: tensor<u32>[_], at: i32, value: u32) {
  words[at / 32 :+ 2] |= (u64(value) << at % 32) as vec<u32, 2>
}

// Four signed bytes, moved to the unsigned range for `four_signed`.
fn pack_signed(bytes: vec<u8, 4>) -> u32 { return bytes as u32 ^ 0x80808080 }

fn four_signed(word: u32) -> vec<f16, 4> {
  return [permute(word, 0x64646464, 0x4140), permute(word, 0x64646464, 0x4342)] as vec<f16, 4> - (1024 + 128)
}
