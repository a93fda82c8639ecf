//! Tile loads, stores and builtins.

use super::types::widens;
use super::value::Val;
use super::views::{Axis, View};
use super::{Elaborator, Result};
use crate::GridSize;
use crate::ir::{Binary, Compare, Context, Op, Scalar, Shape, TileView, Type, Value};

impl<'p> Elaborator<'p, '_> {
    /// A view as the op, args and type of a tile access.
    fn tile_window(&mut self, view: &View) -> Result<(TileView, Vec<Value>, Type)> {
        let ty = self.tile_type(view.element, &self.known_lengths(view)?)?;
        let (zero, one) = (self.ir.int(Scalar::I32, 0), self.ir.int(Scalar::I32, 1));
        let stride = self.ir.int(view.origin.place.base.offset_type(), 0);
        let only_row = Axis { stride, start: zero, length: one, limit: one };
        let (mut rows, columns) =
            (if view.axes.len() == 2 { view.axes[0] } else { only_row }, view.axes[view.axes.len() - 1]);
        let mut masked = [rows, columns].map(|axis| !self.stays_inside(axis));
        // Where an index is outside the tensor, the matrix has no rows.
        for &(axis, index) in &view.indexed {
            let start = self.ir.binary(Binary::Add, axis.start, index);
            if !self.stays_inside(Axis { start, length: one, ..axis }) && !self.is_block_of(start, axis.limit)
            {
                let [start, limit] = [start, axis.limit].map(|value| self.ir.convert(value, Scalar::U32));
                let inside = self.ir.compare(Compare::Lt, start, limit);
                (rows.limit, masked[0]) = (self.ir.select(inside, rows.limit, zero), true);
            }
        }
        let args = vec![
            view.origin.offset,
            rows.stride,
            columns.stride,
            rows.start,
            columns.start,
            rows.limit,
            columns.limit,
        ];
        Ok((TileView { place: view.origin.place, masked }, args, ty))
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

    /// Whether constants or `@aligned` say that a window does not cross the tensor's edge.
    fn stays_inside(&self, axis: Axis) -> bool {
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

    pub(super) fn load_tile(&mut self, view: &View) -> Result<Value> {
        let (window, args, ty) = self.tile_window(view)?;
        Ok(self.ir.emit(Op::TileLoad(window), &args, ty))
    }

    pub(super) fn store_tile(&mut self, view: &View, value: &Val<'p>) -> Result<()> {
        if view.axes.is_empty() {
            return self.mismatch(&format!("`{}`", view.element), value);
        }
        let (window, mut args, ty) = self.tile_window(view)?;
        let value =
            if let Val::View(source) = value { Val::Run(self.load_tile(source)?) } else { value.clone() };
        let mut value = self.narrowed(&value, view.element)?;
        // A column, such as `rowsum` gives, may be stored to a slice with one axis.
        if let (1, &Val::Run(tile), Some([1, length])) = (view.axes.len(), &value, ty.shape)
            && self.ir.ty(tile).shape == Some([length, 1])
        {
            value = self.transpose(&value)?;
        }
        args.push(self.coerce_run(&value, ty)?);
        self.ir.effect(Op::TileStore(window), &args);
        Ok(())
    }

    fn tile(&mut self, value: &Val<'p>) -> Result<(Value, Shape)> {
        let tile = match value {
            Val::View(view) => self.load_tile(view)?,
            &Val::Run(tile) => tile,
            _ => return self.mismatch("a tile", value),
        };
        self.ir.ty(tile).shape.map_or_else(|| self.mismatch("a tile", value), |shape| Ok((tile, shape)))
    }

    pub(super) fn transpose(&mut self, value: &Val<'p>) -> Result<Val<'p>> {
        let (tile, [rows, columns]) = self.tile(value)?;
        Ok(Val::Run(self.ir.emit(
            Op::Transpose,
            &[tile],
            Type::tile(self.ir.ty(tile).element, [columns, rows]),
        )))
    }

    /// Reduces a tile along each of `axes`.
    pub(super) fn reduce_tile(&mut self, op: Binary, value: &Val<'p>, axes: &[usize]) -> Result<Value> {
        let (mut tile, mut shape) = self.tile(value)?;
        let element = self.ir.ty(tile).element;
        if element == Scalar::Bool {
            return self.fail("a tile of `bool` cannot be reduced; cast it first");
        }
        for &axis in axes {
            if std::mem::replace(&mut shape[axis], 1) > 1 {
                tile = self.ir.emit(Op::Reduce(op, axis), &[tile], Type::tile(element, shape));
            }
        }
        Ok(tile)
    }

    /// Running sums along a thread's vector, a slice with one axis, or an axis of a tile.
    pub(super) fn cumsum(&mut self, values: &Val<'p>, axis: usize) -> Result<Val<'p>> {
        let across = axis == 1 || matches!(values, Val::View(view) if view.axes.len() == 1);
        let mut values = self.operand(values)?;
        if axis == 0 && matches!(values, Val::Vec(_)) {
            return self.call_prelude("cumsum_of_vector", &[values]);
        }
        if across {
            values = self.transpose(&values)?;
        }
        let (tile, _) = self.tile(&values)?;
        let element = self.ir.ty(tile).element;
        let wide = self.ir.convert(tile, if widens(element, Scalar::F32) { Scalar::F32 } else { element });
        let sums = self.call_prelude("cumsum_of_tile", &[Val::Run(wide)])?;
        let sums = self.narrowed(&sums, element)?;
        if across { self.transpose(&sums) } else { Ok(sums) }
    }

    pub(super) fn gather(&mut self, source: &Val<'p>, indices: &[Val<'p>]) -> Result<Val<'p>> {
        let is_whole = |axis: &Axis| self.ir.known(axis.start) == Some(0) && axis.length == axis.limit;
        let view = match source {
            // A slice of known size is read as a tile, so that it is masked like one.
            Val::View(view)
                if (view.axes.iter().all(is_whole) && view.indexed.is_empty())
                    || self.known_lengths(view).is_err() =>
            {
                View::clone(view)
            }
            _ => {
                let (tile, _) = self.tile(source)?;
                let local = self.ir.local("source", self.ir.ty(tile));
                self.ir.set(local, tile);
                self.view_of_tile(local, indices.len())?
            }
        };
        if view.axes.len() != indices.len() {
            return self.fail(format!(
                "`gather` takes indices for each axis of `{}`, and here are {}",
                self.view_type_name(&view),
                indices.len()
            ));
        }
        let mut args = vec![Val::from(view)];
        for index in indices {
            let (tile, _) = self.tile(index)?;
            if !self.ir.ty(tile).element.is_integer() {
                return self.mismatch("a tile of integers", index);
            }
            args.push(Val::Run(tile));
        }
        self.call_prelude(if indices.len() == 1 { "gather_from_row" } else { "gather_from_matrix" }, &args)
    }

    /// `iota(length)`, or `iota(rows, columns, axis)`.
    pub(super) fn iota(&mut self, args: &[Val<'p>]) -> Result<Val<'p>> {
        let (sizes, axis) = match args {
            [_] => (args, 1),
            [_, _, axis] => (&args[..2], self.count(axis, 0, 1)?),
            _ => return self.fail("`iota` takes a length, or rows, columns and an axis"),
        };
        let sizes = self.each(sizes, |this, size| this.count(size, 1, i32::MAX as usize))?;
        let ty = self.tile_type(Scalar::I32, &sizes)?;
        Ok(Val::Run(self.ir.emit(Op::Iota(axis), &[], ty)))
    }

    pub(super) fn dot(&mut self, a: &Val<'p>, b: &Val<'p>, transposed: bool) -> Result<Val<'p>> {
        let ((a, [rows, depth]), (b, shape)) = (self.tile(a)?, self.tile(b)?);
        let (other_depth, columns) = if transposed { (shape[1], shape[0]) } else { (shape[0], shape[1]) };
        if depth != other_depth {
            return self.fail(format!(
                "the inner dimensions of this product differ: {depth} and {other_depth}; {}",
                if transposed {
                    "`dot_t` takes [m, k] and [n, k]"
                } else {
                    "`dot` takes [m, k] and [k, n], and `dot_t` [m, k] and [n, k]"
                }
            ));
        }
        let (left, right) = (self.ir.ty(a).element, self.ir.ty(b).element);
        let element = if widens(left, right) { right } else { left };
        let sums = [Scalar::F32, Scalar::F64, Scalar::I32].into_iter().find(|&sums| widens(element, sums));
        let Some(sums) = sums.filter(|_| widens(right, element)) else {
            return self.fail(format!("cannot multiply tiles of `{left}` and `{right}`; cast one of them"));
        };
        let ty = self.tile_type(sums, &[rows as usize, columns as usize])?;
        let args =
            [self.ir.convert(a, element), self.ir.convert(b, element), self.coerce_run(&Val::Int(0), ty)?];
        Ok(Val::Run(self.ir.emit(Op::Dot { transposed }, &args, ty)))
    }

    /// `a + b` as one `Dot`, if either is a product that starts from zero.
    pub(super) fn accumulate_dot(&mut self, a: Value, b: Value) -> Option<Value> {
        let fusing = |product: Value, addend: Value| {
            let (op @ Op::Dot { .. }, &[left, right, start]) = self.ir.origin(product)? else { return None };
            let (Op::Broadcast, &[filler]) = self.ir.origin(start)? else { return None };
            (self.ir.kernel.values[filler].constant == Some(0)).then(|| (op.clone(), [left, right, addend]))
        };
        let (op, args) = fusing(b, a).or_else(|| fusing(a, b))?;
        Some(self.ir.emit(op, &args, self.ir.ty(a)))
    }
}
