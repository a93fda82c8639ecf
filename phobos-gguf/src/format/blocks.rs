//! One block of each format, weight by weight.

use half::{bf16, f16};

fn f16_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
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

/// Two f16 factors, 12 bytes holding a 6-bit scale and minimum for each of 8 groups of 32, then 128 bytes of
/// codes. Each run of 32 code bytes holds one group in its low nibbles and the next in its high ones.
pub(super) fn decode_q4_k(block: &[u8; 144], weights: &mut [f32; 256]) {
    let (scale_factor, min_factor) = (f16_at(block, 0), f16_at(block, 2));
    let (packed, codes) = block[4..].split_at(12);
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
        for (weight, byte) in weights.iter_mut().zip(&codes[group / 2 * 32..]) {
            *weight = scale * f32::from((byte >> (group % 2 * 4)) & 15) - min;
        }
    }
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
