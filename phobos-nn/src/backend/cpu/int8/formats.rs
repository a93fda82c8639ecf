//! The formats whose codes are numbers. The scalar decoders of `phobos-gguf` describe each layout.
#![allow(non_camel_case_types, reason = "GGUF's names")]

use super::Unpacked;
use super::unit::{Codes, Group, Unit};
use crate::backend::cpu::simd::{Floats, Words, unrolled};

/// A byte times this is in all four of a word's.
pub(super) const BYTES: u32 = 0x0101_0101;

/// Declares formats, each with its shape, its zero and the function that unpacks it.
macro_rules! formats {
    ($($name:ident: $shape:ty, $zero:literal, $unpack:ident $(, $unrolled:ident)?;)*) => {$(
        pub(super) struct $name;

        impl super::unit::Unpack for $name {
            const FORMAT: phobos_gguf::Format = phobos_gguf::Format::$name;
            const ZERO: i32 = $zero;
            $(const $unrolled: bool = true;)?
            type Shape = $shape;

            #[inline(always)]
            fn unpack<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
                $unpack(unit, group)
            }
        }
    )*};
}

pub(super) use formats;

formats! {
    Q8_0: Codes<8, 32>, 128, q8_0, UNROLLED;
    Q4_0: Codes<5, 32>, 8, q4_0, UNROLLED;
    Q4_1: Codes<5, 32, true>, 0, q4_1;
    Q5_0: Codes<5, 32>, 16, q5_0;
    Q5_1: Codes<5, 32, true>, 0, q5_1;
    Q2_K: Codes<5, 16, true>, 0, q2_k;
    Q3_K: Codes<6, 16>, 4, q3_k;
    Q4_K: Codes<5, 32, true>, 0, q4_k, UNROLLED;
    Q5_K: Codes<5, 32, true>, 0, q5_k, UNROLLED;
    Q6_K: Codes<6, 16>, 32, q6_k, UNROLLED;
    Q2_0: Codes<5, 32>, 1, q2_0;
    TQ1_0: Codes<5, 32>, 1, tq1_0;
    TQ2_0: Codes<5, 32>, 1, tq2_0;
    PTQ1_0: Codes<5, 32>, 1, ptq1_0;
}

/// Takes the `count` bits from bit `from` of each byte to bit `to`, and clears the rest.
#[inline(always)]
pub(super) fn field<L: Words>(bytes: L, from: usize, count: usize, to: usize) -> L {
    let moved = if from >= to { bytes >> (from - to) } else { bytes << (to - from) };
    moved & ((((1 << count) - 1) << to) * BYTES)
}

/// Takes each of the lowest four bits to bit `to` of a byte of its own.
#[inline(always)]
pub(super) fn spread<L: Words>(bits: L, to: usize) -> L {
    ((bits & 15) * (0x0020_4081 << to)) & (BYTES << to)
}

#[inline(always)]
pub(super) fn less<L: Words>(number: L, offset: u32) -> L::Floats {
    (number + L::splat(offset.wrapping_neg())).to_floats()
}

/// 32 codes, of which the 16 bytes from `at` hold the first half in their low nibbles.
#[inline(always)]
pub(super) fn nibbles<L: Words>(unit: &Unit<L>, at: usize) -> [L; 8] {
    let words = unrolled!(i in 0..4 => unit.word(at + 4 * i));
    unrolled!(i in 0..8 => field(words[i % 4], i / 4 * 4, 4, 0))
}

#[inline(always)]
fn q8_0<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    let at = 34 * group;
    Group::new(unrolled!(i in 0..8 => unit.word(at + 2 + 4 * i) ^ L::splat(128 * BYTES)), unit.f16(at))
}

#[inline(always)]
fn q4_0<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    Group::new(nibbles(unit, 18 * group + 2), unit.f16(18 * group))
}

#[inline(always)]
fn q4_1<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    let at = 20 * group;
    Group::new(nibbles(unit, at + 4), unit.f16(at)).plus([unit.f16(at + 2); 2])
}

#[inline(always)]
fn five_bits<L: Words>(unit: &Unit<L>, at: usize) -> [L; 8] {
    let (tops, lows) = (unit.word(at), nibbles(unit, at + 4));
    unrolled!(i in 0..8 => lows[i] | spread(tops >> (4 * i), 4))
}

#[inline(always)]
fn q5_0<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    Group::new(five_bits(unit, 22 * group + 2), unit.f16(22 * group))
}

#[inline(always)]
fn q5_1<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    let at = 24 * group;
    Group::new(five_bits(unit, at + 4), unit.f16(at)).plus([unit.f16(at + 2); 2])
}

/// Each 32 bytes from `at` hold two bits of four groups. They end up at bit `to`.
#[inline(always)]
fn two_bits<L: Words>(unit: &Unit<L>, at: usize, group: usize, to: usize) -> [L; 8] {
    unrolled!(i in 0..8 => field(unit.word(at + group / 4 * 32 + 4 * i), group % 4 * 2, 2, to))
}

#[inline(always)]
fn negated<F: Floats>(value: F) -> F {
    F::splat(0.0) - value
}

