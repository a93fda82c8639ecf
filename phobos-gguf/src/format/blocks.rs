//! One block of each format whose codes are numbers, weight by weight.

use std::array;

use half::{bf16, f16};

pub(super) fn f16_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

/// The `count` bits from bit `at`, counting from the lowest of the first byte. They lie in two bytes at most.
pub(super) fn bits_at(bytes: &[u8], at: usize, count: usize) -> usize {
    let pair = u16::from_le_bytes([bytes[at / 8], bytes[(at + count - 1) / 8]]);
    (usize::from(pair) >> (at % 8)) % (1 << count)
}

/// Code `i` of 32, of which 16 bytes hold the first half in their low nibbles.
pub(super) fn nibble_of(codes: &[u8], i: usize) -> u8 {
    (codes[i % 16] >> (i / 16 * 4)) & 15
}

pub(super) fn decode_f32(block: &[u8; 4], [weight]: &mut [f32; 1]) {
    *weight = f32::from_le_bytes(*block);
}

pub(super) fn encode_f32([weight]: &[f32; 1], block: &mut [u8; 4]) {
    *block = weight.to_le_bytes();
}

pub(super) fn decode_f16(block: &[u8; 2], [weight]: &mut [f32; 1]) {
    *weight = f16::from_le_bytes(*block).to_f32();
}

pub(super) fn encode_f16([weight]: &[f32; 1], block: &mut [u8; 2]) {
    *block = f16::from_f32(*weight).to_le_bytes();
}

pub(super) fn decode_bf16(block: &[u8; 2], [weight]: &mut [f32; 1]) {
    *weight = bf16::from_le_bytes(*block).to_f32();
}

pub(super) fn encode_bf16([weight]: &[f32; 1], block: &mut [u8; 2]) {
    *block = bf16::from_f32(*weight).to_le_bytes();
}

/// An f16 scale, then 32 signed bytes.
pub(super) fn decode_q8_0(block: &[u8; 34], weights: &mut [f32; 32]) {
    let scale = f16_at(block, 0);
    for (weight, &code) in weights.iter_mut().zip(&block[2..]) {
        *weight = scale * f32::from(code as i8);
    }
}

/// Gives the bytes that llama.cpp does: codes come from the reciprocal of the scale before that is rounded
/// to f16, and halves round away from zero.
pub(super) fn encode_q8_0(weights: &[f32; 32], block: &mut [u8; 34]) {
    let scale = weights.iter().fold(0f32, |largest, weight| largest.max(weight.abs())) / 127.0;
    let reciprocal = if scale == 0.0 { 0.0 } else { 1.0 / scale };
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (code, weight) in block[2..].iter_mut().zip(weights) {
        *code = (weight * reciprocal).round() as i8 as u8;
    }
}

/// An f16 scale, then 32 nibbles, offset by 8.
pub(super) fn decode_q4_0(block: &[u8; 18], weights: &mut [f32; 32]) {
    let scale = f16_at(block, 0);
    *weights = array::from_fn(|i| scale * (f32::from(nibble_of(&block[2..], i)) - 8.0));
}

/// An f16 scale and minimum, then 32 nibbles.
pub(super) fn decode_q4_1(block: &[u8; 20], weights: &mut [f32; 32]) {
    let (scale, min) = (f16_at(block, 0), f16_at(block, 2));
    *weights = array::from_fn(|i| scale * f32::from(nibble_of(&block[4..], i)) + min);
}

/// Code `i` of 32, whose top bits come before their nibbles.
fn five_bits_of(codes: &[u8], i: usize) -> f32 {
    f32::from(((codes[i / 8] >> (i % 8)) & 1) << 4 | nibble_of(&codes[4..], i))
}

/// An f16 scale, then 32 codes, offset by 16.
pub(super) fn decode_q5_0(block: &[u8; 22], weights: &mut [f32; 32]) {
    let scale = f16_at(block, 0);
    *weights = array::from_fn(|i| scale * (five_bits_of(&block[2..], i) - 16.0));
}

/// An f16 scale and minimum, then 32 codes.
pub(super) fn decode_q5_1(block: &[u8; 24], weights: &mut [f32; 32]) {
    let (scale, min) = (f16_at(block, 0), f16_at(block, 2));
    *weights = array::from_fn(|i| scale * five_bits_of(&block[4..], i) + min);
}

/// The 2-bit codes of the 16 weights of `group`. Each run of 32 bytes holds 128, with codes 32 apart in a byte.
fn two_bit_codes(codes: &[u8], group: usize) -> [u8; 16] {
    let bytes = &codes[group / 8 * 32 + group % 2 * 16..][..16];
    array::from_fn(|i| (bytes[i] >> (group % 8 / 2 * 2)) & 3)
}

/// A 4-bit scale and minimum for each 16 weights, the codes, then the two f16 factors.
pub(super) fn decode_q2_k(block: &[u8; 84], weights: &mut [f32; 256]) {
    let (scale_factor, min_factor) = (f16_at(block, 80), f16_at(block, 82));
    for (group, weights) in weights.as_chunks_mut().0.iter_mut().enumerate() {
        let scale = scale_factor * f32::from(block[group] & 15);
        let min = min_factor * f32::from(block[group] >> 4);
        *weights = two_bit_codes(&block[16..], group).map(|code| scale * f32::from(code) - min);
    }
}

