//! Vectors of 32-bit lanes, in the best instructions that this CPU has. Kernels are written once, over the
//! two traits here, and [`with_lanes`] picks the types.
//!
//! The compiler may use a set's instructions only inside [`Words::enter`], so all that a kernel calls is
//! `#[inline(always)]`, and closures are avoided. Kernels unroll their own loops and leave nothing to the
//! vectoriser, which makes them as fast at `opt-level = 1` as in a release.

#[cfg(target_arch = "x86_64")]
pub(super) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx512;
pub(super) mod portable;

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};
use std::sync::LazyLock;

use bytemuck::Pod;

/// The most lanes that a vector has.
pub(super) const MAX_LANES: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(super) enum Set {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

/// A set of instructions that this CPU is known to have.
#[derive(Clone, Copy, Debug)]
pub(super) struct Instructions(Set);

impl Instructions {
    /// From the slowest to the fastest.
    pub fn available() -> impl Iterator<Item = Instructions> {
        let sets = [
            (Set::Portable, true),
            #[cfg(target_arch = "x86_64")]
            (Set::Avx2, avx2::is_present()),
            #[cfg(target_arch = "x86_64")]
            (Set::Avx512, avx512::is_present()),
        ];
        sets.into_iter().filter(|&(_, present)| present).map(|(set, _)| Instructions(set))
    }

    pub fn best() -> Instructions {
        Self::available().last().unwrap_or(Instructions(Set::Portable))
    }

    pub fn set(self) -> Set {
        self.0
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Set::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Set::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 => "AVX-512 VNNI",
        }
    }
}

/// Evaluates `kernel` with `L` as the [`Words`] of `instructions`, or with `F` as its widest [`Floats`].
///
/// Nothing else may name the types of `avx2` and `avx512`: their methods are safe only because code that is
/// generic over them is reached through here.
macro_rules! with_lanes {
    ($instructions:expr, $L:ident: Words => $kernel:expr) => {
        with_lanes!($instructions, $L, Ints => $kernel)
    };
    ($instructions:expr, $F:ident: Floats => $kernel:expr) => {
        with_lanes!($instructions, $F, Reals => $kernel)
    };
    ($instructions:expr, $name:ident, $kind:ident => $kernel:expr) => {
        match $instructions.set() {
            $crate::backend::cpu::simd::Set::Portable => with_lanes!(portable, $name, $kind, $kernel),
            #[cfg(target_arch = "x86_64")]
            $crate::backend::cpu::simd::Set::Avx2 => with_lanes!(avx2, $name, $kind, $kernel),
            #[cfg(target_arch = "x86_64")]
            $crate::backend::cpu::simd::Set::Avx512 => with_lanes!(avx512, $name, $kind, $kernel),
        }
    };
    ($set:ident, $name:ident, $kind:ident, $kernel:expr) => {{
        type $name = $crate::backend::cpu::simd::$set::$kind;
        <$crate::backend::cpu::simd::$set::Ints as $crate::backend::cpu::simd::Words>::enter(
            #[inline(always)]
            || $kernel,
        )
    }};
}

/// The array of `item`'s values for each `index`, with no loop or closure. The index is a constant.
macro_rules! unrolled {
    ($index:ident in 0..2 => $item:expr) => { unrolled!($index in [0 1] => $item) };
    ($index:ident in 0..4 => $item:expr) => { unrolled!($index in [0 1 2 3] => $item) };
    ($index:ident in 0..8 => $item:expr) => { unrolled!($index in [0 1 2 3 4 5 6 7] => $item) };
    ($index:ident in [$($value:literal)*] => $item:expr) => {
        [$({
            #[allow(non_upper_case_globals)]
            const $index: usize = $value;
            $item
        }),*]
    };
}

/// Implements operators for a vector. `left` and `right` are the operands.
macro_rules! operators {
    ($vector:ty, |$left:ident, $right:ident| $($name:ident<$operand:ty>::$method:ident => $result:expr;)*) => {$(
        impl std::ops::$name<$operand> for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, $right: $operand) -> Self {
                let $left = self;
                $result
            }
        }
    )*};
}

pub(super) use {operators, unrolled, with_lanes};

/// Lanes of f32. Pointers need no alignment, and must reach `LANES` values.
pub(super) trait Floats:
    Pod + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const LANES: usize;
    /// How many rows of four sums fit in the registers, beside their operands.
    const TILE_ROWS: usize;

    fn splat(value: f32) -> Self;
    unsafe fn load_f16(from: *const u8) -> Self;
    unsafe fn load_bf16(from: *const u8) -> Self;
    unsafe fn load_i8(from: *const u8) -> Self;
    unsafe fn store_f16(self, to: *mut u8);

    /// `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// A NaN in `self` stays.
    fn at_least(self, floor: Self) -> Self;
    fn at_most(self, ceiling: Self) -> Self;
    /// The power of two whose biased exponent is in the lowest bits.
    fn low_bits_as_exponent(self) -> Self;

    fn largest(self) -> f32;
    /// The sum of each vector's lanes.
    fn totals(vectors: [Self; 4]) -> [f32; 4];
}

