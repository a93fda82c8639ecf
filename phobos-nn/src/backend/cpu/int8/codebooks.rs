//! The formats whose codes are looked up. The scalar decoders of `phobos-gguf` describe each layout.
#![allow(non_camel_case_types, reason = "GGUF's names")]

use std::sync::LazyLock;

use phobos_gguf::Format;

use super::Unpacked;
use super::formats::{BYTES, field, formats, less, nibbles, spread};
use super::unit::{Codes, Group, Unit};
use crate::backend::cpu::simd::{Floats, GATHERED, Words, unrolled};

formats! {
    IQ1_S: Codes<5, 32>, 9, iq1_s;
    IQ1_M: Codes<6, 16>, 9, iq1_m;
    IQ2_XXS: Codes<7, 32>, 64, iq2_xxs;
    IQ2_XS: Codes<7, 16>, 64, iq2_xs;
    IQ2_S: Codes<7, 16>, 64, iq2_s;
    IQ3_XXS: Codes<7, 32>, 64, iq3_xxs;
    IQ3_S: Codes<7, 32>, 64, iq3_s;
    IQ4_NL: Codes<8, 32>, 128, iq4_nl;
    IQ4_XS: Codes<8, 32>, 128, iq4_xs;
    MXFP4: Codes<5, 32>, 12, mxfp4;
}

/// Runs of four or eight weights, each of which is one of a few levels and has a sign.
struct Codebook {
    /// The first four levels' indices are in a word's low nibbles, and any others in its high ones.
    entries: Box<[u32; GATHERED]>,
    /// By a level's index, plus 8 if its sign is set.
    codes: [u8; 16],
}

impl Codebook {
    fn new(format: Format, run: usize, code: fn(i8, i8) -> i8) -> Codebook {
        let (levels, packed) = format.codebook().expect("the format has a codebook");
        let (mut book, bits) = (Codebook { entries: Box::new([0; GATHERED]), codes: [0; 16] }, 16 / run);
        for (entry, &packed) in book.entries.iter_mut().zip(packed) {
            let nibble =
                |i: usize| ((u32::from(packed) >> (i * bits)) % (1 << bits)) << (i % 4 * 8 + i / 4 * 4);
            *entry = (0..run).map(nibble).sum();
        }
        for (index, &level) in levels.iter().enumerate() {
            (book.codes[index], book.codes[8 + index]) = (code(level, 1) as u8, code(level, -1) as u8);
        }
        book
    }

    fn of_magnitudes(format: Format, run: usize) -> Codebook {
        Codebook::new(format, run, |level, sign| 64 + sign * level)
    }

    /// Four runs of eight, and a sign for each weight.
    #[inline(always)]
    fn eights<L: Words>(&self, indices: [L; 4], signs: L) -> [L; 8] {
        let entries = unrolled!(run in 0..4 => indices[run].gather(&self.entries));
        self.signed(unrolled!(i in 0..8 => field(entries[i / 2], i % 2 * 4, 4, 0)), signs)
    }

    #[inline(always)]
    fn fours<L: Words>(&self, indices: [L; 8], signs: L) -> [L; 8] {
        self.signed(unrolled!(run in 0..8 => indices[run].gather(&self.entries)), signs)
    }

    #[inline(always)]
    fn signed<L: Words>(&self, levels: [L; 8], signs: L) -> [L; 8] {
        unrolled!(i in 0..8 => (levels[i] | spread(signs >> (4 * i), 3)).look_up(self.codes))
    }

    /// Four runs of eight, from indices whose twelfth bit is the sign of the whole run's shift.
    #[inline(always)]
    fn shifted<L: Words>(&self, indices: [L; 4]) -> [L; 8] {
        let entries = unrolled!(run in 0..4 => {
            indices[run].gather(&self.entries) | ((indices[run] >> 11) * (0x88 * BYTES))
        });
        unrolled!(i in 0..8 => field(entries[i / 2], i % 2 * 4, 4, 0).look_up(self.codes))
    }
}

/// In eighths, a trit that is shifted by an eighth is a whole number.
static IQ1_BOOK: LazyLock<Codebook> =
    LazyLock::new(|| Codebook::new(Format::IQ1_S, 8, |trit, sign| 9 + 8 * trit + sign));
static IQ2_XXS_BOOK: LazyLock<Codebook> = LazyLock::new(|| Codebook::of_magnitudes(Format::IQ2_XXS, 8));
static IQ2_XS_BOOK: LazyLock<Codebook> = LazyLock::new(|| Codebook::of_magnitudes(Format::IQ2_XS, 8));
static IQ2_S_BOOK: LazyLock<Codebook> = LazyLock::new(|| Codebook::of_magnitudes(Format::IQ2_S, 8));
static IQ3_XXS_BOOK: LazyLock<Codebook> = LazyLock::new(|| Codebook::of_magnitudes(Format::IQ3_XXS, 4));
static IQ3_S_BOOK: LazyLock<Codebook> = LazyLock::new(|| Codebook::of_magnitudes(Format::IQ3_S, 4));

/// `factor * (2 * scale + 1) / divisor`.
#[inline(always)]
fn odd<L: Words>(factor: L::Floats, scale: L, divisor: f32) -> L::Floats {
    factor * scale.to_floats().mul_add(L::Floats::splat(2.0 / divisor), L::Floats::splat(1.0 / divisor))
}

/// Gives each byte's seven signs the eighth, which makes the count of set ones even.
#[inline(always)]
fn with_parity<L: Words>(sevens: L) -> L {
    let fours = sevens ^ sevens >> 4;
    let twos = fours ^ fours >> 2;
    sevens | field(twos ^ twos >> 1, 0, 1, 7)
}