#[inline(always)]
fn q2_k<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    let factors = [unit.f16(80), negated(unit.f16(82))];
    let [scales, minimums] = unrolled!(kind in 0..2 => {
        unrolled!(half in 0..2 => factors[kind] * unit.bits(2 * group + half, 4 * kind, 4).to_floats())
    });
    Group::of_halves(two_bits(unit, 16, group, 0), scales).plus(minimums)
}

#[inline(always)]
fn q3_k<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    let (lows, factor) = (two_bits(unit, 32, group, 0), unit.f16(108));
    let scales = unrolled!(half in 0..2 => {
        let run = 2 * group + half;
        factor * less(unit.bits(96 + run % 8, run / 8 * 4, 4) | unit.bits(104 + run % 4, run / 4 * 2, 2) << 4, 32)
    });
    Group::of_halves(unrolled!(i in 0..8 => lows[i] | field(unit.word(4 * i), group, 1, 2)), scales)
}

/// Gives codes the scale and minimum that Q4_K and Q5_K both start with.
#[inline(always)]
fn with_minimum<L: Words>(unit: &Unit<L>, group: usize, codes: [L; 8]) -> Unpacked<L> {
    let factors = [unit.f16(0), negated(unit.f16(2))];
    let [scale, minimum] = unrolled!(kind in 0..2 => {
        let first = unit.word(4 + 4 * kind);
        let four = if group < 4 { field(first, 0, 6, 0) } else { field(unit.word(12), 4 * kind, 4, 0) | field(first, 6, 2, 4) };
        factors[kind] * (four >> (group % 4 * 8) & 255).to_floats()
    });
    Group::new(codes, scale).plus([minimum; 2])
}

/// Each 32 bytes from `at` hold the nibbles of two groups.
#[inline(always)]
fn four_bits<L: Words>(unit: &Unit<L>, at: usize, group: usize) -> [L; 8] {
    unrolled!(i in 0..8 => field(unit.word(at + group / 2 * 32 + 4 * i), group % 2 * 4, 4, 0))
}

#[inline(always)]
fn q4_k<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    with_minimum(unit, group, four_bits(unit, 16, group))
}

#[inline(always)]
fn q5_k<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    let lows = four_bits(unit, 48, group);
    with_minimum(unit, group, unrolled!(i in 0..8 => lows[i] | field(unit.word(16 + 4 * i), group, 1, 4)))
}

#[inline(always)]
fn q6_k<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    let (at, highs, factor) = (group / 4 * 64 + group % 2 * 32, two_bits(unit, 128, group, 4), unit.f16(208));
    Group::of_halves(
        unrolled!(i in 0..8 => field(unit.word(at + 4 * i), group % 4 / 2 * 4, 4, 0) | highs[i]),
        unrolled!(half in 0..2 => factor * less(unit.byte(192 + 2 * group + half) ^ L::splat(128), 128)),
    )
}

#[inline(always)]
fn q2_0<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    let at = group / 2 * 18;
    let words = unrolled!(half in 0..2 => unit.word(at + 2 + group % 2 * 8 + 4 * half));
    let codes = unrolled!(i in 0..8 => {
        let byte = words[i / 4] >> (i % 4 * 8) & 255;
        let twice = byte | byte << 12;
        (twice | twice << 6) & (3 * BYTES)
    });
    Group::new(codes, unit.f16(at))
}

#[inline(always)]
fn tq2_0<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    Group::new(two_bits(unit, 0, group, 0), unit.f16(64))
}

/// One digit in base 3 of each byte's fraction.
#[inline(always)]
fn trits<L: Words>(bytes: L, digit: usize) -> L {
    const EVEN: u32 = 0x00ff_00ff;
    let [even, odd] = unrolled!(side in 0..2 => {
        let fractions = ((bytes >> (8 * side) & EVEN) * [1, 3, 9, 27, 81][digit]) & EVEN;
        (fractions + fractions + fractions) & !EVEN
    });
    even >> 8 | odd
}

#[inline(always)]
fn tq1_0<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    let codes = unrolled!(i in 0..8 => {
        let (word, digit) = match 8 * group + i {
            n @ ..40 => (i, n / 8),
            n @ ..60 => (8 + i % 4, (n - 40) / 4),
            n => (12, n - 60),
        };
        trits(unit.word(4 * word), digit)
    });
    Group::new(codes, unit.f16(52))
}

#[inline(always)]
fn ptq1_0<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    let at = group / 4 * 28;
    // The last run has two bytes. Beside them go the same two, a digit further on.
    let last = unit.bits(at + 24, 0, 16);
    let [low, high] = unrolled!(byte in 0..2 => ((last & 0xff << (8 * byte)) * 3) & 0xff << (8 * byte));
    let last = last | (low | high) << 16;
    let codes = unrolled!(i in 0..8 => {
        let (bytes, digit) = match group % 4 * 8 + i {
            n @ ..20 => (unit.word(at + i % 4 * 4), n / 4),
            n @ ..30 => (unit.word(at + 16 + i % 2 * 4), (n - 20) / 2),
            n => (last, (n - 30) * 2),
        };
        trits(bytes, digit)
    });
    Group::new(codes, unit.f16(at + 26))
}
