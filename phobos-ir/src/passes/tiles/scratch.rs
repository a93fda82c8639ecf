//! Tiles that the compiler puts in shared memory: to change their layout, or as operands of a `dot`.

use std::rc::Rc;

use super::emit::runs;
use super::plan::{Staging, Unit};
use super::{Lowering, Tile};
use crate::ir::{Access, Address, Base, Binary, Op, Place, Scalar, Shape, Unary, Usage, Value};
use crate::layout::{self, BANK_BYTES, COLUMNS, Index, Layout, Linear, ROWS, VECTOR_BYTES};

/// The rows of one `mma.sync`, and its depth.
pub(super) const MMA_EXTENT: u32 = 16;

/// The hardware swizzles by address, in a pattern that repeats after this many bytes.
const SWIZZLE_BYTES: u32 = 8 * BANK_BYTES;

/// A swizzled matrix in shared memory.
#[derive(Clone)]
pub(super) struct Scratch {
    pub base: Base,
    pub element: Scalar,
    /// The tile's shape, and the powers of two that there is room for.
    pub shape: Shape,
    pub padded: Shape,
    /// From an element to its byte offset.
    pub map: Rc<Linear>,
    /// The matrix's offset in its buffer, which may hold several.
    pub start: Value,
}

impl Scratch {
    pub fn bytes(&self) -> u32 {
        self.padded[ROWS] * self.padded[COLUMNS] * self.element.bytes()
    }

    /// The width of the panels of an operand of `wgmma`.
    pub fn panel_columns(&self) -> u32 {
        layout::panel_columns(self.padded, self.element.bytes())
    }

    /// Where an element is, in the matrix that starts the buffer.
    pub fn place(&self, index: Index) -> Place {
        Place { base: self.base, displacement: self.map.apply(index) as i64 }
    }

    fn width(&self, layout: &Layout) -> u32 {
        layout.run().min(VECTOR_BYTES / self.element.bytes())
    }
}

/// Where in a [`Scratch`] each thread starts.
#[derive(Clone)]
pub(super) struct Spread {
    scratch: Scratch,
    offset: Value,
    /// The bits of `offset` that may be set.
    bits: u64,
}

