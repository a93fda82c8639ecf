//! Products of quantised weights with activations that are rounded to bytes.
//!
//! A lane is a row of weights. A *strip* is as many rows as there are lanes, and a *unit* is 256 of its
//! columns. A unit's bytes are transposed, so that a vector holds the same word of every row. A format then
//! unpacks it as scalar code would unpack one row, 32 weights at a time, into a [`Group`] of codes and scales.
//! One instruction multiplies four codes of every row by the same four activations, and no sum crosses lanes.
//!
//! A single row of activations meets each group while that is still in registers. More rows share unpacked
//! units, four rows at a time. Both routes add in the same order, so they give the same bits.

mod codebooks;
mod formats;
mod unit;

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use phobos_gguf::Format;

use self::codebooks::*;
use self::formats::*;
use self::unit::{Group, Shape, Strip, UNIT_WORDS, Unit, Unpack};
use super::kernels::PANEL;
use super::simd::{Ahead, Floats, Instructions, MAX_LANES, Words, recast, unrolled, with_lanes};

/// The columns that share an activation's scale.
pub(super) const GROUP: usize = 32;
pub(super) const UNIT_GROUPS: usize = 8;

/// The values of scratch space that [`multiply`] needs: a unit, a padded copy of one, and two unpacked ones.
pub(super) const WORKSPACE: usize = 2 * MAX_LANES * (UNIT_WORDS + UNIT_GROUPS * Group::<u32, f32>::WORDS);

/// 32 activations, as multiples of `step`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Rounded {
    /// Signed bytes, in two halves.
    multiples: [[i32; 4]; 2],
    half_sums: [i32; 2],
    step: f32,
    /// Of the rounded activations.
    sum: f32,
}

/// Rounds each 32 `values`.
pub(super) fn round(instructions: Instructions, values: &[f32], groups: &mut [Rounded]) {
    with_lanes!(instructions, L: Words => {
        for (values, group) in values.as_chunks().0.iter().zip(groups) {
            let (step, multiples, half_sums) = L::round_to_bytes(values);
            let sum = step * (half_sums[0] + half_sums[1]) as f32;
            *group = Rounded { multiples: recast(multiples), half_sums, step, sum };
        }
    })
}

/// A panel of weights, and what to multiply it by.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    /// Starts with `count` rows of `length` weights. Any more rows spare the last ones a padded copy.
    pub weights: &'a [u8],
    pub count: usize,
    pub length: usize,
    /// The next panel. The processor would not foresee reads from so many rows at once.
    pub ahead: Ahead,
    /// By unit, then by row.
    pub inputs: &'a [[Rounded; UNIT_GROUPS]],
    /// Which rows of `inputs`.
    pub rows: &'a [u32],
}

type Kernel = fn(Instructions, Job, &mut [f32], &mut [[f32; PANEL]]);

fn kernel(format: Format) -> Option<Kernel> {
    macro_rules! kernels {
        ($($name:ident)*) => {
            match format {
                $(Format::$name => Some(multiply_as::<$name>),)*
                _ => None,
            }
        };
    }
    kernels! {
        Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q2_0 TQ1_0 TQ2_0 PTQ1_0
        IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS MXFP4
    }
}

pub(super) fn has_kernel(format: Format) -> bool {
    kernel(format).is_some()
}

/// Gives each of the job's rows its products. `workspace` starts at a cache line, and so does `products`.
pub(super) fn multiply(
    instructions: Instructions,
    format: Format,
    job: Job,
    workspace: &mut [f32],
    products: &mut [[f32; PANEL]],
) {
    kernel(format).expect("the caller asked `has_kernel`")(instructions, job, workspace, products)
}

fn multiply_as<Q: Unpack>(instructions: Instructions, job: Job, space: &mut [f32], out: &mut [[f32; PANEL]]) {
    with_lanes!(instructions, L: Words => {
        if const { L::LANES > 1 } && let [products] = out {
            one_row::<L, Q>(job, space, products)
        } else {
            many_rows::<L, Q>(job, space, out)
        }
    })
}

/// Runs `body` for each of a unit's first `count` groups, in straight code if the format asks for it.
macro_rules! for_each_group {
    ($group:ident in 0..$count:expr, $body:expr) => {
        if const { Q::UNROLLED && L::LANES > 1 } {
            unrolled!($group in 0..8 => if $group < $count { $body });
        } else {
            for $group in 0..$count {
                $body
            }
        }
    };
}

