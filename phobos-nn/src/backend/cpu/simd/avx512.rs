//! Sixteen lanes, in AVX-512 with VNNI.

use std::arch::x86_64::*;

use bytemuck::{Pod, Zeroable};

use super::{Floats, GATHERED, Words, avx2, load, native, operators, recast, store, unrolled};

pub(super) fn is_present() -> bool {
    avx2::is_present()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("avx512vnni")
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(in crate::backend::cpu) struct Reals(__m512);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(in crate::backend::cpu) struct Ints(__m512i);

// SAFETY: any 64 bytes are a vector.
unsafe impl Zeroable for Reals {}
// SAFETY: likewise.
unsafe impl Pod for Reals {}
// SAFETY: likewise.
unsafe impl Zeroable for Ints {}
// SAFETY: likewise.
unsafe impl Pod for Ints {}

operators! { Reals, |a, b|
    Add<Reals>::add => Reals(native!(_mm512_add_ps(a.0, b.0)));
    Sub<Reals>::sub => Reals(native!(_mm512_sub_ps(a.0, b.0)));
    Mul<Reals>::mul => Reals(native!(_mm512_mul_ps(a.0, b.0)));
    Div<Reals>::div => Reals(native!(_mm512_div_ps(a.0, b.0)));
}

operators! { Ints, |a, b|
    BitAnd<u32>::bitand => Ints(native!(_mm512_and_si512(a.0, Ints::splat(b).0)));
    BitOr<Ints>::bitor => Ints(native!(_mm512_or_si512(a.0, b.0)));
    BitXor<Ints>::bitxor => Ints(native!(_mm512_xor_si512(a.0, b.0)));
    Add<Ints>::add => Ints(native!(_mm512_add_epi32(a.0, b.0)));
    Mul<u32>::mul => Ints(native!(_mm512_mullo_epi32(a.0, Ints::splat(b).0)));
    Shl<usize>::shl => Ints(native!(_mm512_sllv_epi32(a.0, Ints::splat(b as u32).0)));
    Shr<usize>::shr => Ints(native!(_mm512_srlv_epi32(a.0, Ints::splat(b as u32).0)));
}

impl Reals {
    #[inline(always)]
    fn halves(self) -> [avx2::Reals; 2] {
        native!([
            avx2::Reals(_mm512_castps512_ps256(self.0)),
            avx2::Reals(_mm512_extractf32x8_ps::<1>(self.0))
        ])
    }
}

impl Floats for Reals {
    const LANES: usize = 16;
    const TILE_ROWS: usize = 4;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Reals(native!(_mm512_set1_ps(value)))
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> Self {
        Reals(native!(_mm512_cvtph_ps(load(from))))
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u8) -> Self {
        recast(Ints(native!(_mm512_cvtepu16_epi32(load(from)))) << 16)
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const u8) -> Self {
        Ints(native!(_mm512_cvtepi8_epi32(load(from)))).to_floats()
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u8) {
        native!(store(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0), to))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Reals(native!(_mm512_fmadd_ps(self.0, factor.0, addend.0)))
    }

    #[inline(always)]
    fn at_least(self, floor: Self) -> Self {
        Reals(native!(_mm512_max_ps(floor.0, self.0)))
    }

    #[inline(always)]
    fn at_most(self, ceiling: Self) -> Self {
        Reals(native!(_mm512_min_ps(ceiling.0, self.0)))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        recast(recast::<_, Ints>(self) << 23)
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        let [low, high] = self.halves();
        low.at_least(high).largest()
    }

    #[inline(always)]
    fn totals([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        native!({
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a.0, b.0), _mm512_unpackhi_ps(a.0, b.0));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c.0, d.0), _mm512_unpackhi_ps(c.0, d.0));
            let quarters =
                _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            let [low, high] = Reals(quarters).halves();
            let halves = (low + high).0;
            recast(_mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves)))
        })
    }
}

impl Words for Ints {
    type Floats = Reals;
    const TILE_STRIPS: usize = 2;

    #[inline(always)]
    fn enter<T>(kernel: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enter<T>(kernel: impl FnOnce() -> T) -> T {
            kernel()
        }
        native!(enter(kernel))
    }

    #[inline(always)]
    fn splat(value: u32) -> Self {
        Ints(native!(_mm512_set1_epi32(value as i32)))
    }

    /// Each load pairs two rows that are four apart. Two rounds of shuffles then transpose every 4 by 4
    /// square, and a third puts the squares in order.
    #[inline(always)]
    unsafe fn transpose(first: *const u8, pitch: usize) -> [Self; 8] {
        native!({
            let [top, bottom] = unrolled!(half in 0..2 => {
                let [a, b, c, d] = unrolled!(row in 0..4 => {
                    let from = first.add((8 * half + row).wrapping_mul(pitch));
                    _mm512_inserti64x4::<1>(_mm512_castsi256_si512(load(from)), load(from.add(pitch << 2)))
                });
                let (ab_low, ab_high) = (_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
                let (cd_low, cd_high) = (_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
                [
                    _mm512_unpacklo_epi64(ab_low, cd_low),
                    _mm512_unpackhi_epi64(ab_low, cd_low),
                    _mm512_unpacklo_epi64(ab_high, cd_high),
                    _mm512_unpackhi_epi64(ab_high, cd_high),
                ]
            });
            unrolled!(word in 0..8 => Ints(match (top[word % 4], bottom[word % 4]) {
                (top, bottom) if word < 4 => _mm512_shuffle_i32x4::<0x88>(top, bottom),
                (top, bottom) => _mm512_shuffle_i32x4::<0xdd>(top, bottom),
            }))
        })
    }

    #[inline(always)]
    fn gather(self, table: &[u32; GATHERED]) -> Self {
        Ints(native!(_mm512_i32gather_epi32::<4>((self & (GATHERED as u32 - 1)).0, table.as_ptr().cast())))
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16]) -> Self {
        Ints(native!(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(recast(table)), self.0)))
    }

    #[inline(always)]
    fn to_floats(self) -> Reals {
        Reals(native!(_mm512_cvtepi32_ps(self.0)))
    }

    #[inline(always)]
    fn widen_f16(self) -> Reals {
        Reals(native!(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(self.0))))
    }

    #[inline(always)]
    fn dot(mut self, _: u32, codes: [Self; 4], inputs: &[i32; 4]) -> Self {
        unrolled!(word in 0..4 => {
            self.0 = native!(_mm512_dpbusd_epi32(self.0, codes[word].0, _mm512_set1_epi32(inputs[word])));
        });
        self
    }

    #[inline(always)]
    fn round_to_bytes(values: &[f32; 32]) -> (f32, [i32; 8], [i32; 2]) {
        avx2::Ints::round_to_bytes(values)
    }
}
