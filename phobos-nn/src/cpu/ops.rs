//! The ops that keep no state. Each fills `output`, whose length sets the number of rows.

use phobos_gguf::Tensor;

use super::kernels::Kernels;
use super::team::Team;
use crate::Result;
use crate::backend::Row;
use crate::graph::{Pairing, Rope};

/// About how many values make a block of a cheap op worth handing to another thread.
const BLOCK_VALUES: usize = 8192;

/// About how many weights make a block of a product: enough to stream, few enough to balance.
const BLOCK_WEIGHTS: usize = 32 * 1024;

/// Calls `fill` with the index and the values of every row of `output`.
pub(super) fn for_each_row(
    team: &mut Team,
    output: &mut [f32],
    width: usize,
    fill: impl Fn(usize, &mut [f32]) + Sync,
) -> Result<()> {
    team.for_each_block(output, width, [BLOCK_VALUES.div_ceil(width), width], |mut block, _| {
        block.rows().for_each(|row| fill(row, block.row(row)));
    })
}

pub(super) fn embed(kernels: Kernels, table: &Tensor, row: Row, output: &mut [f32]) {
    kernels.decode(table.format(), table.row(row.token as usize), output);
}

pub(super) fn mean_square(values: &[f32]) -> f64 {
    values.iter().map(|&x| f64::from(x) * f64::from(x)).sum::<f64>() / values.len() as f64
}

pub(super) fn rms_norm(input: &[f32], gain: &[f32], epsilon: f32, output: &mut [f32]) {
    let scale = (mean_square(input) + f64::from(epsilon)).sqrt().recip() as f32;
    for ((output, x), gain) in output.iter_mut().zip(input).zip(gain) {
        *output = x * scale * gain;
    }
}

pub(super) fn rope(input: &[f32], rope: &Rope, row: Row, output: &mut [f32]) {
    output.copy_from_slice(input);
    for (pair, frequency) in rope.inverse_frequencies.iter().enumerate() {
        let (sin, cos) = (row.position as f32 * frequency).sin_cos();
        let (a, b) = match rope.pairing {
            Pairing::Adjacent => (2 * pair, 2 * pair + 1),
            Pairing::Split => (pair, pair + rope.rotated() / 2),
        };
        for head in output.chunks_mut(rope.head_size) {
            (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
        }
    }
}

pub(super) fn swiglu(gate: &[f32], up: &[f32], output: &mut [f32]) {
    for ((output, gate), up) in output.iter_mut().zip(gate).zip(up) {
        *output = gate / (1.0 + (-gate).exp()) * up;
    }
}

pub(super) fn add(left: &[f32], right: &[f32], output: &mut [f32]) {
    for ((output, left), right) in output.iter_mut().zip(left).zip(right) {
        *output = left + right;
    }
}

/// Expands a few rows of `weight` at a time to f32, and uses that tile for every row of `input`.
pub(super) fn matmul(
    team: &mut Team,
    kernels: Kernels,
    input: &[f32],
    weight: &Tensor,
    output: &mut [f32],
) -> Result<()> {
    let (length, rows) = (weight.cols(), input.len() / weight.cols());
    let (bytes, stride) = (weight.bytes(), weight.row_bytes());
    // A small tile stays in the nearest cache; a larger one spares a large input some trips through it.
    let tile_rows = if rows < 8 { 4 } else { 16 };
    let columns = BLOCK_WEIGHTS.div_ceil(length).next_multiple_of(tile_rows);
    team.for_each_block(output, weight.rows(), [rows, columns], |mut block, scratch| {
        let [tile, products] = super::carve(scratch, [tile_rows * length, rows * tile_rows]);
        let columns = block.columns();
        for first in columns.clone().step_by(tile_rows) {
            let count = tile_rows.min(columns.end - first);
            let (tile, products) = (&mut tile[..count * length], &mut products[..rows * count]);
            kernels.decode(weight.format(), &bytes[first * stride..][..count * stride], tile);
            kernels.dots(input, tile, length, products);
            for (row, products) in products.chunks(count).enumerate() {
                block.row(row)[first - columns.start..][..count].copy_from_slice(products);
            }
        }
    })
}