/// Lanes of u32, whose arithmetic wraps. Shifts are by less than 32.
pub(super) trait Words:
    Pod
    + BitAnd<u32, Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
    + Add<Output = Self>
    + Mul<u32, Output = Self>
    + Shl<usize, Output = Self>
    + Shr<usize, Output = Self>
{
    /// As many lanes of f32.
    type Floats: Floats;
    const LANES: usize = Self::Floats::LANES;
    /// How many strips of weights the registers can multiply by four rows at once.
    const TILE_STRIPS: usize;

    /// Runs `kernel` in a function of its own, which may use the set's instructions.
    fn enter<T>(kernel: impl FnOnce() -> T) -> T;

    fn splat(value: u32) -> Self;
    /// Lane `l` of vector `i` is word `i` of the 32 bytes at `first + l * pitch`, which must all be readable.
    unsafe fn transpose(first: *const u8, pitch: usize) -> [Self; 8];
    fn gather(self, table: &[u32; GATHERED]) -> Self;
    /// Replaces each byte, which is under 16, by that entry of `table`.
    fn look_up(self, table: [u8; 16]) -> Self;

    /// Converts signed integers.
    fn to_floats(self) -> Self::Floats;
    /// Converts the f16 in each lane's low half.
    fn widen_f16(self) -> Self::Floats;

    /// Where a sum of [`Words::dot`] starts, if codes stand for `code - zero` and the inputs add up to `sum`.
    /// Codes of 8 bits always have a zero of 128.
    #[inline(always)]
    fn dot_start(_bits: u32, zero: i32, sum: i32) -> Self {
        Self::splat(sum.wrapping_mul(zero.wrapping_neg()) as u32)
    }

    /// Adds the products of each lane's 16 codes, bytes of at most `bits` bits, with `inputs`, none of them -128.
    fn dot(self, bits: u32, codes: [Self; 4], inputs: &[i32; 4]) -> Self;

    /// Rounds finite `values` to multiples of a 127th of the largest. Returns that step, which is not finite if a
    /// value is not, the multiples, and the sums of their two halves.
    fn round_to_bytes(values: &[f32; 32]) -> (f32, [i32; 8], [i32; 2]);
}

/// The length of a table for [`Words::gather`], whose indices wrap around.
pub(super) const GATHERED: usize = 2048;

/// Keeps the reciprocal of a step finite.
const MIN_PEAK: f32 = 1e-30;

/// Bytes that will soon be read. A kernel asks for them at the pace at which it reads others, a few lines at a
/// time: a burst would stall it, and then leave the memory idle.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    next: *const u8,
    to_l1: bool,
}

impl Ahead {
    /// For bytes that are wanted within a few KB.
    #[inline(always)]
    pub fn near(next: *const u8) -> Ahead {
        Ahead { next, to_l1: true }
    }

    /// AMD's cores stream fastest into L1. Intel's have few buffers for its misses, and many more for those of L2.
    pub fn far(next: *const u8) -> Ahead {
        static IS_AMD: LazyLock<bool> = LazyLock::new(|| {
            cfg_select! {
                target_arch = "x86_64" => std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth",
                _ => false,
            }
        });
        Ahead { next, to_l1: *IS_AMD }
    }

    /// It does not matter if there are not so many.
    #[inline(always)]
    pub fn fetch(&mut self, bytes: usize) {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
            let lines = 0..bytes.div_ceil(64);
            if self.to_l1 {
                for line in lines {
                    native!(_mm_prefetch::<_MM_HINT_T0>(self.next.wrapping_add(line << 6).cast()));
                }
            } else {
                for line in lines {
                    native!(_mm_prefetch::<_MM_HINT_T1>(self.next.wrapping_add(line << 6).cast()));
                }
            }
        }
        self.next = self.next.wrapping_add(bytes);
    }
}

/// Unlike `read_unaligned`, reading one of these costs no checks where debug assertions are on.
#[repr(C, packed)]
struct Unaligned<T>(T);

/// # Safety
/// A `T`'s bytes must be readable at `from`.
#[inline(always)]
pub(super) unsafe fn load<T: Pod>(from: *const u8) -> T {
    // SAFETY: the caller's promise.
    unsafe { from.cast::<Unaligned<T>>().read().0 }
}

/// # Safety
/// A `T`'s bytes must be writable at `to`.
#[inline(always)]
pub(super) unsafe fn store<T: Pod>(value: T, to: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe { to.cast::<Unaligned<T>>().write(Unaligned(value)) }
}

/// The same bits as another type. `bytemuck::cast` would bring those checks too.
#[inline(always)]
pub(super) fn recast<From: Pod, To: Pod>(value: From) -> To {
    const { assert!(size_of::<From>() == size_of::<To>()) };
    // SAFETY: the sizes are equal.
    unsafe { load((&raw const value).cast()) }
}

/// Calls intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! native {
    ($call:expr) => {
        // SAFETY: `with_lanes` has proved the instructions, and pointers are the promise of an unsafe method's caller.
        unsafe { $call }
    };
}

#[cfg(target_arch = "x86_64")]
use native;
