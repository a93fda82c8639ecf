//! One block of each format whose codes are looked up in a table.

use std::array;

use half::f16;

use super::blocks::{bits_at, f16_at, nibble_of};
use super::codebooks;

/// Runs of `N` weights. An entry's 16 bits are `N` indices into `levels`, the first in the lowest bits.
pub(super) struct Codebook<const N: usize> {
    pub levels: &'static [i8],
    pub entries: &'static [u16],
}

impl<const N: usize> Codebook<N> {
    fn entry(&self, index: usize) -> [f32; N] {
        let (entry, bits) = (usize::from(self.entries[index]), 16 / N);
        array::from_fn(|i| f32::from(self.levels[(entry >> (i * bits)) % (1 << bits)]))
    }

    /// Bit `i` of `signs` negates weight `i`.
    fn expand(&self, index: usize, signs: usize, scale: f32, weights: &mut [f32]) {
        for (i, (weight, magnitude)) in weights.iter_mut().zip(self.entry(index)).enumerate() {
            *weight = scale * magnitude * if (signs >> i) & 1 == 0 { 1.0 } else { -1.0 };
        }
    }
}

/// Seven signs and the eighth, which makes the count of negative ones even.
fn with_parity(signs: usize) -> usize {
    signs | (signs.count_ones() as usize % 2) << 7
}

fn odd(scale: usize) -> f32 {
    (2 * scale + 1) as f32
}

fn expand_iq1(index: usize, negative_shift: usize, scale: f32, weights: &mut [f32]) {
    let shift = if negative_shift == 0 { 0.125 } else { -0.125 };
    for (weight, trit) in weights.iter_mut().zip(codebooks::IQ1.entry(index)) {
        *weight = scale * (trit + shift);
    }
}

/// An f16 factor, the low bytes of 32 indices, then 16 bits for each 32 weights: the top three bits of four
/// indices, a 3-bit scale, and the sign of a shift by an eighth.
pub(super) fn decode_iq1_s(block: &[u8; 50], weights: &mut [f32; 256]) {
    let factor = f16_at(block, 0);
    for (run, weights) in weights.chunks_exact_mut(8).enumerate() {
        let group = &block[34 + run / 4 * 2..];
        let index = usize::from(block[2 + run]) | bits_at(group, run % 4 * 3, 3) << 8;
        expand_iq1(index, bits_at(group, 15, 1), factor * odd(bits_at(group, 12, 3)), weights);
    }
}

/// The low bytes of 32 indices, a nibble for each with its top three bits and the sign of its shift, then four
/// 16-bit words. Each of those has four 3-bit scales, for 16 weights each, and a nibble of the f16 factor.
pub(super) fn decode_iq1_m(block: &[u8; 56], weights: &mut [f32; 256]) {
    let (highs, scales) = (&block[32..48], &block[48..]);
    let factor: usize = (0..4).map(|i| bits_at(scales, 16 * i + 12, 4) << (4 * i)).sum();
    let factor = f16::from_bits(factor as u16).to_f32();
    for (run, weights) in weights.chunks_exact_mut(8).enumerate() {
        let index = usize::from(block[run]) | bits_at(highs, 4 * run, 3) << 8;
        let scale = bits_at(scales, run / 8 * 16 + run / 2 % 4 * 3, 3);
        expand_iq1(index, bits_at(highs, 4 * run + 3, 1), factor * odd(scale), weights);
    }
}

/// An f16 factor, then for each 32 weights four index bytes, four times seven signs, and a 4-bit scale.
pub(super) fn decode_iq2_xxs(block: &[u8; 66], weights: &mut [f32; 256]) {
    let factor = f16_at(block, 0) / 8.0;
    for (run, weights) in weights.chunks_exact_mut(8).enumerate() {
        let (indices, rest) = block[2 + run / 4 * 8..].split_at(4);
        let (signs, scale) = (with_parity(bits_at(rest, run % 4 * 7, 7)), bits_at(rest, 28, 4));
        codebooks::IQ2_XXS.expand(indices[run % 4].into(), signs, factor * odd(scale), weights);
    }
}

