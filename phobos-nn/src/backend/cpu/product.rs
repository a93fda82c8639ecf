//! Products of activations with a whole matrix, shared out by panels of its rows.

use super::int8::{self, GROUP, Rounded, UNIT_GROUPS};
use super::kernels::{Activations, Kernels, PANEL, Panel, Rows};
use super::team::{Lent, Team};
use super::{ACTIVATIONS, Cores};
use crate::graph::Matrix;
use crate::{Result, host};

/// About how many weights, times the rows they meet, are worth handing to another thread.
const TASK_WEIGHTS: usize = 64 * 1024;

const UNIT: usize = UNIT_GROUPS * GROUP;

/// The fewest panels in a task, if they have `weights` each, counted once for each row they meet.
pub(super) fn grain(weights: usize) -> usize {
    TASK_WEIGHTS.div_ceil(weights)
}

/// The numbers from 0 up to `count`, which pick all of so many rows.
pub(super) fn count_to(numbers: &mut Vec<u32>, count: usize) -> &[u32] {
    numbers.extend(numbers.len() as u32..count as u32);
    &numbers[..count]
}

/// Room for [`Activations::rounded`], kept between products.
#[derive(Default)]
pub(super) struct Rounding {
    units: Vec<[Rounded; UNIT_GROUPS]>,
    used: usize,
}

impl Rounding {
    pub fn lend(&mut self, height: usize, length: usize) -> Result<Lent<'_, Rounded>> {
        let used = length.div_ceil(UNIT) * height;
        if used > self.units.len() {
            host::resize(&mut self.units, used, ACTIVATIONS)?;
        }
        self.used = used;
        Ok(Lent::new(self.units[..used].as_flattened_mut()))
    }

    /// Where a row's group of columns from `column` goes.
    pub fn place(height: usize, row: usize, column: usize) -> usize {
        (column / UNIT * height + row) * UNIT_GROUPS + column % UNIT / GROUP
    }

    /// Rounds some `rows` of `values`, no two of them the same.
    pub fn round(
        &mut self,
        team: &mut Team,
        kernels: Kernels,
        values: &[f32],
        length: usize,
        rows: &[u32],
    ) -> Result<()> {
        let height = values.len() / length;
        let groups = self.lend(height, length)?;
        team.for_each_run(rows.len(), grain(4 * length), |run, _| {
            for &row in &rows[run] {
                for (unit, values) in values[row as usize * length..][..length].chunks(UNIT).enumerate() {
                    // SAFETY: each row is in one run, and has places of its own.
                    let groups =
                        unsafe { groups.part(Self::place(height, row as usize, unit * UNIT), UNIT_GROUPS) };
                    int8::round(kernels.instructions, values, groups);
                }
            }
        })
    }

    pub fn of<'a>(&'a self, values: &'a [f32], length: usize) -> Activations<'a> {
        Activations { values, length, rounded: &self.units[..self.used] }
    }
}

impl Cores {
    /// Multiplies each row of `input` by `matrix`. Consecutive products of one input share its rounding, if the
    /// caller keeps `is_rounded` for them.
    pub(super) fn matmul(
        &mut self,
        input: &[f32],
        is_rounded: &mut bool,
        matrix: &Matrix,
        output: &mut [f32],
    ) -> Result<()> {
        let Cores { team, kernels, rounding, counting, .. } = self;
        let (format, length, outputs) = (matrix.format(), matrix.cols(), matrix.rows());
        let rows = count_to(counting, input.len() / length);
        if kernels.rounds_for(format) && !std::mem::replace(is_rounded, true) {
            rounding.round(team, *kernels, input, length, rows)?;
        }
        let (inputs, output) = (rounding.of(input, length), Lent::new(output));
        let (run, pitch, bytes) = (matrix.run(), matrix.tensor.row_bytes(), matrix.tensor.bytes());
        let run_panels = run.div_ceil(PANEL);
        let panel = |index: usize| {
            let offset = index % run_panels * PANEL;
            let first = index / run_panels * run + offset;
            let rows = Rows { format, bytes: &bytes[matrix.tensor_row(first) * pitch..] };
            (first, Panel { rows, count: PANEL.min(run - offset) })
        };
        let (room, grain) = (kernels.workspace(format, length), grain(PANEL * length * rows.len()));
        team.for_each_run(outputs / run * run_panels, grain, |indices, scratch| {
            let Some([workspace, products]) = scratch.carve([room, rows.len() * PANEL]) else { return };
            let mut panels = indices.map(panel).peekable();
            while let Some((first, panel)) = panels.next() {
                let next = panels.peek().map_or(panel, |&(_, next)| next);
                kernels.multiply([panel, next], inputs, rows, workspace, products);
                for (row, products) in products.as_chunks::<PANEL>().0.iter().enumerate() {
                    // SAFETY: each panel is in one run, and has columns of its own.
                    let columns = unsafe { output.part(row * outputs + first, panel.count) };
                    match columns.first_chunk_mut() {
                        Some(whole) => *whole = *products,
                        None => columns.copy_from_slice(&products[..panel.count]),
                    }
                }
            }
        })
    }
}