impl Lowering<'_> {
    /// A new buffer with room for `slots` matrices, arranged for `unit` to read.
    fn scratch(&mut self, name: &str, element: Scalar, shape: Shape, unit: Unit, slots: u32) -> Scratch {
        let least = if unit == Unit::Fma { 1 } else { MMA_EXTENT };
        let padded = shape.map(|extent| extent.next_power_of_two().max(least));
        let bytes = padded[ROWS] * padded[COLUMNS] * element.bytes();
        let (map, alignment) = match unit {
            Unit::Wgmma => (layout::panelled(padded, element.bytes()), SWIZZLE_BYTES),
            _ => (layout::swizzled(padded, element.bytes()), BANK_BYTES),
        };
        let base = Base::Shared(self.b.shared(name, bytes * slots, bytes.clamp(VECTOR_BYTES, alignment)));
        Scratch { base, element, shape, padded, map: map.into(), start: self.int(0) }
    }

    pub(super) fn operand_scratch(&mut self, shape: Shape, staging: Staging, slots: u32) -> Scratch {
        let shape = if staging.turned { [shape[COLUMNS], shape[ROWS]] } else { shape };
        let mut scratch = self.scratch("operand", staging.element, shape, staging.unit, slots);
        if staging.by_rows {
            scratch.map = layout::by_rows(scratch.padded, staging.element.bytes(), staging.turned).into();
        }
        scratch
    }

    /// One of the matrices in `ring`'s buffer.
    pub(super) fn slot(&mut self, ring: &Scratch, slot: Value) -> Scratch {
        Scratch { start: self.b.binary_int(Binary::Mul, slot, ring.bytes().into()), ..ring.clone() }
    }

    /// The same tile in another layout.
    pub(super) fn convert_layout(&mut self, tile: Tile, layout: &Rc<Layout>) -> Tile {
        if tile.layout == *layout {
            return tile;
        }
        let scratch = self.scratch("exchange", self.b.ty(tile.values[0]).element, layout.shape, Unit::Fma, 1);
        self.touch([(scratch.base, Usage::Fill)]);
        self.write(&scratch, &tile);
        self.touch([(scratch.base, Usage::Read)]);
        let spread = self.spread(&scratch, &layout.threads);
        self.read(&spread, layout.clone(), 0)
    }

    /// Puts a tile in shared memory for the products that use it.
    pub(super) fn stage(&mut self, tile: &Tile, staging: Staging) -> Scratch {
        let scratch = self.operand_scratch(tile.layout.shape, staging, 1);
        self.touch([(scratch.base, Usage::Fill)]);
        self.clear_padding(&scratch);
        self.write_operand(&scratch, tile, staging);
        if staging.unit == Unit::Wgmma {
            self.b.effect(Op::FenceAsync, &[]);
        }
        scratch
    }

    pub(super) fn write_operand(&mut self, to: &Scratch, tile: &Tile, staging: Staging) {
        let converted = self.converted(tile, staging);
        self.write(to, &if staging.turned { converted.transposed() } else { converted });
    }

    pub(super) fn converted(&mut self, tile: &Tile, staging: Staging) -> Tile {
        tile.map(|value| {
            let value = self.b.convert(value, staging.through);
            self.b.convert(value, staging.element)
        })
    }

    /// Zeroes what lies past the tile's edge, so that a product can read it without masks.
    pub(super) fn clear_padding(&mut self, scratch: &Scratch) {
        if scratch.shape == scratch.padded {
            return;
        }
        let run = (VECTOR_BYTES / scratch.element.bytes()).min(1 << scratch.shape[COLUMNS].trailing_zeros());
        let layout = Layout::blocked(scratch.padded, self.plan.warp_bits, run, ROWS);
        let width = layout.run().min(run);
        let zeros = vec![self.b.constant(scratch.element, 0); width as usize];
        let (owner, spread) = (self.is_owner(&layout), self.spread(scratch, &layout.threads));
        self.when(owner, |this| {
            for (_, index) in runs(&layout, width) {
                let (address, within) =
                    (this.reach(&spread, index), this.is_within(&layout, index, scratch.shape));
                let past = this.b.emit(Op::Unary(Unary::Not), &[within], Scalar::Bool);
                this.when(past, |this| {
                    this.b.store(address, &zeros, width * scratch.element.bytes(), Access::Plain)
                });
            }
        });
    }

    fn write(&mut self, to: &Scratch, tile: &Tile) {
        let owner = self.is_owner(&tile.layout);
        self.when(owner, |this| this.write_runs(to, tile));
    }

    /// The part of a write that each owner runs.
    pub(super) fn write_runs(&mut self, to: &Scratch, Tile { layout, values }: &Tile) {
        let (spread, width) = (self.spread(to, &layout.threads), to.width(layout));
        for (register, index) in runs(layout, width) {
            let (address, within) = (self.reach(&spread, index), self.is_within(layout, index, layout.shape));
            let (values, bytes) = (&values[register..][..width as usize], width * to.element.bytes());
            self.when(within, |this| this.b.store(address, values, bytes, Access::Plain));
        }
    }

    /// Reads the part of the matrix that starts at `corner`, which is a multiple of the layout's shape.
    pub(super) fn read(&mut self, from: &Spread, layout: Rc<Layout>, corner: Index) -> Tile {
        let (element, width) = (from.scratch.element, from.scratch.width(&layout));
        let mut values = Vec::new();
        for (_, index) in runs(&layout, width) {
            let (address, within) =
                (self.reach(from, corner | index), self.is_within(&layout, index, layout.shape));
            let load = |this: &mut Self| {
                this.b.load(address, element, width as usize, width * element.bytes(), Access::Plain)
            };
            values.extend(self.or_zeros(within, (element, width as usize), load));
        }
        Tile { layout, values }
    }

    /// Starts each thread at the element that `threads` gives it.
    pub(super) fn spread(&mut self, scratch: &Scratch, threads: &Linear) -> Spread {
        let offsets = scratch.map.compose(threads);
        Spread { scratch: scratch.clone(), offset: self.apply_to_thread(&offsets), bits: offsets.reach() }
    }

    /// Moves every thread on by the element that `steps` gives for `count`.
    pub(super) fn shift(&mut self, spread: &Spread, steps: &Linear, count: Value) -> Spread {
        let offsets = spread.scratch.map.compose(steps);
        let further = self.apply(&offsets, count);
        let offset = self.b.binary(Binary::Xor, spread.offset, further);
        Spread { offset, bits: spread.bits | offsets.reach(), scratch: spread.scratch.clone() }
    }

    /// The address of the element that lies `index` from each thread's start. Where XOR meets no set bit
    /// it is a sum, and so a displacement, which costs no instruction.
    pub(super) fn reach(&mut self, Spread { scratch, offset, bits }: &Spread, index: Index) -> Address {
        let further = scratch.map.apply(index);
        let offset = self.b.binary_int(Binary::Xor, *offset, (further & bits) as i64);
        let place = Place { base: scratch.base, displacement: (further & !bits) as i64 };
        Address { place, offset: self.b.binary(Binary::Add, offset, scratch.start) }
    }
}
