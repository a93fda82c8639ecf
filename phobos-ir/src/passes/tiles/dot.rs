//! Matrix products: `mma.sync` on fragments, or outer products by FMA.
//!
//! Both see an operand as the axis that it shares with the sums, by the depth that is summed over,
//! whichever way round it lies in shared memory.

use std::collections::HashMap;
use std::rc::Rc;

use super::plan::{Operand, Product, Unit};
use super::scratch::{MMA_EXTENT, Scratch, Spread};
use super::{Lowering, Tile};
use crate::ir::{Binary, Compare, Inst, Op, Scalar, Unary, Usage, Value};
use crate::layout::{self, COLUMNS, Index, Layout, Linear, ROWS, VECTOR_BYTES};
use crate::layout::{along, contains, coordinate, index, transpose};

/// The side of the matrices that `ldmatrix` loads. One word in each lane holds such a matrix.
pub(super) const MATRIX: u32 = 8;

/// A product by FMA becomes a loop past this many of them in a thread, to spare the instruction cache.
const MAX_UNROLLED: u32 = 2048;

/// An operand of a product by FMA.
#[derive(Clone)]
struct Panel {
    spread: Spread,
    /// What a thread reads for one step, as it lies in memory.
    layout: Rc<Layout>,
    depth_axis: usize,
}