/// The 32 signs of a word that starts with four times seven.
#[inline(always)]
fn packed_signs<L: Words>(word: L) -> L {
    let [a, b, c, d] = unrolled!(run in 0..4 => word << run & (127 << (8 * run)));
    with_parity(a | b | c | d)
}

#[inline(always)]
fn iq1_s<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    let (lows, rest) = (unit.word(2 + 4 * group), unit.bits(34 + 2 * group, 0, 16));
    let indices =
        unrolled!(run in 0..4 => lows >> (8 * run) & 255 | (rest >> (3 * run) & 7) << 8 | (rest >> 15) << 11);
    Group::new(IQ1_BOOK.shifted(indices), odd(unit.f16(0), rest >> 12 & 7, 8.0))
}

#[inline(always)]
fn iq1_m<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    let (lows, highs) = (unit.word(4 * group), unit.bits(32 + 2 * group, 0, 16));
    let indices = unrolled!(run in 0..4 => lows >> (8 * run) & 255 | (highs >> (4 * run) & 15) << 8);
    let [a, b, c, d] = unrolled!(i in 0..4 => unit.bits(48, 16 * i + 12, 4) << (4 * i));
    let (factor, scales) = ((a | b | c | d).widen_f16(), unit.bits(48, group / 2 * 16 + group % 2 * 6, 6));
    Group::of_halves(IQ1_BOOK.shifted(indices), [odd(factor, scales & 7, 8.0), odd(factor, scales >> 3, 8.0)])
}

#[inline(always)]
fn iq2_xxs<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    let (indices, rest) = (unit.word(2 + 8 * group), unit.word(6 + 8 * group));
    let codes = IQ2_XXS_BOOK.eights(unrolled!(run in 0..4 => indices >> (8 * run) & 255), packed_signs(rest));
    Group::new(codes, odd(unit.f16(0), rest >> 28, 8.0))
}

/// The scales of IQ2_XS and IQ2_S, from a byte for each group.
#[inline(always)]
fn iq2_scales<L: Words>(unit: &Unit<L>, at: usize) -> [L::Floats; 2] {
    let (factor, scales) = (unit.f16(0), unit.byte(at));
    [odd(factor, scales & 15, 8.0), odd(factor, scales >> 4, 8.0)]
}

#[inline(always)]
fn iq2_xs<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    let runs = unrolled!(run in 0..4 => unit.bits(2 + 8 * group + 2 * run, 0, 16));
    let [a, b, c, d] = unrolled!(run in 0..4 => (runs[run] >> 9) << (8 * run));
    let codes = IQ2_XS_BOOK.eights(unrolled!(run in 0..4 => runs[run] & 511), with_parity(a | b | c | d));
    Group::of_halves(codes, iq2_scales(unit, 66 + group))
}

#[inline(always)]
fn iq2_s<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    let (lows, highs) = (unit.word(2 + 4 * group), unit.byte(66 + group));
    let indices = unrolled!(run in 0..4 => lows >> (8 * run) & 255 | (highs >> (2 * run) & 3) << 8);
    Group::of_halves(IQ2_S_BOOK.eights(indices, unit.word(34 + 4 * group)), iq2_scales(unit, 74 + group))
}

#[inline(always)]
fn iq3_indices<L: Words>(unit: &Unit<L>, group: usize) -> [L; 8] {
    let words = unrolled!(half in 0..2 => unit.word(2 + 8 * group + 4 * half));
    unrolled!(run in 0..8 => words[run / 4] >> (run % 4 * 8) & 255)
}

#[inline(always)]
fn iq3_xxs<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    let rest = unit.word(66 + 4 * group);
    let codes = IQ3_XXS_BOOK.fours(iq3_indices(unit, group), packed_signs(rest));
    Group::new(codes, odd(unit.f16(0), rest >> 28, 4.0))
}

#[inline(always)]
fn iq3_s<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    let (lows, highs) = (iq3_indices(unit, group), unit.byte(66 + group));
    let indices = unrolled!(run in 0..8 => lows[run] | highs << (8 - run) & 256);
    let codes = IQ3_S_BOOK.fours(indices, unit.word(74 + 4 * group));
    Group::new(codes, odd(unit.f16(0), unit.bits(106, 4 * group, 4), 1.0))
}

/// IQ4's levels plus 128, and twice the values of the 4-bit float E2M1 plus 12.
const IQ4_CODES: [u8; 16] = [1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241];
const FP4_CODES: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

#[inline(always)]
fn looked_up<L: Words>(unit: &Unit<L>, at: usize, codes: [u8; 16]) -> [L; 8] {
    let indices = nibbles(unit, at);
    unrolled!(i in 0..8 => indices[i].look_up(codes))
}

#[inline(always)]
fn iq4_nl<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    Group::new(looked_up(unit, 18 * group + 2, IQ4_CODES), unit.f16(18 * group))
}

#[inline(always)]
fn iq4_xs<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    let scale = less(unit.bits(2, 2 * group, 2) << 4 | unit.bits(4, 4 * group, 4), 32);
    Group::new(looked_up(unit, 8 + 16 * group, IQ4_CODES), unit.f16(0) * scale)
}

#[inline(always)]
fn mxfp4<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L> {
    Group::new(
        looked_up(unit, 17 * group + 1, FP4_CODES),
        unit.power_of_two(17 * group) * L::Floats::splat(0.5),
    )
}
