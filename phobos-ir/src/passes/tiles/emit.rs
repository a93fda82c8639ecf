//! The small pieces of code from which every lowering is built.

use std::collections::BTreeMap;

use super::{Lowering, Tile};
use crate::ir::{Base, Binary, Compare, Context, Footprint, Op, Scalar, Shape, Usage, Value};
use crate::layout::{COLUMNS, Index, Layout, Linear, ROWS, contains, coordinate};

impl Lowering<'_> {
    pub(super) fn int(&mut self, value: impl Into<i64>) -> Value {
        self.b.int(Scalar::I32, value.into())
    }

    pub(super) fn truth(&mut self, value: bool) -> Value {
        self.b.constant(Scalar::Bool, value.into())
    }

    /// `map` applied to an `i32`, with one mask and shift for all the bits that move equally far.
    pub(super) fn apply(&mut self, map: &Linear, input: Value) -> Value {
        let mut masks = BTreeMap::<i64, i64>::new();
        for (from, image) in (0..).zip(map.images()) {
            for to in (0..32).filter(|to| image >> to & 1 == 1) {
                *masks.entry(to - from).or_default() |= 1 << from;
            }
        }
        masks.into_iter().fold(self.int(0), |sum, (distance, mask)| {
            let bits = self.b.binary_int(Binary::And, input, mask);
            let moved =
                self.b.binary_int(if distance < 0 { Binary::Shr } else { Binary::Shl }, bits, distance.abs());
            self.b.binary(Binary::Xor, sum, moved)
        })
    }

    pub(super) fn apply_to_thread(&mut self, map: &Linear) -> Value {
        let thread = self.b.context(Context::Thread);
        self.apply(map, thread)
    }

    /// The row and column of this thread's first register.
    pub(super) fn position(&mut self, layout: &Layout) -> [Value; 2] {
        [ROWS, COLUMNS]
            .map(|axis| self.apply_to_thread(&layout.threads.map(|bit| coordinate(bit, axis).into())))
    }

    /// Whether this thread's register at `index` lies within `shape`.
    pub(super) fn is_within(&mut self, layout: &Layout, index: Index, shape: Shape) -> Value {
        let mut within = self.truth(contains(shape, index));
        for axis in [ROWS, COLUMNS] {
            if contains(shape, index) && coordinate(index | layout.threads.reach(), axis) >= shape[axis] {
                let (position, room) =
                    (self.position(layout)[axis], self.int(shape[axis] - coordinate(index, axis)));
                let fits = self.b.compare(Compare::Lt, position, room);
                within = self.b.binary(Binary::And, within, fits);
            }
        }
        within
    }

    /// A tile's register, or `filler` where that lies past the tile's edge.
    pub(super) fn filled(&mut self, tile: &Tile, index: Index, filler: Value) -> Value {
        let within = self.is_within(&tile.layout, index, tile.layout.shape);
        self.b.select(within, tile.at(index), filler)
    }

    /// Whether this thread is the first of those that hold the same elements. Only that one writes them.
    pub(super) fn is_owner(&mut self, layout: &Layout) -> Value {
        let copies = (self.b.kernel.contract.threads.next_power_of_two() - 1) & !layout.distinct_bits();
        let (thread, zero) = (self.b.context(Context::Thread), self.int(0));
        let copy = self.b.binary_int(Binary::And, thread, copies.into());
        self.b.compare(Compare::Eq, copy, zero)
    }

    pub(super) fn when(&mut self, condition: Value, then: impl FnOnce(&mut Self)) {
        self.branch(condition, then, |_| {});
    }

    pub(super) fn branch(
        &mut self,
        condition: Value,
        yes: impl FnOnce(&mut Self),
        no: impl FnOnce(&mut Self),
    ) {
        let yes = |this: &mut Self| {
            yes(this);
            Vec::new()
        };
        let no = |this: &mut Self| {
            no(this);
            Vec::new()
        };
        self.choose(condition, yes, no);
    }

    /// The values of one branch or the other, which must be alike and all of one type.
    pub(super) fn choose(
        &mut self,
        condition: Value,
        yes: impl FnOnce(&mut Self) -> Vec<Value>,
        no: impl FnOnce(&mut Self) -> Vec<Value>,
    ) -> Vec<Value> {
        match self.b.known(condition) {
            Some(0) => return no(self),
            Some(_) => return yes(self),
            None => {}
        }
        self.b.open();
        let values = yes(self);
        let element = values.first().map_or(Scalar::U32, |&first| self.b.ty(first).element);
        // Narrow values stay in whole words, as they were loaded, so that nothing waits for the load here.
        let packs = element != Scalar::Bool
            && element.bytes() < 4
            && (values.len() as u32 * element.bytes()).is_multiple_of(4);
        let carrier = if packs { Scalar::U32 } else { element };
        let words = self.b.reinterpret(&values, carrier);
        let locals: Vec<_> = words.iter().map(|_| self.b.local("chosen", carrier)).collect();
        locals.iter().zip(words).for_each(|(&local, word)| self.b.set(local, word));
        let yes = self.b.close();

        self.b.open();
        let values = no(self);
        let words = self.b.reinterpret(&values, carrier);
        locals.iter().zip(words).for_each(|(&local, word)| self.b.set(local, word));
        let no = self.b.close();

        self.b.structured(Op::If, &[condition], vec![yes, no]);
        let words: Vec<_> = locals.into_iter().map(|local| self.b.get(local)).collect();
        self.b.reinterpret(&words, element)
    }

    /// `count` values from `read`, or zeros if not `condition`.
    pub(super) fn or_zeros(
        &mut self,
        condition: Value,
        (element, count): (Scalar, usize),
        read: impl FnOnce(&mut Self) -> Vec<Value>,
    ) -> Vec<Value> {
        self.choose(condition, read, |this| vec![this.b.constant(element, 0); count])
    }

    /// Tells the barrier analysis of the accesses that follow, up to the next `Touch`.
    pub(super) fn touch(&mut self, uses: impl IntoIterator<Item = (Base, Usage)>) {
        let uses =
            uses.into_iter().map(|(base, usage)| Footprint { base, usage, managed: true, pattern: None });
        self.b.effect(Op::Touch(uses.collect()), &[]);
    }
}

/// A layout's registers in runs of `width`: the first register of each, with its index.
pub(super) fn runs(layout: &Layout, width: u32) -> impl Iterator<Item = (usize, Index)> + '_ {
    layout.registers().enumerate().step_by(width as usize)
}
