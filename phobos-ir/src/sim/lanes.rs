//! Registers, and the routines that compute on all 32 lanes of them at once.
//!
//! A routine ignores the active mask: a value is only ever used by lanes that were active where it
//! was defined, so junk in the others is harmless, and no routine may panic on it.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

pub(super) const LANES: usize = crate::ir::LANES as usize;

/// A bit for each lane.
pub(super) type Mask = u32;
pub(super) const ALL_LANES: Mask = Mask::MAX;

/// Narrow values are zero-extended. A 64-bit value takes two registers, the low half first.
pub(super) type Register = [u32; LANES];

/// An index into a warp's registers.
pub(super) type Slot = u32;

/// The result's slot, then up to three slots or immediates, then one more immediate.
pub(super) type Operands = [u32; 5];
pub(super) type Routine = fn(&mut [Register], &Operands);

#[inline(always)]
pub(super) fn each<T: Copy + Default>(value: impl Fn(usize) -> T) -> [T; LANES] {
    let mut values = [T::default(); LANES];
    for (lane, slot) in values.iter_mut().enumerate() {
        *slot = value(lane);
    }
    values
}

/// The lanes of a mask, lowest first.
#[inline(always)]
pub(super) fn lanes_of(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % LANES);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

const LANE_BITS: Register = {
    let (mut bits, mut lane) = ([0; LANES], 0);
    while lane < LANES {
        bits[lane] = 1 << lane;
        lane += 1;
    }
    bits
};

/// The lanes in which a `bool` is true.
#[inline]
pub(super) fn true_lanes(register: &Register) -> Mask {
    register.iter().zip(&LANE_BITS).fold(0, |mask, (&value, &bit)| mask | (value.wrapping_neg() & bit))
}

#[inline]
pub(super) fn blend(mask: Mask, inside: &Register, outside: &Register) -> Register {
    each(|lane| if mask & LANE_BITS[lane] != 0 { inside[lane] } else { outside[lane] })
}

/// A type that routines compute in.
pub(super) trait Lane: Copy + Default {
    fn read(file: &[Register], slot: Slot) -> [Self; LANES];
    fn write(file: &mut [Register], slot: Slot, values: [Self; LANES]);
}

macro_rules! lane_types {
    ($($ty:ty: $words:literal, $from_bits:expr, $to_bits:expr;)*) => {$(
        impl Lane for $ty {
            #[inline(always)]
            fn read(file: &[Register], slot: Slot) -> [Self; LANES] {
                let (low, high) = (&file[slot as usize], &file[slot as usize + $words - 1]);
                each(|lane| $from_bits(u64::from(low[lane]) | u64::from(high[lane]) << 32))
            }

            #[inline(always)]
            fn write(file: &mut [Register], slot: Slot, values: [Self; LANES]) {
                for word in 0..$words {
                    file[slot as usize + word] = each(|lane| ($to_bits(values[lane]) >> (32 * word)) as u32);
                }
            }
        }
    )*};
}

lane_types! {
    bool: 1, |bits| bits as u32 != 0, u32::from;
    u32: 1, |bits| bits as u32, u32::from;
    i32: 1, |bits| bits as i32, i32::cast_unsigned;
    f32: 1, |bits| f32::from_bits(bits as u32), f32::to_bits;
    u64: 2, u64::from, u64::from;
    i64: 2, u64::cast_signed, i64::cast_unsigned;
    f64: 2, f64::from_bits, f64::to_bits;
}

/// Makes a [`Routine`] from what one lane does. Names after a `;` take the operands that follow as
/// immediates.
macro_rules! lanewise {
    (|$($arg:ident: $ty:ty),+ $(; $($immediate:ident),+)?| $body:expr) => {
        (|file: &mut [Register], operands: &Operands| {
            let &[to, $($arg,)+ $($($immediate,)+)? ..] = operands;
            $(let $arg = <$ty as Lane>::read(file, $arg);)+
            Lane::write(file, to, each(|lane| {
                $(let $arg = $arg[lane];)+
                $body
            }));
        }) as Routine
    };
}
pub(super) use lanewise;

/// The `f16` in the low (0) or high (1) half of each lane.
#[inline(always)]
pub(super) fn widen_f16(register: &Register, half: u32) -> [f32; LANES] {
    each(|lane| f16_value(register[lane] >> (16 * half)))
}

/// The `f16` in the low half of a word. Unlike the library's conversion, this vectorises in place.
#[inline(always)]
pub(super) fn f16_value(word: u32) -> f32 {
    let (sign, magnitude) = ((word & 0x8000) << 16, word & 0x7fff);
    let denormal = (magnitude as i32 as f32 * const { f16::MIN_POSITIVE_SUBNORMAL.to_f32_const() }).to_bits();
    let rebiased = (magnitude << 13).wrapping_add(if magnitude < 0x7c00 { 127 - 15 } else { 255 - 31 } << 23);
    f32::from_bits(sign | if magnitude < 0x400 { denormal } else { rebiased })
}