/// The codes' top bits, with those 32 apart in a byte; their low two bits; the low four and then the top two
/// bits of a scale for each 16 weights; an f16 factor. Codes are offset by 4, and scales by 32.
pub(super) fn decode_q3_k(block: &[u8; 110], weights: &mut [f32; 256]) {
    let factor = f16_at(block, 108);
    for (group, weights) in weights.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let low = (block[96 + group % 8] >> (group / 8 * 4)) & 15;
        let high = (block[104 + group % 4] >> (group / 4 * 2)) & 3;
        let scale = factor * f32::from((high << 4 | low) as i8 - 32);
        let (tops, lows) = (&block[group % 2 * 16..][..16], two_bit_codes(&block[32..], group));
        let code = |i: usize| ((tops[i] >> (group / 2)) & 1) << 2 | lows[i];
        *weights = array::from_fn(|i| scale * f32::from(code(i) as i8 - 4));
    }
}

/// Q4_K and Q5_K start with two f16 factors, and 12 bytes holding a 6-bit scale and minimum for each of 8 groups
/// of 32. Each run of 32 bytes of `nibbles` holds one group in its low halves and the next in its high ones.
/// Bit `g` of `tops[i]` is the fifth bit of weight `i` in group `g`.
fn decode_with_minimums(block: &[u8], tops: &[u8], nibbles: &[u8], weights: &mut [f32; 256]) {
    let (scale_factor, min_factor, packed) = (f16_at(block, 0), f16_at(block, 2), &block[4..16]);
    for (group, weights) in weights.chunks_exact_mut(32).enumerate() {
        // The last four groups keep their top two bits in the spare bits of the first four's bytes.
        let (scale, min) = match group.checked_sub(4) {
            None => (packed[group] & 63, packed[4 + group] & 63),
            Some(i) => (
                (packed[8 + i] & 15) | (packed[i] >> 6 << 4),
                (packed[8 + i] >> 4) | (packed[4 + i] >> 6 << 4),
            ),
        };
        let (scale, min) = (scale_factor * f32::from(scale), min_factor * f32::from(min));
        for ((weight, byte), top) in weights.iter_mut().zip(&nibbles[group / 2 * 32..]).zip(tops) {
            *weight = scale * f32::from(((top >> group) & 1) << 4 | (byte >> (group % 2 * 4)) & 15) - min;
        }
    }
}

pub(super) fn decode_q4_k(block: &[u8; 144], weights: &mut [f32; 256]) {
    decode_with_minimums(block, &[0; 32], &block[16..], weights);
}

pub(super) fn decode_q5_k(block: &[u8; 176], weights: &mut [f32; 256]) {
    decode_with_minimums(block, &block[16..48], &block[48..], weights);
}

/// The codes' low four bits (128 bytes), their high two bits (64 bytes), a signed scale for each 16 weights,
/// then an f16 factor. Each half of the block interleaves its 128 codes: low bits 64 apart share a byte, as
/// do high bits 32 apart.
pub(super) fn decode_q6_k(block: &[u8; 210], weights: &mut [f32; 256]) {
    let (lows, highs, scales) = (&block[..128], &block[128..192], &block[192..208]);
    let factor = f16_at(block, 208);
    for (index, weight) in weights.iter_mut().enumerate() {
        let (half, i) = (index / 128, index % 128);
        let low = (lows[half * 64 + i % 64] >> (i / 64 * 4)) & 15;
        let high = (highs[half * 32 + i % 32] >> (i / 32 * 2)) & 3;
        *weight = factor * f32::from(scales[index / 16] as i8) * f32::from((high << 4 | low) as i8 - 32);
    }
}

/// An f16 scale, then 64 codes of two bits in order, offset by 1.
pub(super) fn decode_q2_0(block: &[u8; 18], weights: &mut [f32; 64]) {
    let scale = f16_at(block, 0);
    *weights = array::from_fn(|i| scale * (f32::from((block[2 + i / 4] >> (i % 4 * 2)) & 3) - 1.0));
}

/// Codes of two bits, offset by 1, then an f16 scale.
pub(super) fn decode_tq2_0(block: &[u8; 66], weights: &mut [f32; 256]) {
    let scale = f16_at(block, 64);
    for (group, weights) in weights.as_chunks_mut().0.iter_mut().enumerate() {
        *weights = two_bit_codes(block, group).map(|code| scale * (f32::from(code) - 1.0));
    }
}

/// A byte is a fraction whose digits in base 3 are the weights plus 1. The block is three runs of bytes, of these
/// lengths, and an f16 scale. Each run gives all its first digits, then its second ones, up to its fifth; the last
/// run has only four.
fn decode_trits(block: &[u8], runs: [usize; 3], weights: &mut [f32]) {
    let scale = f16_at(block, block.len() - 2);
    let mut start = 0;
    for length in runs {
        for (weights, power) in weights[5 * start..].chunks_exact_mut(length).zip([1u8, 3, 9, 27, 81]) {
            for (weight, byte) in weights.iter_mut().zip(&block[start..]) {
                *weight = scale * (f32::from((u16::from(byte.wrapping_mul(power)) * 3) >> 8) - 1.0);
            }
        }
        start += length;
    }
}

pub(super) fn decode_tq1_0(block: &[u8; 54], weights: &mut [f32; 256]) {
    decode_trits(block, [32, 16, 4], weights);
}

pub(super) fn decode_ptq1_0(block: &[u8; 28], weights: &mut [f32; 128]) {
    decode_trits(block, [16, 8, 2], weights);
}
