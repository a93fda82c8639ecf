//! `examples/kernels/prefill_q4k.ph`, on weights so small that every sum is exact.

use half::f16;
use phobos_ir::Scalar::{self, F16, F32, U32};

use super::case::{Case, Tensor};
use super::examples::inner;

const PREFILL: &str = include_str!("../../../examples/kernels/prefill_q4k.ph");

/// A seeded field of so many bits, for a row and a place in it.
fn field(kind: u64, row: usize, place: usize, bits: u32) -> u32 {
    let seed = kind << 48 | (row as u64) << 24 | place as u64;
    ((0..3).fold(seed, |x, _| (x ^ x >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15)) >> (64 - bits)) as u32
}

fn code(row: usize, column: usize) -> u32 {
    field(1, row, column, 4)
}

/// The scale and minimum of 32 weights.
fn six_bits(row: usize, group: usize) -> [u32; 2] {
    [2, 3].map(|kind| field(kind, row, group, 6))
}

/// `d` and `-dmin` of 256 weights.
fn factors(row: usize, panel: usize) -> [f64; 2] {
    [(4, 1024.0), (5, -1024.0)].map(|(kind, unit)| f64::from(1 + field(kind, row, panel, 1)) / unit)
}

fn weight(row: usize, column: usize) -> f64 {
    let ([d, dmin], [scale, minimum]) = (factors(row, column / 256), six_bits(row, column / 32));
    d * f64::from(scale * code(row, column)) + dmin * f64::from(minimum)
}

fn packed_panel(top: usize, panel: usize) -> impl Iterator<Item = u32> {
    let head = move |row: usize| {
        let [d, dmin] = factors(row, panel).map(|factor| u32::from(f16::from_f64(factor).to_bits()));
        let p: [u32; 8] = std::array::from_fn(|group| {
            let [scale, minimum] = six_bits(row, 8 * panel + group);
            scale | minimum << 16
        });
        let (low, high) = (0x000f_000f, 0x0030_0030);
        [
            d | dmin << 16,
            p[0] | p[1] << 6 | (p[6] & low) << 12,
            p[2] | p[3] << 6 | (p[7] & low) << 12,
            p[4] | p[5] << 6 | (p[6] & high) << 8 | (p[7] & high) << 10,
        ]
    };
    let word = move |index: usize| {
        let (t, first) = (index / 4 % 128, 256 * panel + index / 512 * 64 + index % 4 * 16);
        (0..8)
            .map(|n| code(top + t / 4 * 2 + n % 2, first + n / 2 % 2 * 8 + t % 4 * 2 + n / 4) << (4 * n))
            .sum()
    };
    (top..top + 64).flat_map(head).chain((0..2048).map(word))
}

fn zeros(element: Scalar, shape: &[usize]) -> Tensor {
    Tensor { element, shape: shape.to_vec(), values: vec![0.0; shape.iter().product()] }
}

pub fn prefill() -> Vec<Case> {
    let case = |([tokens, rows, depth], width, blocks, whole): ([usize; 3], usize, usize, i32)| {
        let x = Tensor::random(F16, &[tokens, 256 * depth], 1);
        let w = Tensor::matrix(F32, 128 * rows, 256 * depth, weight);
        let y = Tensor::matrix(F16, tokens, 128 * rows, |token, row| {
            inner(x.row(token), |k| w.values[row * 256 * depth + k])
        });
        let panels = (0..2 * rows * depth).flat_map(|index| packed_panel(index / depth * 64, index % depth));
        let shape = vec![rows, 2, depth, 576, 4];
        let partials = zeros(F32, &[blocks, width / 8, 256, 4]);
        Case::new("prefill_q4k", PREFILL)
            .set("TOKENS", width)
            .input(&x.reshaped(&[tokens, depth, 256]))
            .input(&Tensor { element: U32, shape, values: panels.map(f64::from).collect() })
            .output(y.reshaped(&[tokens, rows, 128]))
            // What is left in the workspace does not matter.
            .updated(&partials, zeros(F32, &[0]))
            .input(&zeros(U32, &[blocks, 8]))
            .input(&zeros(U32, &[1]))
            .scalar(whole)
    };
    // One tile in three parts; whole tiles and then split ones; and more blocks than there are parts.
    [([256, 1, 3], 256, 3, 0), ([141, 3, 2], 128, 3, 4), ([9, 1, 2], 128, 40, 0)].map(case).into()
}
