//! Plain Rust, in shapes that an optimising build turns into whatever vectors the target has.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use super::{Floats, GATHERED, MIN_PEAK, Words, load, operators, recast, store};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(in crate::backend::cpu) struct Plain<const N: usize>([f32; N]);

// SAFETY: any bytes are an array of f32.
unsafe impl<const N: usize> Zeroable for Plain<N> {}
// SAFETY: likewise.
unsafe impl<const N: usize> Pod for Plain<N> {}

pub(in crate::backend::cpu) type Reals = Plain<4>;

/// A single lane, since a dot product vectorises best along its own bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(in crate::backend::cpu) struct Ints(u32);

impl<const N: usize> Plain<N> {
    #[inline(always)]
    fn from_fn(value: impl Fn(usize) -> f32) -> Self {
        let mut lanes = [0.0; N];
        let mut lane = 0;
        while lane < N {
            lanes[lane] = value(lane);
            lane += 1;
        }
        Plain(lanes)
    }
}

/// An f16's value, with no branch to keep a loop from vectorising.
#[inline(always)]
fn widen(half: u16) -> f32 {
    const REBIAS: f32 = f32::from_bits((2 * 127 - 15) << 23);
    let magnitude = f32::from_bits(u32::from(half & 0x7fff) << 13) * REBIAS;
    let special = if half & 0x7c00 == 0x7c00 { 0xff << 23 } else { 0 };
    f32::from_bits(magnitude.to_bits() | special | u32::from(half & 0x8000) << 16)
}

macro_rules! arithmetic {
    ($($vector:ty),*) => {$(
        operators! { $vector, |a, b|
            Add<Self>::add => Self::from_fn(|lane| a.0[lane] + b.0[lane]);
            Sub<Self>::sub => Self::from_fn(|lane| a.0[lane] - b.0[lane]);
            Mul<Self>::mul => Self::from_fn(|lane| a.0[lane] * b.0[lane]);
            Div<Self>::div => Self::from_fn(|lane| a.0[lane] / b.0[lane]);
        }
    )*};
}

arithmetic!(Plain<1>, Plain<4>);

operators! { Ints, |a, b|
    BitAnd<u32>::bitand => Ints(a.0 & b);
    BitOr<Ints>::bitor => Ints(a.0 | b.0);
    BitXor<Ints>::bitxor => Ints(a.0 ^ b.0);
    Add<Ints>::add => Ints(a.0.wrapping_add(b.0));
    Mul<u32>::mul => Ints(a.0.wrapping_mul(b));
    Shl<usize>::shl => Ints(a.0.wrapping_shl(b as u32));
    Shr<usize>::shr => Ints(a.0.wrapping_shr(b as u32));
}

impl<const N: usize> Floats for Plain<N>
where
    Self: std::ops::Add<Output = Self>
        + std::ops::Sub<Output = Self>
        + std::ops::Mul<Output = Self>
        + std::ops::Div<Output = Self>,
{
    const LANES: usize = N;
    const TILE_ROWS: usize = 1;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Plain([value; N])
    }

    #[inline]
    unsafe fn load_f16(from: *const u8) -> Self {
        // SAFETY: the caller's promise.
        Self::from_fn(|lane| widen(unsafe { load(from.add(2 * lane)) }))
    }

    #[inline]
    unsafe fn load_bf16(from: *const u8) -> Self {
        // SAFETY: the caller's promise.
        Self::from_fn(|lane| unsafe { load::<bf16>(from.add(2 * lane)) }.to_f32())
    }

    #[inline]
    unsafe fn load_i8(from: *const u8) -> Self {
        // SAFETY: the caller's promise.
        Self::from_fn(|lane| unsafe { load::<i8>(from.add(lane)) }.into())
    }

    #[inline]
    unsafe fn store_f16(self, to: *mut u8) {
        // SAFETY: the caller's promise.
        (0..N).for_each(|lane| unsafe { store(f16::from_f32(self.0[lane]), to.add(2 * lane)) });
    }

    /// Not fused, which without the instruction would be a slow call.
    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline(always)]
    fn at_least(self, floor: Self) -> Self {
        Self::from_fn(|lane| if self.0[lane] < floor.0[lane] { floor.0[lane] } else { self.0[lane] })
    }

    #[inline(always)]
    fn at_most(self, ceiling: Self) -> Self {
        Self::from_fn(|lane| if self.0[lane] > ceiling.0[lane] { ceiling.0[lane] } else { self.0[lane] })
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self::from_fn(|lane| f32::from_bits(self.0[lane].to_bits() << 23))
    }

    #[inline]
    fn largest(self) -> f32 {
        self.0.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline]
    fn totals(vectors: [Self; 4]) -> [f32; 4] {
        vectors.map(|vector| vector.0.iter().sum())
    }
}

impl Words for Ints {
    type Floats = Plain<1>;
    const TILE_STRIPS: usize = 1;

    #[inline(never)]
    fn enter<T>(kernel: impl FnOnce() -> T) -> T {
        kernel()
    }

    #[inline(always)]
    fn splat(value: u32) -> Self {
        Ints(value)
    }

    #[inline(always)]
    unsafe fn transpose(first: *const u8, _: usize) -> [Self; 8] {
        // SAFETY: the caller's promise.
        unsafe { load(first) }
    }

    #[inline(always)]
    fn gather(self, table: &[u32; GATHERED]) -> Self {
        Ints(table[self.0 as usize % GATHERED])
    }

    #[inline]
    fn look_up(self, table: [u8; 16]) -> Self {
        recast(self.0.to_ne_bytes().map(|index| table[usize::from(index % 16)]))
    }

    #[inline(always)]
    fn to_floats(self) -> Plain<1> {
        Plain([self.0 as i32 as f32])
    }

    #[inline]
    fn widen_f16(self) -> Plain<1> {
        Plain([widen(self.0 as u16)])
    }

    #[inline]
    fn dot(self, _: u32, codes: [Self; 4], inputs: &[i32; 4]) -> Self {
        let (codes, inputs): ([u8; 16], [i8; 16]) = (recast(codes), recast(*inputs));
        self + Ints((0..16).map(|at| i32::from(codes[at]) * i32::from(inputs[at])).sum::<i32>() as u32)
    }

    fn round_to_bytes(values: &[f32; 32]) -> (f32, [i32; 8], [i32; 2]) {
        // As integers, magnitudes keep their order and a NaN is the largest.
        let magnitudes = values.iter().map(|value| value.abs().to_bits());
        let peak = f32::from_bits(magnitudes.fold(MIN_PEAK.to_bits(), u32::max));
        let codes = values.map(|value| (value * (127.0 / peak)).round_ties_even() as i8);
        let sums = [&codes[..16], &codes[16..]].map(|half| half.iter().map(|&code| i32::from(code)).sum());
        (peak * (1.0 / 127.0), recast(codes), sums)
    }
}
