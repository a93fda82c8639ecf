//! Where a view ends. A slice of a view is bounded by that view as well as by the tensor.
//!
//! Subscripts only note the bounds. They become masks when a tile is loaded or stored, and checks for the
//! simulator when lane code is, so lane code pays nothing for them on a card.

use super::Elaborator;
use super::views::{Axis, View};
use crate::GridSize;
use crate::ir::{Binary, Compare, Context, Op, Scalar, Value};

/// The part of an axis that a tile may touch.
pub(super) struct Clipped {
    /// Its first element's position in the tensor.
    pub first: Value,
    /// The same axis, as if the tensor were that part alone.
    pub axis: Axis,
}

impl Elaborator<'_, '_> {
    /// An index, or the start of a slice, as an `i32`. One that does not fit lies before every tensor.
    pub(super) fn position(&mut self, index: Value) -> Value {
        let (element, narrow) = (self.ir.ty(index).element, self.ir.convert(index, Scalar::I32));
        let fits = match element {
            Scalar::I64 => {
                let widened = self.ir.convert(narrow, element);
                self.ir.compare(Compare::Eq, widened, index)
            }
            Scalar::U32 | Scalar::U64 => {
                let most = self.ir.int(element, i32::MAX.into());
                self.ir.compare(Compare::Le, index, most)
            }
            _ => return narrow,
        };
        // This keeps what is known of the alignment, which the largest `i32` would lose.
        let outside = self.ir.int(Scalar::I32, i32::MIN.into());
        self.ir.select(fits, narrow, outside)
    }

    /// The `i32` nearest to an integer.
    pub(super) fn saturated(&mut self, mut number: Value) -> Value {
        let (least, most) = self.ir.ty(number).element.limits();
        if most > i32::MAX.into() {
            number = self.ir.binary_int(Binary::Min, number, i32::MAX.into());
        }
        if least < i32::MIN.into() {
            number = self.ir.binary_int(Binary::Max, number, i32::MIN.into());
        }
        self.ir.convert(number, Scalar::I32)
    }

    pub(super) fn are_equal(&self, a: Value, b: Value) -> bool {
        a == b || self.ir.known(a).is_some_and(|a| self.ir.known(b) == Some(a))
    }

    fn spans_tensor(&self, axis: &Axis) -> bool {
        self.ir.known(axis.start) == Some(0) && self.are_equal(axis.length, axis.limit)
    }

    /// Whether an axis has all of the tensor's, and no enclosing view cuts it short.
    pub(super) fn is_whole(&self, axis: &Axis) -> bool {
        self.spans_tensor(axis) && axis.enclosing.is_empty()
    }

    /// `axis[first :+ length]`
    pub(super) fn slice_axis(&mut self, axis: &Axis, first: Value, length: Value) -> Axis {
        let is_contained = match [first, length, axis.length].map(|value| self.ir.known(value)) {
            [Some(first), Some(length), Some(outer)] => first >= 0 && first + length <= outer,
            [first, ..] => first == Some(0) && length == axis.length,
        };
        let mut slice =
            Axis { start: self.ir.binary(Binary::Add, axis.start, first), length, ..axis.clone() };
        if !is_contained && !self.spans_tensor(axis) {
            slice.enclosing.push([axis.start, axis.length]);
        }
        slice
    }

    /// The axes that an index has removed, as slices of one element.
    pub(super) fn indexed_axes(&mut self, view: &View) -> Vec<Axis> {
        let one = self.ir.int(Scalar::I32, 1);
        view.indexed.iter().map(|(axis, index)| self.slice_axis(axis, *index, one)).collect()
    }

    /// Cuts an axis down to what lies in both the tensor and the enclosing views.
    pub(super) fn clip(&mut self, axis: &Axis) -> Clipped {
        // A size that `as` states at run time may be negative.
        let is_size = self.ir.known(axis.limit).is_some_and(|limit| limit >= 0)
            || matches!(self.ir.origin(axis.limit), Some((Op::Extent(_), _)));
        if is_size && axis.enclosing.is_empty() {
            return Clipped { first: self.ir.int(Scalar::I32, 0), axis: axis.clone() };
        }
        let (mut first, mut end) = (self.ir.int(Scalar::I64, 0), self.ir.convert(axis.limit, Scalar::I64));
        for bounds in &axis.enclosing {
            let [start, length] = bounds.map(|value| self.ir.convert(value, Scalar::I64));
            let view_end = self.ir.binary(Binary::Add, start, length);
            (first, end) =
                (self.ir.binary(Binary::Max, first, start), self.ir.binary(Binary::Min, end, view_end));
        }
        let count = self.ir.binary(Binary::Sub, end, first);
        let count = self.ir.binary_int(Binary::Max, count, 0);
        let [first, limit] = [first, count].map(|value| self.ir.convert(value, Scalar::I32));
        let start = self.ir.binary(Binary::Sub, axis.start, first);
        Clipped { first, axis: Axis { start, limit, enclosing: Vec::new(), ..*axis } }
    }

    /// Whether all the indices that led to a view lie inside their axes.
    pub(super) fn indices_are_inside(&mut self, view: &View) -> Value {
        let mut all = self.ir.constant(Scalar::Bool, 1);
        for axis in self.indexed_axes(view) {
            let axis = self.clip(&axis).axis;
            if !self.stays_inside(&axis) && !self.is_block_of(axis.start, axis.limit) {
                let [start, limit] =
                    [axis.start, axis.limit].map(|value| self.ir.convert(value, Scalar::U32));
                let inside = self.ir.compare(Compare::Lt, start, limit);
                all = self.ir.binary(Binary::And, all, inside);
            }
        }
        all
    }

    /// Whether `index` is the block's, along an axis where `@grid` has `limit` blocks.
    fn is_block_of(&self, index: Value, limit: Value) -> bool {
        match (self.ir.origin(index), self.ir.origin(limit), &self.ir.kernel.contract.grid) {
            (Some((&Op::Context(Context::Block(axis)), _)), Some((&Op::Extent(extent), _)), Some(grid)) => {
                grid[axis] == GridSize::Extent(extent)
            }
            _ => false,
        }
    }

    /// Whether constants or `@aligned` say that a clipped axis does not cross its edge.
    pub(super) fn stays_inside(&self, axis: &Axis) -> bool {
        let length = self.ir.known(axis.length).unwrap_or(1);
        if let (Some(start), Some(limit)) = (self.ir.known(axis.start), self.ir.known(axis.limit)) {
            return start >= 0 && start + length <= limit;
        }
        let Some((&Op::Extent(extent), _)) = self.ir.origin(axis.limit) else { return false };
        let promised = i128::from(self.ir.kernel.contract.extents[extent].multiple_of);
        let on_boundary = length.count_ones() == 1
            && u32::from(self.ir.kernel.values[axis.start].zero_bits) >= length.trailing_zeros();
        promised > 1 && length > 1 && promised % length == 0 && on_boundary
    }

    /// Has the simulator check that lane code's access to a view stays in the views that enclose it.
    pub(super) fn check_bounds(&mut self, view: &View) {
        let mut axes = view.axes.clone();
        for (axis, index) in &view.indexed {
            if !self.is_whole(axis) {
                let one = self.ir.int(Scalar::I32, 1);
                axes.push(self.slice_axis(axis, *index, one));
            }
        }
        for axis in axes {
            for [start, length] in axis.enclosing {
                self.ir.effect(Op::CheckBounds, &[axis.start, axis.length, start, length]);
            }
        }
    }
}