impl Lowering<'_> {
    /// `sums` plus the product.
    pub(super) fn dot(&mut self, product: &Product, sums: Tile) -> Tile {
        let staged = product.operands.map(|operand| match operand {
            Operand::Staged { source, staging, depth_axis } => {
                Some((self.staged[&(source, staging)].clone(), depth_axis))
            }
            Operand::Registers(_) => None,
        });
        self.touch(staged.iter().flatten().map(|(scratch, _)| (scratch.base, Usage::Read)));
        match (product.unit, staged) {
            (Unit::Fma, [Some(a), Some(b)]) => self.dot_by_fma([a, b], sums),
            (Unit::Wgmma, _) => self.dot_by_wgmma(product, sums),
            _ => self.dot_by_mma(product, sums),
        }
    }

    fn dot_by_mma(&mut self, product: &Product, mut sums: Tile) -> Tile {
        let &Product { element, depth, operands: [a, b], .. } = product;
        let layout = sums.layout.clone();
        let in_one_mma = [index(0, 0), index(0, 1), index(MATRIX, 0), index(MATRIX, 1)];
        let corners = layout.registers().filter(|&at| at & in_one_mma[3] == 0 && contains(layout.shape, at));
        let corners: Vec<_> = corners.collect();
        // How deep one `mma.sync` sums, and how far its second word of an operand lies from the first. For TF32 the
        // manual has a lane at depths `t` and `t + 4`. Any order will do that both operands share, so it keeps
        // `2 t` and `2 t + 1`, and one product's sums can be the next one's operand where they are.
        let (step, second) = if element == Scalar::F32 { (MATRIX, 1) } else { (MMA_EXTENT, MATRIX) };
        for first in (0..depth).step_by(MMA_EXTENT as usize) {
            let a = self.fragments(a, element, &layout, ROWS, first);
            let b = self.fragments(b, element, &layout, COLUMNS, first);
            let depths = (first..depth.min(first + MMA_EXTENT)).step_by(step as usize);
            for (k, &corner) in depths.flat_map(|k| corners.iter().map(move |corner| (k, corner))) {
                let [row, column] = [ROWS, COLUMNS].map(|axis| coordinate(corner, axis));
                let a = [(0, 0), (MATRIX, 0), (0, second), (MATRIX, second)]
                    .map(|(i, j)| a[&index(row + i, k + j)]);
                let b = [0, second].map(|j| b[&index(column, k + j)]);
                let places = in_one_mma.map(|offset| corner | offset);
                let results = self.b.mma(element, &a, &b, &places.map(|at| sums.at(at)));
                for (at, result) in
                    places.into_iter().zip(results).filter(|&(at, _)| contains(layout.shape, at))
                {
                    sums.values[layout.register_of(at)] = result;
                }
            }
        }
        sums
    }

    /// This warp's words of an operand, for [`MMA_EXTENT`] steps from depth `k`, each by its first element in lane 0.
    pub(super) fn fragments(
        &mut self,
        operand: Operand,
        element: Scalar,
        sums: &Layout,
        axis: usize,
        k: u32,
    ) -> HashMap<Index, Value> {
        let layout = sums.fragments(axis, MMA_EXTENT);
        let least = if axis == ROWS { MMA_EXTENT } else { MATRIX };
        let layout = Layout::new([layout.shape[ROWS].max(least), MMA_EXTENT], layout.threads);
        if element == Scalar::F32 {
            return self.tf32_fragments(operand, layout, k);
        }
        let matrices = layout.registers().filter(|at| at & 1 == 0);
        match operand {
            Operand::Registers(value) => {
                let (tile, zero) = (self.tile(value), self.b.constant(self.plan.element(value), 0));
                let mut pack = |corner: Index| {
                    let halves = [corner, corner | 1].map(|at| {
                        let value = self.filled(&tile, at, zero);
                        self.b.convert(value, element)
                    });
                    self.b.reinterpret(&halves, Scalar::U32)[0]
                };
                matrices.map(|at| at | index(0, k)).map(|corner| (corner, pack(corner))).collect()
            }
            Operand::Staged { source, staging, depth_axis } => {
                // One load takes up to four matrices, in the order in which `mma.sync` wants their registers.
                let (deeper, next) =
                    (index(0, MATRIX), layout.registers().find(|&at| coordinate(at, ROWS) > 0));
                let steps: Linear = if axis == ROWS { [next, Some(deeper)] } else { [Some(deeper), next] }
                    .into_iter()
                    .flatten()
                    .collect();
                let transposed = depth_axis == ROWS;
                let scratch = self.staged[&(source, staging)].clone();
                let spread = self.spread(&scratch, &layout::matrix_rows(&layout, steps.images(), transposed));
                let mut words = HashMap::new();
                for corner in matrices.filter(|at| at & steps.reach() == 0).map(|at| at | index(0, k)) {
                    let from = self.reach(&spread, if transposed { transpose(corner) } else { corner });
                    let load = Op::LoadMatrix { from: from.place, transposed };
                    let loaded =
                        self.b.emit_many(load, &[from.offset], Scalar::U32, 1 << steps.images().len());
                    words.extend((0..).map(|matrix| corner | steps.apply(matrix)).zip(loaded));
                }
                words
            }
        }
    }

    /// `ldmatrix` cannot transpose words, so these come by ordinary loads.
    fn tf32_fragments(&mut self, operand: Operand, layout: Layout, k: u32) -> HashMap<Index, Value> {
        let places: Vec<Index> = layout.registers().map(|at| at | index(0, k)).collect();
        let values: Vec<Value> = match operand {
            Operand::Registers(value) => {
                let (tile, zero) = (self.tile(value), self.b.constant(Scalar::F32, 0));
                places.iter().map(|&at| self.filled(&tile, at, zero)).collect()
            }
            Operand::Staged { source, staging, depth_axis } => {
                let scratch = self.staged[&(source, staging)].clone();
                let stored = if depth_axis == ROWS { layout.transposed() } else { layout };
                let spread = self.spread(&scratch, &stored.threads);
                let tile = self.read(&spread, stored.into(), along(depth_axis, k));
                if depth_axis == ROWS { tile.transposed().values } else { tile.values }
            }
        };
        places.into_iter().zip(values).map(|(at, value)| (at, self.rounded_to_tf32(value))).collect()
    }

    /// Tensor cores drop the low 13 bits, which would shrink every product. Adding half of the last kept bit
    /// rounds to nearest, as `cvt.rna.tf32.f32` does, but here nothing finite becomes infinite.
    fn rounded_to_tf32(&mut self, value: Value) -> Value {
        const HALF_STEP: u32 = 1 << 12;
        let limit = self.b.constant(Scalar::F32, (f32::INFINITY.to_bits() - HALF_STEP).into());
        let magnitude = self.b.emit(Op::Unary(Unary::Abs), &[value], Scalar::F32);
        let has_room = self.b.compare(Compare::Lt, magnitude, limit);
        let bits = self.b.emit(Op::Bitcast, &[value], Scalar::U32);
        let raised = self.b.binary_int(Binary::Add, bits, HALF_STEP.into());
        self.b.select(has_room, raised, bits)
    }

    fn dot_by_fma(&mut self, operands: [(Scratch, usize); 2], sums: Tile) -> Tile {
        let (first, depth_axis) = &operands[0];
        let (depth, padded) = (first.shape[*depth_axis], first.padded[*depth_axis]);
        let step = (VECTOR_BYTES / first.element.bytes()).min(padded).min(4);
        let panels = [ROWS, COLUMNS].map(|axis| self.panel(&operands[axis], &sums.layout, axis, step));
        let chunk = (MAX_UNROLLED / sums.values.len() as u32).max(step);
        if depth <= chunk {
            return self.outer_products(&panels, sums, depth);
        }

        let element = self.b.ty(sums.values[0]).element;
        let totals: Vec<_> = sums.values.iter().map(|_| self.b.local("sum", element)).collect();
        let set = |this: &mut Self, tile: &Tile| {
            totals.iter().zip(&tile.values).for_each(|(&it, &value)| this.b.set(it, value))
        };
        let get = |this: &mut Self| Tile {
            layout: sums.layout.clone(),
            values: totals.iter().map(|&it| this.b.get(it)).collect(),
        };
        set(self, &sums);
        let (args, round) =
            ([0, depth.div_ceil(chunk), 1].map(|arg| self.int(arg)), self.b.value(Scalar::I32));
        self.b.open();
        let moved = panels.map(|panel| {
            let steps =
                (chunk.ilog2()..padded.ilog2()).map(|bit| along(panel.depth_axis, 1 << bit)).collect();
            Panel { spread: self.shift(&panel.spread, &steps, round), ..panel }
        });
        let before = get(self);
        let after = self.outer_products(&moved, before, chunk);
        set(self, &after);
        let (blocks, op) = (vec![self.b.close()], Op::For { label: self.b.label(), unroll: Some(1) });
        self.b.push(Inst { op, args: args.to_vec(), results: vec![round], blocks, span: self.b.span });
        get(self)
    }

    /// A thread reads `step` deep, for each of its sums' places along `axis`.
    fn panel(
        &mut self,
        (scratch, depth_axis): &(Scratch, usize),
        sums: &Layout,
        axis: usize,
        step: u32,
    ) -> Panel {
        let extent = scratch.padded[1 - depth_axis];
        let layout =
            Layout::new([extent, step], sums.threads.map(|bit| index(coordinate(bit, axis) % extent, 0)));
        let layout = if *depth_axis == ROWS { layout.transposed() } else { layout };
        Panel {
            spread: self.spread(scratch, &layout.threads),
            layout: layout.into(),
            depth_axis: *depth_axis,
        }
    }

    fn outer_products(&mut self, panels: &[Panel; 2], mut sums: Tile, depth: u32) -> Tile {
        let element = self.b.ty(sums.values[0]).element;
        let step = panels[0].layout.shape[panels[0].depth_axis];
        // Down one column and up the next, so that each FMA has a factor of the one before, which the chip keeps.
        let mut order: Vec<_> = sums.layout.registers().enumerate().collect();
        order.sort_by_key(|&(_, at)| transpose(at));
        let columns = order.chunk_by_mut(|a, b| coordinate(a.1, COLUMNS) == coordinate(b.1, COLUMNS));
        columns.skip(1).step_by(2).for_each(<[_]>::reverse);
        for start in (0..depth).step_by(step as usize) {
            let operands = panels.each_ref().map(|Panel { spread, layout, depth_axis }| {
                let tile = self.read(spread, layout.clone(), along(*depth_axis, start));
                let tile = if *depth_axis == ROWS { tile.transposed() } else { tile };
                tile.map(|value| self.b.convert(value, element))
            });
            for k in 0..step.min(depth - start) {
                for &(register, at) in &order {
                    let sum = &mut sums.values[register];
                    let [a, b] =
                        [ROWS, COLUMNS].map(|axis| operands[axis].at(index(coordinate(at, axis), k)));
                    *sum = if element.is_float() {
                        self.b.emit(Op::Fma, &[a, b, *sum], element)
                    } else {
                        let product = self.b.binary(Binary::Mul, a, b);
                        self.b.binary(Binary::Add, *sum, product)
                    };
                }
            }
        }
        sums
    }
}
