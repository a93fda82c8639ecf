//! Walks the kernel, copies its lane code, and lowers the tile ops that only move or map registers.

use std::rc::Rc;

use super::plan::sliced;
use super::window::Window;
use super::{Lowering, Tile};
use crate::ir::{Binary, Block, Inst, Local, Op, Scalar, Usage, Value};
use crate::layout::{COLUMNS, Layout, ROWS, coordinate};

impl<'k> Lowering<'k> {
    pub(super) fn block(&mut self, block: &'k [Inst]) {
        block.iter().for_each(|inst| self.inst(inst));
    }

    pub(super) fn inst(&mut self, inst: &'k Inst) {
        self.b.span = inst.span;
        if super::size::check_values(self.b.kernel).is_err() {
            // Nothing more is lowered, and the pass refuses the kernel.
        } else if self.b.kernel.handles_tiles(inst) {
            if self.plan.is_needed(inst) {
                self.tile_inst(inst);
            }
        } else if !self.try_pipeline(inst) {
            let blocks = inst.blocks.iter().map(|inner| {
                self.b.open();
                self.block(inner);
                self.b.close()
            });
            let blocks = blocks.collect();
            self.copy(inst, blocks);
        }
    }

    /// Appends an instruction of lane code, with these blocks for its own.
    pub(super) fn copy(&mut self, inst: &Inst, blocks: Vec<Block>) {
        let args = self.scalar_args(inst);
        self.b.push(Inst {
            op: inst.op.clone(),
            args,
            results: inst.results.clone(),
            blocks,
            span: inst.span,
        });
    }

    pub(super) fn scalar(&self, value: Value) -> Value {
        *self.scalars.get(&value).unwrap_or(&value)
    }

    pub(super) fn scalar_args(&self, inst: &Inst) -> Vec<Value> {
        inst.args.iter().map(|&arg| self.scalar(arg)).collect()
    }

    /// A tile in the layout that the plan gave it.
    pub(super) fn tile(&mut self, value: Value) -> Tile {
        self.tile_in(value, &self.plan.layout(value))
    }

    pub(super) fn tile_in(&mut self, value: Value, layout: &Rc<Layout>) -> Tile {
        match self.plan.recipe(value) {
            Some(inst) => self.compute(inst, layout).swap_remove(0),
            None => self.convert_layout(self.tiles[&value].clone(), layout),
        }
    }

    fn tile_inst(&mut self, inst: &Inst) {
        match (&inst.op, &inst.results[..]) {
            (&Op::Set(local), _) => self.set(local, inst.args[0]),
            (&Op::TileStore(view), _) => {
                let value = inst.args[inst.args.len() - 1];
                let window = Window::new(view, &self.scalar_args(inst), self.plan.element(value));
                self.store_value(window, value, Usage::Write);
            }
            (Op::TileScalar, &[result]) => {
                let everywhere = sliced(&self.plan.layout(inst.args[0]), [true; 2]).into();
                let scalar = self.tile_in(inst.args[0], &everywhere).values[0];
                self.scalars.insert(result, scalar);
            }
            (_, results) => {
                if self.plan.recipe(results[0]).is_none() {
                    let tiles = self.compute(inst, &self.plan.layout(results[0]));
                    self.tiles.extend(results.iter().copied().zip(tiles));
                }
                // Staged here and not at the `dot`, so that a loop around that does not repeat it.
                for &result in results {
                    for &staging in self.plan.stagings(result) {
                        let tile = self.tile(result);
                        let scratch = self.stage(&tile, staging);
                        self.staged.insert((result, staging), scratch);
                    }
                }
            }
        }
    }

