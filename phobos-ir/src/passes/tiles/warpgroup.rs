//! Matrix products by `wgmma`, which reads its operands from shared memory while the threads go on.

use std::collections::HashMap;

use super::dot::MATRIX;
use super::plan::{Operand, Product};
use super::scratch::MMA_EXTENT;
use super::{Lowering, Tile};
use crate::ir::{Binary, Context, Local, Major, Op, Scalar, SharedMatrix, Value};
use crate::layout::{COLUMNS, Index, LANE_BITS, Layout, Linear, ROWS, WARPGROUP_BITS, WARPGROUP_ROWS};
use crate::layout::{along, contains, coordinate, index};

/// The most columns of one `wgmma`.
const MAX_COLUMNS: u32 = 256;

/// The sums that one `wgmma` adds to.
struct Piece {
    corner: Index,
    accumulators: Vec<Local>,
}

/// Cuts up this warpgroup's share of the sums, which `registers` hold in `layout`.
fn pieces(layout: &Layout, registers: &[Local]) -> Vec<Piece> {
    let owned = layout.registers().map(|at| coordinate(at, COLUMNS)).max().unwrap_or(0);
    let share = (owned + 1).next_multiple_of(MATRIX).min(layout.shape[COLUMNS]);
    let is_corner = |&at: &Index| {
        contains(layout.shape, at)
            && coordinate(at, ROWS).is_multiple_of(WARPGROUP_ROWS)
            && coordinate(at, COLUMNS).is_multiple_of(MAX_COLUMNS)
    };
    let piece = |corner: Index| {
        let columns = (0..(share - coordinate(corner, COLUMNS)).min(MAX_COLUMNS)).step_by(MATRIX as usize);
        let places = columns.flat_map(|j| [(0, j), (0, j + 1), (MATRIX, j), (MATRIX, j + 1)]);
        let accumulators = places.map(|(i, j)| registers[layout.register_of(corner | index(i, j))]);
        Piece { corner, accumulators: accumulators.collect() }
    };
    layout.registers().filter(is_corner).map(piece).collect()
}

/// The registers that [`Lowering::start_wgmma`] changes. The others lie past the tile's edge.
pub(super) fn accumulators(layout: &Layout, registers: &[Local]) -> Vec<Local> {
    pieces(layout, registers).into_iter().flat_map(|piece| piece.accumulators).collect()
}

impl Lowering<'_> {
    pub(super) fn dot_by_wgmma(&mut self, product: &Product, sums: Tile) -> Tile {
        let from_zero = sums.values.iter().all(|&sum| self.b.kernel.values[sum].constant == Some(0));
        let registers: Vec<_> = sums.values.iter().map(|_| self.b.local("sum", Scalar::F32)).collect();
        registers.iter().zip(&sums.values).for_each(|(&register, &sum)| self.b.set(register, sum));
        self.start_wgmma(product, &sums.layout, &registers, from_zero);
        let accumulators = accumulators(&sums.layout, &registers);
        self.b.effect(Op::WgmmaWait { pending: 0, accumulators }, &[]);
        Tile { values: registers.into_iter().map(|register| self.b.get(register)).collect(), ..sums }
    }

    /// Starts one group of `wgmma`s, which adds the product to `registers`, or else overwrites them.
    pub(super) fn start_wgmma(
        &mut self,
        product: &Product,
        layout: &Layout,
        registers: &[Local],
        overwrite: bool,
    ) {
        let &Product { element, depth, operands: [a, b], .. } = product;
        let pieces = pieces(layout, registers);
        let (mut steps, mut words) = (Vec::new(), Vec::new());
        for k in (0..depth).step_by(MMA_EXTENT as usize) {
            let fragments = match a {
                Operand::Registers(_) => self.fragments(a, element, layout, ROWS, k),
                Operand::Staged { .. } => HashMap::new(),
            };
            for Piece { corner, accumulators } in &pieces {
                let [row, column] = [ROWS, COLUMNS].map(|axis| coordinate(*corner, axis));
                let (a, mut args) = match self.shared_matrix(a, layout, ROWS, [row, k]) {
                    Some((matrix, offset)) => (Some(matrix), vec![offset]),
                    None => {
                        let own = [(0, 0), (MATRIX, 0), (0, MATRIX), (MATRIX, MATRIX)]
                            .map(|(i, j)| fragments[&index(row + i, k + j)]);
                        words.extend(own);
                        (None, own.to_vec())
                    }
                };
                let (b, offset) = self
                    .shared_matrix(b, layout, COLUMNS, [column, k])
                    .expect("the plan stages every second operand");
                args.push(offset);
                args.extend((overwrite && k == 0).then(|| self.truth(false)));
                steps.push((
                    Op::Wgmma { element, a, b, accumulators: accumulators.clone(), alone: false },
                    args,
                ));
            }
        }
        let accumulators = if overwrite { Vec::new() } else { accumulators(layout, registers) };
        self.b.effect(Op::WgmmaFence { accumulators }, &words);
        steps.into_iter().for_each(|(op, args)| self.b.effect(op, &args));
        self.b.effect(Op::WgmmaCommit, &[]);
    }

    /// The part of a staged operand that lies `further` along the sums' `axis` than this warpgroup's first
    /// rows or columns, and `k` deep.
    fn shared_matrix(
        &mut self,
        operand: Operand,
        sums: &Layout,
        axis: usize,
        [further, k]: [u32; 2],
    ) -> Option<(SharedMatrix, Value)> {
        let Operand::Staged { source, staging, depth_axis } = operand else { return None };
        let scratch = self.staged[&(source, staging)].clone();
        let offset_of = |bit: Index| scratch.map.apply(along(1 - depth_axis, coordinate(bit, axis)));
        let by_warp: Linear = (sums.threads.images()[LANE_BITS..].iter().enumerate())
            .map(|(position, &bit)| if position < WARPGROUP_BITS { 0 } else { offset_of(bit) })
            .collect();
        // ptxas keeps a descriptor in uniform registers only if it comes from the warp's number.
        let warp = self.b.context(Context::Warp);
        let own = self.apply(&by_warp, warp);
        let row_bytes = scratch.panel_columns() * scratch.element.bytes();
        let major = match depth_axis {
            COLUMNS => Major::K,
            _ => Major::Mn { panel_bytes: scratch.padded[ROWS] * row_bytes },
        };
        let place = scratch.place(along(1 - depth_axis, further) | along(depth_axis, k));
        Some((SharedMatrix { place, row_bytes, major }, self.b.binary(Binary::Add, scratch.start, own)))
    }
}
