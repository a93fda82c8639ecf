//! The CPU's inner loops in AVX2, with FMA and F16C. `kernels.rs` says what each computes.

use std::arch::x86_64::*;

use bytemuck::cast;
use phobos_gguf::Format;

/// Proof that this CPU has the instructions.
#[derive(Clone, Copy)]
pub(super) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Avx2> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Avx2(()))
    }

    pub fn decode(self, format: Format, bytes: &[u8], values: &mut [f32]) {
        // SAFETY: `self` proves the features.
        unsafe { decode(format, bytes, values) }
    }

    pub fn dots(self, inputs: &[f32], weights: &[f32], length: usize, products: &mut [f32]) {
        // SAFETY: `self` proves the features.
        unsafe { dots(inputs, weights, length, products) }
    }

    pub fn add_weighted(self, factors: &[f32], rows: &[f32], sum: &mut [f32]) {
        // SAFETY: `self` proves the features.
        unsafe { add_weighted(factors, rows, sum) }
    }
}

/// Three rows by four fill twelve of the sixteen registers with sums.
const INPUT_ROWS: usize = 3;
const WEIGHT_ROWS: usize = 4;

#[target_feature(enable = "avx2,fma,f16c")]
fn dots(inputs: &[f32], weights: &[f32], length: usize, products: &mut [f32]) {
    let width = weights.len() / length;
    for (inputs, products) in inputs.chunks(INPUT_ROWS * length).zip(products.chunks_mut(INPUT_ROWS * width))
    {
        match inputs.len() / length {
            1 => dot_rows::<1>(inputs, weights, length, products),
            2 => dot_rows::<2>(inputs, weights, length, products),
            _ => dot_rows::<INPUT_ROWS>(inputs, weights, length, products),
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn dot_rows<const ROWS: usize>(inputs: &[f32], weights: &[f32], length: usize, products: &mut [f32]) {
    let (width, whole) = (weights.len() / length, length - length % 8);
    let x: [&[f32]; ROWS] = std::array::from_fn(|row| &inputs[row * length..][..length]);
    for first in (0..width).step_by(WEIGHT_ROWS) {
        // Past the edge the last row repeats, and its products are dropped.
        let w: [&[f32]; WEIGHT_ROWS] =
            std::array::from_fn(|row| &weights[(first + row).min(width - 1) * length..][..length]);
        let mut sums = [[_mm256_setzero_ps(); WEIGHT_ROWS]; ROWS];
        for at in (0..whole).step_by(8) {
            // SAFETY: every row holds `length` values, and `at + 8 <= whole <= length`.
            let load = |row: &[f32]| unsafe { _mm256_loadu_ps(row.as_ptr().add(at)) };
            let mut xs = [_mm256_setzero_ps(); ROWS];
            for row in 0..ROWS {
                xs[row] = load(x[row]);
            }
            for column in 0..WEIGHT_ROWS {
                let w = load(w[column]);
                for row in 0..ROWS {
                    sums[row][column] = _mm256_fmadd_ps(xs[row], w, sums[row][column]);
                }
            }
        }
        for (row, [a, b, c, d]) in sums.into_iter().enumerate() {
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
            let totals: [f32; 4] =
                cast(_mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves)));
            for (column, product) in
                products[row * width..][first..width].iter_mut().take(WEIGHT_ROWS).enumerate()
            {
                *product = (whole..length).fold(totals[column], |sum, at| sum + x[row][at] * w[column][at]);
            }
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn add_weighted(factors: &[f32], rows: &[f32], sum: &mut [f32]) {
    for (&factor, row) in factors.iter().zip(rows.chunks_exact(sum.len())) {
        let ((sums, sum_tail), (values, tail)) = (sum.as_chunks_mut::<8>(), row.as_chunks::<8>());
        for (sum, &values) in sums.iter_mut().zip(values) {
            *sum = cast(_mm256_fmadd_ps(_mm256_set1_ps(factor), cast(values), cast(*sum)));
        }
        sum_tail.iter_mut().zip(tail).for_each(|(sum, value)| *sum += factor * value);
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn decode(format: Format, bytes: &[u8], values: &mut [f32]) {
    match format {
        Format::F16 | Format::BF16 => {
            let ((halves, byte_tail), (vectors, tail)) =
                (bytes.as_chunks::<16>(), values.as_chunks_mut::<8>());
            if format == Format::F16 {
                for (vector, &halves) in vectors.iter_mut().zip(halves) {
                    *vector = cast(_mm256_cvtph_ps(cast(halves)));
                }
            } else {
                for (vector, &halves) in vectors.iter_mut().zip(halves) {
                    *vector = cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(cast(halves))));
                }
            }
            format.decode(byte_tail, tail);
        }
        Format::Q8_0 => {
            for (block, values) in bytes.as_chunks().0.iter().zip(values.as_chunks_mut().0) {
                q8_0(block, values);
            }
        }
        Format::Q4_K => {
            for (block, values) in bytes.as_chunks().0.iter().zip(values.as_chunks_mut().0) {
                q4_k(block, values);
            }
        }
        Format::Q6_K => {
            for (block, values) in bytes.as_chunks().0.iter().zip(values.as_chunks_mut().0) {
                q6_k(block, values);
            }
        }
        _ => format.decode(bytes, values),
    }
}

/// An f16 scale, then 32 signed bytes.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn q8_0(block: &[u8; 34], values: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    *values = widen(vector_at(block, 2), [scale; 2], 0.0);
}

/// Two f16 factors, eight 6-bit scales and minimums, then nibbles: each 32 bytes hold two groups of 32.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn q4_k(block: &[u8; 144], values: &mut [f32; 256]) {
    let (scale_factor, minimum_factor, packed) = (half_at(block, 0), half_at(block, 2), &block[4..16]);
    for (group, values) in values.as_chunks_mut().0.iter_mut().enumerate() {
        let (scale, minimum) = if group < 4 {
            (packed[group] & 63, packed[group + 4] & 63)
        } else {
            let low = packed[group + 4];
            ((low & 15) | (packed[group - 4] >> 6 << 4), (low >> 4) | (packed[group] >> 6 << 4))
        };
        let codes = bit_field(vector_at(block, 16 + group / 2 * 32), group % 2 * 4, 15);
        *values = widen(codes, [scale_factor * f32::from(scale); 2], minimum_factor * f32::from(minimum));
    }
}

/// Low nibbles, high bit pairs, a signed scale for each 16 values, then an f16 factor. Codes are offset by 32.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn q6_k(block: &[u8; 210], values: &mut [f32; 256]) {
    let factor = half_at(block, 208);
    for (group, values) in values.as_chunks_mut().0.iter_mut().enumerate() {
        let (half, quarter) = (group / 4, group % 4);
        let low = bit_field(vector_at(block, half * 64 + quarter % 2 * 32), quarter / 2 * 4, 15);
        let high = bit_field(vector_at(block, 128 + half * 32), quarter * 2, 3);
        let codes = _mm256_sub_epi8(_mm256_or_si256(low, _mm256_slli_epi16::<4>(high)), _mm256_set1_epi8(32));
        let scale = |index: usize| factor * f32::from(block[192 + 2 * group + index] as i8);
        *values = widen(codes, [scale(0), scale(1)], 0.0);
    }
}

/// `code * scale - minimum` for 32 signed bytes, with one scale for each 16.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn widen(codes: __m256i, scales: [f32; 2], minimum: f32) -> [f32; 32] {
    let eight = |codes: __m128i, scale: f32| {
        let codes = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(codes));
        _mm256_fmsub_ps(codes, _mm256_set1_ps(scale), _mm256_set1_ps(minimum))
    };
    let (low, high) = (_mm256_castsi256_si128(codes), _mm256_extracti128_si256::<1>(codes));
    cast([
        eight(low, scales[0]),
        eight(_mm_srli_si128::<8>(low), scales[0]),
        eight(high, scales[1]),
        eight(_mm_srli_si128::<8>(high), scales[1]),
    ])
}

/// `(byte >> shift) & mask` for each byte.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn bit_field(bytes: __m256i, shift: usize, mask: i8) -> __m256i {
    _mm256_and_si256(_mm256_srl_epi16(bytes, _mm_cvtsi32_si128(shift as i32)), _mm256_set1_epi8(mask))
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn vector_at(block: &[u8], at: usize) -> __m256i {
    bytemuck::pod_read_unaligned(&block[at..at + 32])
}

/// In integer code: F16C would merge the value into a register, which chains each block to the one before.
#[inline]
fn half_at(block: &[u8], at: usize) -> f32 {
    half::f16::from_le_bytes([block[at], block[at + 1]]).to_f32_const()
}
