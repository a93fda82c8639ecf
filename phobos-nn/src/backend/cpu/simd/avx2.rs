//! Eight lanes, in AVX2 with FMA and F16C.

use std::arch::x86_64::*;

use bytemuck::{Pod, Zeroable};

use super::{Floats, GATHERED, MIN_PEAK, Words, load, native, operators, recast, store, unrolled};

pub(super) fn is_present() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(in crate::backend::cpu) struct Reals(pub(super) __m256);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(in crate::backend::cpu) struct Ints(__m256i);

operators! { Reals, |a, b|
    Add<Reals>::add => Reals(native!(_mm256_add_ps(a.0, b.0)));
    Sub<Reals>::sub => Reals(native!(_mm256_sub_ps(a.0, b.0)));
    Mul<Reals>::mul => Reals(native!(_mm256_mul_ps(a.0, b.0)));
    Div<Reals>::div => Reals(native!(_mm256_div_ps(a.0, b.0)));
}

operators! { Ints, |a, b|
    BitAnd<u32>::bitand => Ints(native!(_mm256_and_si256(a.0, Ints::splat(b).0)));
    BitOr<Ints>::bitor => Ints(native!(_mm256_or_si256(a.0, b.0)));
    BitXor<Ints>::bitxor => Ints(native!(_mm256_xor_si256(a.0, b.0)));
    Add<Ints>::add => Ints(native!(_mm256_add_epi32(a.0, b.0)));
    Mul<u32>::mul => Ints(native!(_mm256_mullo_epi32(a.0, Ints::splat(b).0)));
    Shl<usize>::shl => Ints(native!(_mm256_sllv_epi32(a.0, Ints::splat(b as u32).0)));
    Shr<usize>::shr => Ints(native!(_mm256_srlv_epi32(a.0, Ints::splat(b as u32).0)));
}

impl Floats for Reals {
    const LANES: usize = 8;
    const TILE_ROWS: usize = 3;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Reals(native!(_mm256_set1_ps(value)))
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> Self {
        Reals(native!(_mm256_cvtph_ps(load(from))))
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u8) -> Self {
        recast(Ints(native!(_mm256_cvtepu16_epi32(load(from)))) << 16)
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const u8) -> Self {
        Ints(native!(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load(from))))).to_floats()
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u8) {
        native!(store(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0), to))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Reals(native!(_mm256_fmadd_ps(self.0, factor.0, addend.0)))
    }

    #[inline(always)]
    fn at_least(self, floor: Self) -> Self {
        Reals(native!(_mm256_max_ps(floor.0, self.0)))
    }

    #[inline(always)]
    fn at_most(self, ceiling: Self) -> Self {
        Reals(native!(_mm256_min_ps(ceiling.0, self.0)))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        recast(recast::<_, Ints>(self) << 23)
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        native!({
            let four = _mm_max_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ps(two, _mm_movehdup_ps(two)))
        })
    }

    #[inline(always)]
    fn totals([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        native!({
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(a.0, b.0), _mm256_hadd_ps(c.0, d.0));
            recast(_mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves)))
        })
    }
}

impl Words for Ints {
    type Floats = Reals;
    const TILE_STRIPS: usize = 1;

    #[inline(always)]
    fn enter<T>(kernel: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enter<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        native!(enter(kernel))
    }

    #[inline(always)]
    fn splat(value: u32) -> Self {
        Ints(native!(_mm256_set1_epi32(value as i32)))
    }

    #[inline(always)]
    unsafe fn transpose(first: *const u8, pitch: usize) -> [Self; 8] {
        native!({
            let rows = unrolled!(row in 0..8 => first.add(row.wrapping_mul(pitch)));
            recast(unrolled!(half in 0..2 => {
                let [a, b, c, d] = unrolled!(row in 0..4 => {
                    _mm256_set_m128i(load(rows[4 + row].add(16 * half)), load(rows[row].add(16 * half)))
                });
                let (ab_low, ab_high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
                let (cd_low, cd_high) = (_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
                [
                    _mm256_unpacklo_epi64(ab_low, cd_low),
                    _mm256_unpackhi_epi64(ab_low, cd_low),
                    _mm256_unpacklo_epi64(ab_high, cd_high),
                    _mm256_unpackhi_epi64(ab_high, cd_high),
                ]
            }))
        })
    }

    #[inline(always)]
    fn gather(self, table: &[u32; GATHERED]) -> Self {
        Ints(native!(_mm256_i32gather_epi32::<4>(table.as_ptr().cast(), (self & (GATHERED as u32 - 1)).0)))
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16]) -> Self {
        Ints(native!(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(recast(table)), self.0)))
    }