#[inline(always)]
fn one_row<L: Words, Q: Unpack>(job: Job, workspace: &mut [f32], products: &mut [f32; PANEL]) {
    let (mut unit, _) = Unit::<L>::carve(workspace);
    let (units, row) = (job.length.div_ceil(UNIT_GROUPS * GROUP), job.rows[0] as usize);
    let (height, pitch) = (job.inputs.len() / units, Q::bytes(job.length / GROUP));
    let (mut ahead, totals) = (job.ahead, cast_slice_mut::<f32, L::Floats>(products));
    for (strip, product) in totals[..job.count.div_ceil(L::LANES)].iter_mut().enumerate() {
        let (weights, mut total) = (&job.weights[strip * L::LANES * pitch..], L::Floats::splat(0.0));
        for index in 0..units {
            let (inputs, groups) = (&job.inputs[index * height + row], groups_in::<Q>(job.length, index));
            unit.load::<Q>(Strip { weights, pitch }, index, groups);
            for_each_group!(group in 0..groups, {
                ahead.fetch(L::LANES * Q::bytes(UNIT_GROUPS) / UNIT_GROUPS);
                let (weights, inputs) = (&Q::unpack(&unit, group), &inputs[group]);
                let mut sums = Sums::new::<Q::Shape>(Q::ZERO, inputs);
                unrolled!(half in 0..2 => sums.add::<Q::Shape>(half, weights, inputs));
                total = sums.scaled_onto::<Q::Shape>(total, weights, inputs);
            });
        }
        *product = total;
    }
}

#[inline(always)]
fn many_rows<L: Words, Q: Unpack>(job: Job, workspace: &mut [f32], products: &mut [[f32; PANEL]]) {
    let (mut unit, rest) = Unit::<L>::carve(workspace);
    let unpacked = &mut cast_slice_mut(&mut rest[..2 * UNIT_GROUPS * size_of::<Unpacked<L>>() / 4]);
    let unpacked: &mut [[Unpacked<L>; 2]] = unpacked.as_chunks_mut().0;
    let units = job.length.div_ceil(UNIT_GROUPS * GROUP);
    let (height, pitch, mut ahead) = (job.inputs.len() / units, Q::bytes(job.length / GROUP), job.ahead);
    products.as_flattened_mut().fill(0.0);
    let strips = job.count.div_ceil(L::LANES);
    for first_strip in (0..strips).step_by(L::TILE_STRIPS) {
        for index in 0..units {
            let groups = groups_in::<Q>(job.length, index);
            for strip in first_strip..strips.min(first_strip + L::TILE_STRIPS) {
                let weights = &job.weights[strip * L::LANES * pitch..];
                unit.load::<Q>(Strip { weights, pitch }, index, groups);
                for_each_group!(group in 0..groups, {
                    ahead.fetch(L::LANES * Q::bytes(UNIT_GROUPS) / UNIT_GROUPS);
                    unpacked[group][strip % L::TILE_STRIPS].set::<Q::Shape>(&Q::unpack(&unit, group));
                });
            }
            let tile = Tile { weights: &unpacked[..groups], zero: Q::ZERO, first_strip };
            tile.add_all::<Q::Shape>(&job.inputs[index * height..][..height], job.rows, products);
        }
    }
}

/// A row may end before its last unit does.
#[inline(always)]
fn groups_in<Q: Unpack>(length: usize, unit: usize) -> usize {
    let whole = const { Q::FORMAT.block_weights() == UNIT_GROUPS * GROUP };
    if whole { UNIT_GROUPS } else { UNIT_GROUPS.min(length / GROUP - unit * UNIT_GROUPS) }
}

type Unpacked<L> = Group<L, <L as Words>::Floats>;

/// The products of a group's codes with a row's multiples: by half if the halves have scales of their own, and
/// otherwise all in the first.
#[derive(Clone, Copy)]
struct Sums<L>([L; 2]);

impl<L: Words> Sums<L> {
    #[inline(always)]
    fn new<S: Shape>(zero: i32, inputs: &Rounded) -> Self {
        let ([low, high], zero) = (inputs.half_sums, if S::MINIMUM { 0 } else { zero });
        let first = if S::HALVES { low } else { low.wrapping_add(high) };
        Sums([L::dot_start(S::BITS, zero, first), L::dot_start(S::BITS, zero, high)])
    }

