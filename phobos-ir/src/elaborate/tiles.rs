//! Tile loads, stores and builtins.

use super::bounds::Clipped;
use super::ranks::Rank;
use super::types::widens;
use super::value::Val;
use super::views::{Axis, View};
use super::{Elaborator, Result};
use crate::ir::{Binary, Op, Scalar, Shape, TileView, Type, Value};

impl<'p> Elaborator<'p, '_> {
    /// A view as the op, args and type of a tile access.
    fn tile_window(&mut self, view: &View) -> Result<(TileView, Vec<Value>, Type)> {
        let ty = self.tile_type(view.element, &self.known_lengths(view)?)?;
        let (zero, one) = (self.ir.int(Scalar::I32, 0), self.ir.int(Scalar::I32, 1));
        let stride = self.ir.int(view.origin.place.base.offset_type(), 0);
        let only_row = Axis { stride, start: zero, length: one, limit: one, enclosing: Vec::new() };
        let axes =
            [if view.axes.len() == 2 { &view.axes[0] } else { &only_row }, &view.axes[view.axes.len() - 1]];
        // The matrix is the part of the tensor that the enclosing views leave.
        let mut origin = view.origin;
        let [mut rows, columns] = axes.map(|axis| {
            let Clipped { first, axis } = self.clip(axis);
            if self.ir.known(first) != Some(0) {
                origin = self.ir.advance(origin, first, axis.stride);
            }
            axis
        });
        let mut masked = [&rows, &columns].map(|axis| !self.stays_inside(axis));
        // Where an index is outside its axis, the matrix has no rows.
        let inside = self.indices_are_inside(view);
        rows.limit = self.ir.select(inside, rows.limit, zero);
        masked[0] |= self.ir.known(inside) != Some(1);
        let args = vec![
            origin.offset,
            rows.stride,
            columns.stride,
            rows.start,
            columns.start,
            rows.limit,
            columns.limit,
        ];
        Ok((TileView { place: origin.place, masked }, args, ty))
    }

    pub(super) fn load_tile(&mut self, view: &View) -> Result<Value> {
        let (window, args, ty) = self.tile_window(view)?;
        self.note_read(view)?;
        let tile = self.ir.emit(Op::TileLoad(window), &args, ty);
        self.set_rank(&Val::Run(tile), Rank::of(view.axes.len()));
        Ok(tile)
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
        self.note_write(view);
        Ok(())
    }

    pub(super) fn tile(&mut self, value: &Val<'p>) -> Result<(Value, Shape)> {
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

    /// Running sums along a thread's vector, or along an axis of a tile.
    pub(super) fn cumsum(&mut self, values: &Val<'p>, axis: usize) -> Result<Val<'p>> {
        if axis == 0 && matches!(values, Val::Vec(_)) {
            return self.call_prelude("cumsum_of_vector", std::slice::from_ref(values));
        }
        let (mut tile, [rows, columns]) = self.tile(values)?;
        let rank = self.rank(tile);
        let across = match rank {
            _ if axis == 1 || rows > 1 || columns == 1 => axis == 1,
            Rank::One | Rank::Two => rank == Rank::One,
            Rank::Unknown | Rank::Mixed => {
                return self.fail(
                    "this tile may have one axis, or be one row of two, down which there is nothing to sum; \
                     write `cumsum(x, 1)` to sum along it",
                );
            }
        };
        if across {
            tile = self.transpose(&Val::Run(tile)).and_then(|column| self.materialize(&column))?;
        }
        let element = self.ir.ty(tile).element;
        let wide = self.ir.convert(tile, if widens(element, Scalar::F32) { Scalar::F32 } else { element });
        let sums = self.call_prelude("cumsum_of_tile", &[Val::Run(wide)])?;
        let sums = self.narrowed(&sums, element)?;
        let sums = if across { self.transpose(&sums)? } else { sums };
        self.set_rank(&sums, rank);
        Ok(sums)
    }

    /// A view cut down to the elements that exist, and what to add to an index along each axis to make up for it.
    fn gather_source(&mut self, view: &View) -> (View, Vec<Value>) {
        let (inside, zero) = (self.indices_are_inside(view), self.ir.int(Scalar::I32, 0));
        let cut = |axis: &Axis| {
            let mut bounded = axis.clone();
            bounded.enclosing.extend((!self.is_whole(axis)).then_some([axis.start, axis.length]));
            let Clipped { first, axis: clipped } = self.clip(&bounded);
            let length = self.ir.select(inside, clipped.limit, zero);
            (Axis { start: first, length, enclosing: Vec::new(), ..*axis }, clipped.start)
        };
        let (axes, shifts) = view.axes.iter().map(cut).unzip();
        (View { axes, ..view.clone() }, shifts)
    }

    pub(super) fn gather(&mut self, source: &Val<'p>, indices: &[Val<'p>]) -> Result<Val<'p>> {
        let view = match source {
            Val::View(view) if !view.axes.is_empty() => {
                let mut position = view.axes.iter().map(|axis| axis.start).chain([view.origin.offset]);
                if position.any(|value| self.is_per_thread(value)) {
                    return self.fail(
                        "`gather` is the whole block's, so its source must be the same in every thread",
                    );
                }
                self.note_read(view)?;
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
        let (view, shifts) = self.gather_source(&view);
        let mut args = vec![Val::from(view)];
        for (index, shift) in indices.iter().zip(shifts) {
            let (tile, _) = self.tile(index)?;
            if !self.ir.ty(tile).element.is_integer() {
                return self.mismatch("a tile of integers", index);
            }
            args.push(match self.ir.known(shift) {
                Some(0) => Val::Run(tile),
                _ => {
                    let wide = Val::Run(self.ir.convert(tile, Scalar::I64));
                    self.binary(Binary::Add, &wide, &Val::Run(shift))?
                }
            });
        }
        let gathered = self
            .call_prelude(if indices.len() == 1 { "gather_from_row" } else { "gather_from_matrix" }, &args)?;
        let rank = self.rank_of(indices);
        self.set_rank(&gathered, rank);
        Ok(gathered)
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
        let tile = Val::Run(self.ir.emit(Op::Iota(axis), &[], ty));
        self.set_rank(&tile, Rank::of(sizes.len()));
        Ok(tile)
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
