//! What a format reads, and what it must make of that.

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use phobos_gguf::Format;

use super::{GROUP, UNIT_GROUPS, Unpacked};
use crate::backend::cpu::simd::{Floats, MAX_LANES, Words, recast, unrolled};

/// The words in a row of the largest unit, which is Q8_0's, up to a multiple of 8.
pub(super) const UNIT_WORDS: usize = 72;

/// A format whose weights are `scale * (code - ZERO)`, or `scale * code + minimum`.
pub(super) trait Unpack {
    const FORMAT: Format;
    const ZERO: i32;
    /// Whether the format is common enough to earn eight copies of its code, each with constant offsets.
    const UNROLLED: bool = false;
    type Shape: Shape;

    /// Weights `32 * group` and up of each of the unit's rows.
    fn unpack<L: Words>(unit: &Unit<L>, group: usize) -> Unpacked<L>;

    /// What whole blocks of so many groups take.
    #[inline(always)]
    fn bytes(groups: usize) -> usize {
        groups * GROUP / const { Self::FORMAT.block_weights() } * const { Self::FORMAT.block_bytes() }
    }
}

/// All that a product needs to know of a format.
pub(super) trait Shape {
    /// Of the largest code.
    const BITS: u32;
    /// Whether each 16 weights have a scale of their own.
    const HALVES: bool;
    const MINIMUM: bool;
}

/// Codes of up to `BITS` bits, with a scale for each `RUN`.
pub(super) struct Codes<const BITS: u32, const RUN: usize, const MINIMUM: bool = false>;

impl<const BITS: u32, const RUN: usize, const MINIMUM: bool> Shape for Codes<BITS, RUN, MINIMUM> {
    const BITS: u32 = BITS;
    const HALVES: bool = RUN < GROUP;
    const MINIMUM: bool = MINIMUM;
}

/// 32 weights of each row, in two halves.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub(super) struct Group<L, F> {
    /// Four to a word, the first in the lowest byte.
    pub codes: [[L; 4]; 2],
    pub scales: [F; 2],
    pub minimums: [F; 2],
}

// SAFETY: both kinds of vector are plain data of the same size, so there is no padding.
unsafe impl<L: Words> Pod for Group<L, L::Floats> {}

impl<L, F> Group<L, F> {
    pub const WORDS: usize = 12;
}

impl<L: Words> Unpacked<L> {
    #[inline(always)]
    pub fn new(codes: [L; 8], scale: L::Floats) -> Self {
        Self::of_halves(codes, [scale; 2])
    }

    #[inline(always)]
    pub fn of_halves([a, b, c, d, e, f, g, h]: [L; 8], scales: [L::Floats; 2]) -> Self {
        Group { codes: [[a, b, c, d], [e, f, g, h]], scales, minimums: [L::Floats::splat(0.0); 2] }
    }

    #[inline(always)]
    pub fn plus(self, minimums: [L::Floats; 2]) -> Self {
        Group { minimums, ..self }
    }

    /// Copies the fields that `S` uses.
    #[inline(always)]
    pub fn set<S: Shape>(&mut self, from: &Self) {
        unrolled!(word in 0..8 => self.codes[word / 4][word % 4] = from.codes[word / 4][word % 4]);
        unrolled!(half in 0..2 => if half == 0 || S::HALVES {
            self.scales[half] = from.scales[half];
            if S::MINIMUM {
                self.minimums[half] = from.minimums[half];
            }
        });
    }
}

/// Whole rows as the file has them, of which each lane takes one, if there are enough.
#[derive(Clone, Copy)]
pub(super) struct Strip<'a> {
    pub weights: &'a [u8],
    pub pitch: usize,
}

/// The bytes of 256 weights of each lane's row.
pub(super) struct Unit<'a, L> {
    words: &'a mut [L; UNIT_WORDS],
    padded: &'a mut [u8],
}

impl<'a, L: Words> Unit<'a, L> {
    /// Also returns the rest of the space.
    #[inline(always)]
    pub fn carve(workspace: &'a mut [f32]) -> (Self, &'a mut [f32]) {
        let (words, rest) = workspace.split_at_mut(MAX_LANES * UNIT_WORDS);
        let (padded, rest) = rest.split_at_mut(MAX_LANES * UNIT_WORDS);
        (
            Unit { words: &mut cast_slice_mut(words).as_chunks_mut().0[0], padded: cast_slice_mut(padded) },
            rest,
        )
    }

    /// Takes the first `groups` of the strip's unit `index`.
    #[inline(always)]
    pub fn load<Q: Unpack>(&mut self, strip: Strip, index: usize, groups: usize) {
        let (bytes, mut pitch) = (Q::bytes(groups), strip.pitch);
        let (mut weights, steps) = (&strip.weights[index * Q::bytes(UNIT_GROUPS)..], bytes.div_ceil(32));
        if weights.len() < (L::LANES - 1) * pitch + 32 * steps {
            pad(weights, pitch, bytes, self.padded);
            (weights, pitch) = (&*self.padded, 4 * UNIT_WORDS);
        }
        let mut from = weights.as_ptr();
        for words in &mut self.words.as_chunks_mut::<8>().0[..steps] {
            // SAFETY: the last lane's row has all the steps' bytes, in the strip or else in the padded copy.
            let columns = unsafe { L::transpose(from, pitch) };
            unrolled!(word in 0..8 => words[word] = columns[word]);
            from = from.wrapping_add(32);
        }
    }

    /// The four bytes from byte `at`.
    #[inline(always)]
    pub fn word(&self, at: usize) -> L {
        let (index, shift) = (at / 4, at % 4 * 8);
        if shift == 0 {
            self.words[index]
        } else {
            self.words[index] >> shift | self.words[index + 1] << (32 - shift)
        }
    }

    /// `count` bits, from bit `bit` of the bytes from `at`.
    #[inline(always)]
    pub fn bits(&self, at: usize, bit: usize, count: usize) -> L {
        let bit = 8 * at + bit;
        let field = if bit % 32 + count <= 32 {
            self.words[bit / 32] >> (bit % 32)
        } else {
            self.word(bit / 8) >> (bit % 8)
        };
        field & ((1 << count) - 1)
    }

    #[inline(always)]
    pub fn byte(&self, at: usize) -> L {
        self.bits(at, 0, 8)
    }

    #[inline(always)]
    pub fn f16(&self, at: usize) -> L::Floats {
        self.bits(at, 0, 16).widen_f16()
    }

    /// The power of two whose biased exponent is byte `at`.
    #[inline(always)]
    pub fn power_of_two(&self, at: usize) -> L::Floats {
        recast::<_, L::Floats>(self.byte(at)).low_bits_as_exponent()
    }
}

/// Copies the first `bytes` of each row, for a strip that has too few rows or ends too soon to be read in place.
#[inline(never)]
fn pad(weights: &[u8], pitch: usize, bytes: usize, padded: &mut [u8]) {
    for (row, copy) in weights.chunks(pitch).zip(padded.chunks_mut(4 * UNIT_WORDS)) {
        copy[..bytes].copy_from_slice(&row[..bytes]);
    }
}