    /// An instruction's results, in `layout`.
    fn compute(&mut self, inst: &Inst, layout: &Rc<Layout>) -> Vec<Tile> {
        let (args, element) = (&inst.args, self.plan.element(inst.results[0]));
        let tile = match inst.op {
            Op::TileLoad(view) => {
                self.load_value(Window::new(view, &self.scalar_args(inst), element), layout)
            }
            Op::Get(local) => match self.home(local) {
                Some(window) => self.load_value(window, layout),
                None => {
                    let values = self.registers(local).into_iter().map(|register| self.b.get(register));
                    Tile { layout: layout.clone(), values: values.collect() }
                }
            },
            Op::Broadcast if self.b.ty(args[0]).shape.is_none() => {
                Tile::from_fn(layout.clone(), |_| self.scalar(args[0]))
            }
            Op::Broadcast => {
                let cut = [ROWS, COLUMNS].map(|axis| self.plan.shape(args[0])[axis] != layout.shape[axis]);
                let source = self.tile_in(args[0], &sliced(layout, cut).into());
                Tile::from_fn(layout.clone(), |index| source.at(index))
            }
            Op::Transpose => self.tile_in(args[0], &layout.transposed().into()).transposed(),
            Op::Iota(axis) => {
                let first = self.position(layout)[axis];
                Tile::from_fn(layout.clone(), |index| {
                    self.b.binary_int(Binary::Add, first, coordinate(index, axis).into())
                })
            }
            Op::Reduce(how, axis) => {
                let source = self.tile(args[0]);
                let reduced = self.reduce(&source, how, axis);
                self.convert_layout(reduced, layout)
            }
            Op::Dot { .. } => {
                let sums = self.tile_in(args[2], layout);
                self.dot(&self.plan.products[&inst.results[0]], sums)
            }
            _ => return self.elementwise(inst, layout),
        };
        vec![tile]
    }

    fn elementwise(&mut self, inst: &Inst, layout: &Rc<Layout>) -> Vec<Tile> {
        let operands: Vec<_> = inst.args.iter().map(|&arg| self.tile_in(arg, layout)).collect();
        let mut results = vec![Tile { layout: layout.clone(), values: Vec::new() }; inst.results.len()];
        for register in 0..layout.registers().len() {
            let args: Vec<_> = operands.iter().map(|operand| operand.values[register]).collect();
            let values = self.repeat(inst, &args);
            results.iter_mut().zip(values).for_each(|(result, value)| result.values.push(value));
        }
        results
    }

    /// Emits an instruction's op on other args, which are scalars.
    pub(super) fn repeat(&mut self, inst: &Inst, args: &[Value]) -> Vec<Value> {
        let element = self.plan.element(inst.results[0]);
        match inst.results.len() {
            1 => vec![self.b.emit(inst.op.clone(), args, element)],
            count => self.b.emit_many(inst.op.clone(), args, element, count),
        }
    }

    fn load_value(&mut self, window: Window, layout: &Rc<Layout>) -> Tile {
        self.touch_window(window, layout, Usage::Read);
        self.load(window, layout.clone())
    }

    fn store_value(&mut self, window: Window, value: Value, usage: Usage) {
        let mut tile = self.tile(value);
        if self.plan.holds_broad_sums(value) {
            // A wide store would pin each sum to the bank of registers that one of its factors is in, which costs
            // the loop a tenth of its speed. Adding -0 frees them, and changes no value, so LLVM must not see it.
            let zero = self.b.float(Scalar::F32, -0.0);
            let zero = self.b.emit(Op::Opaque, &[zero], Scalar::F32);
            tile = tile.map(|sum| self.b.binary(Binary::Add, sum, zero));
        }
        // A row of a 16-bit fragment is half a sector of global memory.
        if self.plan.element(value).bytes() == 2 && usage == Usage::Write {
            tile = self.lengthen_runs(tile);
        }
        self.touch_window(window, &tile.layout, usage);
        self.store(window, &tile);
    }

    fn set(&mut self, local: Local, value: Value) {
        if let Some(window) = self.home(local) {
            return self.store_value(window, value, Usage::Fill);
        }
        let tile = self.tile_in(value, &self.plan.local_layout(local));
        self.registers(local)
            .into_iter()
            .zip(tile.values)
            .for_each(|(register, value)| self.b.set(register, value));
    }

    /// The scalar locals that hold this thread's share of a tile variable.
    pub(super) fn registers(&mut self, local: Local) -> Vec<Local> {
        let Self { b, plan, locals, .. } = self;
        let create = || {
            let info = b.kernel.locals[local].clone();
            plan.local_layout(local).registers().map(|_| b.local(&info.name, info.ty.element)).collect()
        };
        locals.entry(local).or_insert_with(create).clone()
    }
}