    #[inline(always)]
    fn to_floats(self) -> Reals {
        Reals(native!(_mm256_cvtepi32_ps(self.0)))
    }

    #[inline(always)]
    fn widen_f16(self) -> Reals {
        let [low, high] = recast(self & 0xffff);
        Reals(native!(_mm256_cvtph_ps(_mm_packus_epi32(low, high))))
    }

    #[inline(always)]
    fn dot_start(bits: u32, zero: i32, sum: i32) -> Self {
        Self::splat(if bits == 8 { 0 } else { sum.wrapping_mul(zero.wrapping_neg()) as u32 })
    }

    /// Pairs of products saturate at 16 bits. Narrow codes leave room to add more of them there, and codes of
    /// 8 bits have to pass their signs to the inputs.
    #[inline(always)]
    fn dot(self, bits: u32, codes: [Self; 4], inputs: &[i32; 4]) -> Self {
        native!({
            let [a, b, c, d] = unrolled!(word in 0..4 => {
                let inputs = _mm256_set1_epi32(inputs[word]);
                if bits == 8 {
                    let signed = (codes[word] ^ Self::splat(0x8080_8080)).0;
                    _mm256_maddubs_epi16(_mm256_abs_epi8(signed), _mm256_sign_epi8(inputs, signed))
                } else {
                    _mm256_maddubs_epi16(codes[word].0, inputs)
                }
            });
            match bits {
                ..=5 => self + add_pairs(_mm256_add_epi16(_mm256_add_epi16(a, b), _mm256_add_epi16(c, d))),
                6 => self + add_pairs(_mm256_add_epi16(a, b)) + add_pairs(_mm256_add_epi16(c, d)),
                _ => self + add_pairs(a) + add_pairs(b) + add_pairs(c) + add_pairs(d),
            }
        })
    }

    #[inline(always)]
    fn round_to_bytes(values: &[f32; 32]) -> (f32, [i32; 8], [i32; 2]) {
        native!({
            // As integers, magnitudes keep their order and a NaN is the largest.
            let values: [Reals; 4] = recast(*values);
            let [a, b, c, d] = unrolled!(i in 0..4 => (recast::<_, Ints>(values[i]) & 0x7fff_ffff).0);
            let [low, high] = recast(_mm256_max_epi32(_mm256_max_epi32(a, b), _mm256_max_epi32(c, d)));
            let four = _mm_max_epi32(_mm_max_epi32(low, high), recast([MIN_PEAK; 4]));
            let two = _mm_max_epi32(four, _mm_shuffle_epi32::<0b01_00_11_10>(four));
            let peak = _mm_cvtss_f32(recast(_mm_max_epi32(two, _mm_shuffle_epi32::<1>(two))));

            let factor = Reals::splat(127.0 / peak);
            let [a, b, c, d] = unrolled!(i in 0..4 => _mm256_cvtps_epi32((values[i] * factor).0));
            let packed = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            let codes = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
            let raised = (Ints(codes) ^ Self::splat(0x8080_8080)).0;
            let eights: [i32; 8] = recast(_mm256_sad_epu8(raised, _mm256_setzero_si256()));
            let sums = unrolled!(half in 0..2 => eights[4 * half] + eights[4 * half + 2] - 16 * 128);
            (peak * (1.0 / 127.0), recast(codes), sums)
        })
    }
}

#[inline(always)]
fn add_pairs(halves: __m256i) -> Ints {
    Ints(native!(_mm256_madd_epi16(halves, _mm256_set1_epi16(1))))
}