#[inline]
pub(super) fn narrow_f16(values: &[f32; LANES]) -> Register {
    let mut narrow = [f16::ZERO; LANES];
    narrow.convert_from_f32_slice(values);
    each(|lane| narrow[lane].to_bits().into())
}

pub(super) fn narrow_bf16(value: f32) -> u32 {
    bf16::from_f32(value).to_bits().into()
}

/// Applies `op` to both halves of `count` pairs of `f16`.
#[inline(always)]
pub(super) fn on_pairs(
    file: &mut [Register],
    operands: &Operands,
    count: usize,
    op: impl Fn(f32, f32, f32) -> f32,
) {
    let mut pairs = [0; LANES];
    for half in 0..2 {
        let mut args = [[0.0; LANES]; 3];
        for (arg, &slot) in args.iter_mut().zip(&operands[1..=count]) {
            *arg = widen_f16(&file[slot as usize], half);
        }
        let halves = narrow_f16(&each(|lane| op(args[0][lane], args[1][lane], args[2][lane])));
        pairs = each(|lane| pairs[lane] | halves[lane] << (16 * half));
    }
    file[operands[0] as usize] = pairs;
}

/// Rounds to odd, after which rounding to a 16-bit float is as good as rounding once.
#[inline(always)]
pub(super) fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    let (grew, shrank) = (f64::from(nearest).abs() > value.abs(), f64::from(nearest).abs() < value.abs());
    f32::from_bits(nearest.to_bits().wrapping_sub(grew.into()) | u32::from(grew | shrank))
}

/// `a * b + c` of `f16` values, rounded to odd. `f64` holds the sum exactly wherever it is near a tie.
#[inline(always)]
pub(super) fn fma_of_f16(a: f32, b: f32, c: f32) -> f32 {
    round_to_odd(f64::from(a) * f64::from(b) + f64::from(c))
}

/// As [`fma_of_f16`], for `bf16`, whose range lets an addend vanish from an `f64` and still break a tie.
pub(super) fn fma_of_bf16(a: f32, b: f32, c: f32) -> f32 {
    let (product, addend) = (f64::from(a) * f64::from(b), f64::from(c));
    let sum = product + addend;
    round_to_odd(match sum == product {
        true if addend > 0.0 => sum.next_up(),
        true if addend < 0.0 => sum.next_down(),
        _ => sum,
    })
}

/// `mul_add` is a library call on a plain x86-64 target. `f64` arithmetic vectorises, and gives the
/// same bits unless it lands on a tie between two `f32` or among the denormals.
pub(super) fn fma_f32(file: &mut [Register], &[to, a, b, c, _]: &Operands) {
    let (a, b, c) = (f32::read(file, a), f32::read(file, b), f32::read(file, c));
    let wide = each(|lane| f64::from(a[lane]) * f64::from(b[lane]) + f64::from(c[lane]));
    let mut sums = each(|lane| wide[lane] as f32);
    let doubtful = each(|lane| {
        let tiny = sums[lane].abs() <= f32::MIN_POSITIVE && sums[lane] != 0.0;
        u32::from(tiny | ((wide[lane].to_bits() as u32) << 3 == 1 << 31))
    });
    for lane in lanes_of(true_lanes(&doubtful)) {
        sums[lane] = a[lane].mul_add(b[lane], c[lane]);
    }
    f32::write(file, to, sums);
}

/// `prmt`: each nibble of the selector picks one of eight bytes, and its top bit spreads that byte's sign.
#[inline(always)]
pub(super) fn permute(a: u32, b: u32, selector: u32) -> u32 {
    let pick = |place: u32| {
        let nibble = selector >> (4 * place);
        let byte = (if nibble & 4 == 0 { a } else { b }) >> (8 * (nibble & 3));
        (if nibble & 8 == 0 { byte & 0xff } else { (byte >> 7 & 1).wrapping_neg() & 0xff }) << (8 * place)
    };
    pick(0) | pick(1) | pick(2) | pick(3)
}

/// `lop3`: the table is the function's value on `a = 0xf0`, `b = 0xcc` and `c = 0xaa`.
#[inline(always)]
pub(super) fn logic3(a: u32, b: u32, c: u32, table: u32) -> u32 {
    let choose = |by: u32, one: u32, zero: u32| zero ^ (by & (one ^ zero));
    let entry = |index: u32| (table >> index & 1).wrapping_neg();
    let by_c = |index: u32| choose(c, entry(index | 1), entry(index));
    choose(a, choose(b, by_c(6), by_c(4)), choose(b, by_c(2), by_c(0)))
}

#[inline(always)]
pub(super) fn dot4(a: u32, b: u32, sum: i32, signed: [bool; 2]) -> i32 {
    let byte = |word: u32, place: u32, signed: bool| {
        let top = word << (24 - 8 * place);
        if signed { top as i32 >> 24 } else { (top >> 24) as i32 }
    };
    let product = |place| byte(a, place, signed[0]).wrapping_mul(byte(b, place, signed[1]));
    sum.wrapping_add(product(0)).wrapping_add(product(1)).wrapping_add(product(2)).wrapping_add(product(3))
}