/// An f16 factor, a 9-bit index and seven signs for each 8 weights, then a 4-bit scale for each 16.
pub(super) fn decode_iq2_xs(block: &[u8; 74], weights: &mut [f32; 256]) {
    let factor = f16_at(block, 0) / 8.0;
    for (run, weights) in weights.chunks_exact_mut(8).enumerate() {
        let (code, scale) = (&block[2 + 2 * run..], bits_at(&block[66..], run / 2 * 4, 4));
        let signs = with_parity(bits_at(code, 9, 7));
        codebooks::IQ2_XS.expand(bits_at(code, 0, 9), signs, factor * odd(scale), weights);
    }
}

/// An f16 factor, the low bytes of 32 indices, a sign for each weight, the indices' top two bits, then a 4-bit
/// scale for each 16 weights.
pub(super) fn decode_iq2_s(block: &[u8; 82], weights: &mut [f32; 256]) {
    let factor = f16_at(block, 0) / 8.0;
    for (run, weights) in weights.chunks_exact_mut(8).enumerate() {
        let index = usize::from(block[2 + run]) | bits_at(&block[66..], 2 * run, 2) << 8;
        let scale = bits_at(&block[74..], run / 2 * 4, 4);
        codebooks::IQ2_S.expand(index, block[34 + run].into(), factor * odd(scale), weights);
    }
}

/// An f16 factor, 64 index bytes, then for each 32 weights four times seven signs and a 4-bit scale.
pub(super) fn decode_iq3_xxs(block: &[u8; 98], weights: &mut [f32; 256]) {
    let factor = f16_at(block, 0) / 4.0;
    for (run, weights) in weights.chunks_exact_mut(4).enumerate() {
        let group = &block[66 + run / 8 * 4..];
        let signs = with_parity(bits_at(group, run / 2 % 4 * 7, 7)) >> (run % 2 * 4);
        codebooks::IQ3_XXS.expand(block[2 + run].into(), signs, factor * odd(bits_at(group, 28, 4)), weights);
    }
}

/// An f16 factor, the low bytes of 64 indices, their top bits, a sign for each weight, then a 4-bit scale for
/// each 32 weights.
pub(super) fn decode_iq3_s(block: &[u8; 110], weights: &mut [f32; 256]) {
    let factor = f16_at(block, 0);
    for (run, weights) in weights.chunks_exact_mut(4).enumerate() {
        let index = usize::from(block[2 + run]) | bits_at(&block[66..], run, 1) << 8;
        let (signs, scale) = (bits_at(&block[74..], 4 * run, 4), bits_at(&block[106..], run / 8 * 4, 4));
        codebooks::IQ3_S.expand(index, signs, factor * odd(scale), weights);
    }
}

const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the values of the 4-bit float E2M1.
const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

fn expand_nibbles(levels: &[i8; 16], codes: &[u8], scale: f32, weights: &mut [f32]) {
    for (i, weight) in weights.iter_mut().enumerate() {
        *weight = scale * f32::from(levels[usize::from(nibble_of(codes, i))]);
    }
}

/// An f16 scale, then 32 nibbles.
pub(super) fn decode_iq4_nl(block: &[u8; 18], weights: &mut [f32; 32]) {
    expand_nibbles(&IQ4_LEVELS, &block[2..], f16_at(block, 0), weights);
}

/// An f16 factor, the top two and then the low four bits of a scale for each 32 weights, then their nibbles.
pub(super) fn decode_iq4_xs(block: &[u8; 136], weights: &mut [f32; 256]) {
    for (group, weights) in weights.chunks_exact_mut(32).enumerate() {
        let scale = bits_at(&block[2..], 2 * group, 2) << 4 | bits_at(&block[4..], 4 * group, 4);
        let scale = f16_at(block, 0) * (scale as f32 - 32.0);
        expand_nibbles(&IQ4_LEVELS, &block[8 + 16 * group..], scale, weights);
    }
}

/// The exponent of a scale, biased by 127, then 32 nibbles.
pub(super) fn decode_mxfp4(block: &[u8; 17], weights: &mut [f32; 32]) {
    expand_nibbles(&FP4_LEVELS, &block[1..], 2f64.powi(i32::from(block[0]) - 128) as f32, weights);
}