    #[inline(always)]
    fn add<S: Shape>(&mut self, half: usize, weights: &Unpacked<L>, inputs: &Rounded) {
        let sum = &mut self.0[if S::HALVES { half } else { 0 }];
        *sum = sum.dot(S::BITS, weights.codes[half], &inputs.multiples[half]);
    }

    #[inline(always)]
    fn scaled_onto<S: Shape>(&self, total: L::Floats, weights: &Unpacked<L>, inputs: &Rounded) -> L::Floats {
        let (first, step) = (self.0[0].to_floats(), L::Floats::splat(inputs.step));
        if S::HALVES {
            let mut part = self.0[1].to_floats().mul_add(weights.scales[1], first * weights.scales[0]);
            unrolled!(half in 0..2 => if S::MINIMUM {
                part = weights.minimums[half].mul_add(L::Floats::splat(inputs.half_sums[half] as f32), part);
            });
            part.mul_add(step, total)
        } else {
            let total = first.mul_add(weights.scales[0] * step, total);
            if S::MINIMUM { weights.minimums[0].mul_add(L::Floats::splat(inputs.sum), total) } else { total }
        }
    }
}

/// An unpacked unit of as many strips as the registers take at once.
#[derive(Clone, Copy)]
struct Tile<'a, L: Words> {
    weights: &'a [[Unpacked<L>; 2]],
    zero: i32,
    first_strip: usize,
}

impl<L: Words> Tile<'_, L> {
    /// Formats of the same shape share this function.
    fn add_all<S: Shape>(
        self,
        inputs: &[[Rounded; UNIT_GROUPS]],
        rows: &[u32],
        products: &mut [[f32; PANEL]],
    ) {
        L::enter(
            #[inline(always)]
            move || {
                let (mut rows, mut products) = (rows, products);
                while !rows.is_empty() {
                    let count = if const { L::LANES > 1 } && rows.len() >= 4 {
                        self.add::<S, 4>(inputs, rows, products)
                    } else if const { L::LANES > 1 } && rows.len() >= 2 {
                        self.add::<S, 2>(inputs, rows, products)
                    } else {
                        self.add::<S, 1>(inputs, rows, products)
                    };
                    (rows, products) = (&rows[count..], &mut products[count..]);
                }
            },
        )
    }

    /// Adds to the products of the first `ROWS` rows, and returns that number.
    #[inline(always)]
    fn add<S: Shape, const ROWS: usize>(
        self,
        inputs: &[[Rounded; UNIT_GROUPS]],
        rows: &[u32],
        products: &mut [[f32; PANEL]],
    ) -> usize {
        let inputs = unrolled!(row in 0..4 => &inputs[rows[row % ROWS] as usize]);
        let products = &mut cast_slice_mut::<_, L::Floats>(&mut products[..ROWS])[self.first_strip..];
        let pitch = PANEL / L::LANES;
        macro_rules! for_each_place {
            (|$row:ident, $strip:ident| $body:expr) => {
                unrolled!($row in 0..4 => unrolled!($strip in 0..2 => {
                    if const { $row < ROWS && $strip < L::TILE_STRIPS } {
                        $body
                    }
                }))
            };
        }
        let mut totals = [[L::Floats::splat(0.0); 2]; 4];
        for_each_place!(|row, strip| totals[row][strip] = products[row * pitch + strip]);
        for (group, weights) in self.weights[..UNIT_GROUPS.min(self.weights.len())].iter().enumerate() {
            let mut sums = unrolled!(row in 0..4 => [Sums::new::<S>(self.zero, &inputs[row][group]); 2]);
            unrolled!(half in 0..2 => {
                for_each_place!(|row, strip| sums[row][strip].add::<S>(half, &weights[strip], &inputs[row][group]))
            });
            for_each_place!(|row, strip| {
                let total = &mut totals[row][strip];
                *total = sums[row][strip].scaled_onto::<S>(*total, &weights[strip], &inputs[row][group]);
            });
        }
        for_each_place!(|row, strip| products[row * pitch + strip] = totals[row][strip]);
        ROWS
    }
}
