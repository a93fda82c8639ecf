//! Views of global and shared memory: subscripts, loads and stores.

use std::rc::Rc;

use super::overwrites::Lineage;
use super::types::widens;
use super::value::{Scope, Ty, Val};
use super::{Elaborator, MAX_VECTOR, Result};
use crate::ir::{Access, Address, Base, Binary, Local, Scalar, Type, Value};
use crate::syntax::ast::{Expr, Subscript};

const MAX_AXES: usize = 8;

/// A window on a tensor. With no axes left it is one element.
#[derive(Clone)]
pub(super) struct View {
    pub element: Scalar,
    /// The element whose index is 0 on each remaining axis of the tensor, not of the window.
    pub origin: Address,
    pub axes: Vec<Axis>,
    /// The axes that an index has removed, each with that index.
    pub indexed: Vec<(Axis, Value)>,
    /// The tile variable that this is a part of.
    pub of_tile: Option<Local>,
    pub lineage: Lineage,
}

#[derive(Clone)]
pub(super) struct Axis {
    /// In bytes.
    pub stride: Value,
    pub start: Value,
    pub length: Value,
    /// The tensor's own length.
    pub limit: Value,
    /// The start and length of each view that this was cut from, and may reach out of.
    pub enclosing: Vec<[Value; 2]>,
}

impl From<View> for Val<'_> {
    fn from(view: View) -> Self {
        Val::View(Rc::new(view))
    }
}

/// How `load` and `store` reach memory. They promise that a run is aligned to its size, up to 16 bytes.
pub(super) type Explicit = Option<Access>;

impl<'p> Elaborator<'p, '_> {
    /// A whole row-major tensor at `origin`.
    pub(super) fn dense_view(&mut self, origin: Address, element: Scalar, sizes: &[Val<'p>]) -> Result<View> {
        self.strided_view(origin, element, sizes, None)
    }

    /// As [`Self::dense_view`], with rows that start `row_stride` elements apart.
    pub(super) fn strided_view(
        &mut self,
        origin: Address,
        element: Scalar,
        sizes: &[Val<'p>],
        mut row_stride: Option<Val<'p>>,
    ) -> Result<View> {
        if sizes.len() > MAX_AXES {
            return self.fail(format!("a tensor has at most {MAX_AXES} dimensions"));
        }
        let offsets = origin.place.base.offset_type();
        let mut stride = self.ir.int(offsets, element.bytes().into());
        let mut axes = Vec::new();
        for size in sizes.iter().rev() {
            let limit = self.coerce_run(size, Scalar::I32)?;
            let start = self.ir.int(Scalar::I32, 0);
            axes.insert(0, Axis { stride, start, length: limit, limit, enclosing: Vec::new() });
            let count = row_stride.take().map_or(Ok(limit), |count| self.coerce_run(&count, Scalar::I32))?;
            let count = self.ir.convert(count, offsets);
            stride = self.ir.binary(Binary::Mul, stride, count);
        }
        Ok(View { element, origin, axes, indexed: Vec::new(), of_tile: None, lineage: Lineage::default() })
    }

    /// Lane code reaches a tile through shared memory, so indexing one gives it a home there.
    pub(super) fn view_of_tile(&mut self, local: Local, subscripts: usize) -> Result<View> {
        let info = self.ir.kernel.locals[local].clone();
        let [rows, columns] = info.ty.shape.unwrap_or([1, 1]);
        let home = info
            .home
            .unwrap_or_else(|| self.ir.shared(&info.name, rows * columns * info.ty.element.bytes(), 16));
        self.ir.kernel.locals[local].home = Some(home);
        let sizes = [rows, columns].map(|size| Val::Int(size.into()));
        let origin = self.ir.address(Base::Shared(home));
        let view =
            self.dense_view(origin, info.ty.element, &sizes[usize::from(rows == 1 && subscripts == 1)..])?;
        Ok(View { of_tile: Some(local), ..view })
    }

    pub(super) fn view_type_name(&self, view: &View) -> String {
        let length =
            |axis: &Axis| self.ir.known(axis.length).map_or("_".to_owned(), |length| length.to_string());
        format!("tensor<{}>[{}]", view.element, view.axes.iter().map(length).collect::<Vec<_>>().join(", "))
    }

    pub(super) fn index_value(&mut self, index: &Val<'p>) -> Result<Value> {
        match self.type_of(index) {
            Ty::Run(Type { element, shape: None }) if element.is_integer() => self.materialize(index),
            _ if self.is_tile(index) => {
                self.fail("a tile is no subscript; read at its positions with `gather(source, indices)`")
            }
            _ => self.mismatch("an integer", index),
        }
    }

    /// A subscript, in its own integer type.
    fn eval_subscript(&mut self, expr: &'p Expr, scope: &Scope<'p>) -> Result<Value> {
        let index = self.eval(expr, scope)?;
        self.at(expr.span, |this| match index {
            Val::Int(_) => this.coerce_run(&index, Scalar::I32),
            _ => this.index_value(&index),
        })
    }

    /// An index, or the start of a slice. No axis is longer than an `i32` can count.
    fn eval_position(&mut self, expr: &'p Expr, scope: &Scope<'p>, is_index: bool) -> Result<Value> {
        let position = self.eval_subscript(expr, scope)?;
        // A `u32` that does not fit turns negative by itself. From there only a tile's slice could reach the tensor.
        if self.ir.ty(position).element == Scalar::U32 && (is_index || self.is_per_thread(position)) {
            return Ok(self.ir.convert(position, Scalar::I32));
        }
        Ok(self.position(position))
    }

    pub(super) fn subscript_view(
        &mut self,
        view: &View,
        subscripts: &'p [Subscript],
        scope: &Scope<'p>,
    ) -> Result<Val<'p>> {
        if subscripts.len() > view.axes.len() {
            return self.fail(format!(
                "`{}` takes one subscript for each of its dimensions, or fewer, and here are {}",
                self.view_type_name(view),
                subscripts.len()
            ));
        }
        let (mut narrowed, mut kept) = (view.clone(), 0);
        for (subscript, axis) in subscripts.iter().zip(&view.axes) {
            let (first, length) = match subscript {
                Subscript::Index(expr) => {
                    let index = self.eval_position(expr, scope, true)?;
                    if let (Some(at), Some(length)) = (self.ir.known(index), self.ir.known(axis.length))
                        && !(0..length).contains(&at)
                    {
                        return self.at(expr.span, |this| {
                            this.fail(format!("index {at} is outside an axis of {length}"))
                        });
                    }
                    narrowed = self.index_view(&narrowed, kept, index);
                    continue;
                }
                Subscript::Run(first, length) => {
                    let (first, length) =
                        (self.eval_position(first, scope, false)?, self.eval_subscript(length, scope)?);
                    (first, self.saturated(length))
                }
                Subscript::Between(first, end) => {
                    let zero = self.ir.int(Scalar::I32, 0);
                    let first = first.as_ref().map_or(Ok(zero), |first| self.eval_subscript(first, scope))?;
                    let end = end.as_ref().map_or(Ok(axis.length), |end| self.eval_subscript(end, scope))?;
                    self.start_and_length(first, end)
                }
            };
            narrowed.axes[kept] = self.slice_axis(axis, first, length);
            kept += 1;
        }
        self.fresh_view(narrowed)
    }

    /// The `i32` start and length of `first : end`, from integers of any type.
    fn start_and_length(&mut self, first: Value, end: Value) -> (Value, Value) {
        let are_narrow = [first, end].iter().all(|&bound| widens(self.ir.ty(bound).element, Scalar::I32));
        let [first, end] = [first, end].map(|bound| self.saturated(bound));
        if are_narrow {
            return (first, self.distance(first, end));
        }
        let [wide_first, wide_end] = [first, end].map(|bound| self.ir.convert(bound, Scalar::I64));
        let length = self.ir.binary(Binary::Sub, wide_end, wide_first);
        (first, self.saturated(length))
    }

    /// The part of a view at `index` along the axis in this position.
    pub(super) fn index_view(&mut self, view: &View, position: usize, index: Value) -> View {
        let mut view = view.clone();
        let axis = view.axes.remove(position);
        let start = self.ir.advance(view.origin, axis.start, axis.stride);
        view.origin = self.ir.advance(start, index, axis.stride);
        view.indexed.push((axis, index));
        view
    }

    /// `end - first`, which is a constant in `A[i : i + 8]` and in `A[i * 8 : (i + 1) * 8]`.
    fn distance(&mut self, first: Value, end: Value) -> Value {
        match self.ir.origin(end).map(|(op, args)| (op.clone(), args.to_vec())) {
            Some((crate::ir::Op::Binary(Binary::Add), args)) if args.contains(&first) => {
                args[usize::from(args[0] == first)]
            }
            Some((ref op @ crate::ir::Op::Binary(Binary::Mul), args)) => match self.ir.origin(first) {
                Some((same, &[index, size])) if same == op && size == args[1] => {
                    let steps = self.distance(index, args[0]);
                    self.ir.binary(Binary::Mul, steps, size)
                }
                _ => self.ir.binary(Binary::Sub, end, first),
            },
            _ => self.ir.binary(Binary::Sub, end, first),
        }
    }

    /// The address of a view's first element.
    pub(super) fn start_of(&mut self, place: &Val<'p>) -> Result<Address> {
        let Val::View(view) = place else { return self.mismatch("a place in a tensor", place) };
        Ok(view
            .axes
            .iter()
            .fold(view.origin, |address, axis| self.ir.advance(address, axis.start, axis.stride)))
    }

    /// Whether a view is one thread's run of elements, and not a tile that the block shares.
    pub(super) fn is_run(&mut self, view: &View) -> bool {
        let in_shared = matches!(view.origin.place.base, Base::Shared(_));
        let alone = view.axes.len() == 1 && (in_shared || self.variables.divergence > 0);
        alone
            || self.is_per_thread(view.origin.offset)
            || view.axes.iter().any(|axis| self.is_per_thread(axis.start))
    }

    pub(super) fn known_lengths(&self, view: &View) -> Result<Vec<usize>> {
        let known = |axis: &Axis| self.ir.known(axis.length).and_then(|length| usize::try_from(length).ok());
        match view.axes.iter().map(known).collect::<Option<Vec<usize>>>() {
            Some(lengths) if !lengths.contains(&0) => Ok(lengths),
            _ => self.fail(
                "a slice that is read or written needs a positive length that is known at compile time; loop over \
                 pieces of one size, as in `x[first :+ 128]`, which is masked at the end of `x`",
            ),
        }
    }

    /// The type of a view's elements in one thread's registers.
    fn run_type(&self, view: &View) -> Result<Ty<'p>> {
        let scalar = Ty::Run(view.element.into());
        let ty = self
            .known_lengths(view)?
            .iter()
            .rev()
            .fold(scalar, |item, &length| Ty::Vec(Rc::new(item), length));
        if ty.flattened().1 > MAX_VECTOR {
            return self.fail(format!("one thread cannot hold more than {MAX_VECTOR} elements"));
        }
        Ok(ty)
    }

    /// The stretches of neighbouring elements that make up a view: each one's address, length and alignment.
    fn stretches(&mut self, view: &View, explicit: Explicit) -> Result<Vec<(Address, usize, u32)>> {
        let lengths = self.known_lengths(view)?;
        let size = view.element.bytes();
        let (mut outer, mut count) = (view.axes.len(), 1);
        while outer > 0
            && self.ir.known(view.axes[outer - 1].stride) == Some(i128::from(size) * count as i128)
        {
            outer -= 1;
            count *= lengths[outer];
        }
        let mut starts = vec![self.start_of(&view.clone().into())?];
        for (axis, &length) in view.axes[..outer].iter().zip(&lengths) {
            let indices: Vec<Value> = (0..length).map(|at| self.ir.int(Scalar::I32, at as i64)).collect();
            starts = starts
                .iter()
                .flat_map(|&start| indices.iter().map(move |&at| (start, at)))
                .map(|(start, at)| self.ir.advance(start, at, axis.stride))
                .collect();
        }
        let promised = explicit.map_or(1, |_| 1 << (count as u32 * size).trailing_zeros().min(4));
        Ok(starts.into_iter().map(|start| (start, count, self.ir.alignment(start).max(promised))).collect())
    }

    fn access(&self, view: &View, explicit: Explicit) -> Result<Access> {
        match (explicit, view.origin.place.base) {
            (None | Some(Access::Plain), _) => Ok(Access::Plain),
            (Some(Access::ReadOnly | Access::Stream), Base::Shared(_)) => {
                self.fail("shared memory takes no cache option")
            }
            (Some(access), _) => Ok(access),
        }
    }

    /// Loads a view into the thread's own registers.
    pub(super) fn load_run(&mut self, view: &View, explicit: Explicit) -> Result<Val<'p>> {
        let (ty, access) = (self.run_type(view)?, self.access(view, explicit)?);
        self.spend(ty.flattened().1)?;
        if explicit.is_none() {
            self.note_read(view)?;
        }
        self.check_bounds(view);
        let mut scalars = Vec::new();
        for (start, count, alignment) in self.stretches(view, explicit)? {
            let per_thread = self.is_per_thread(start.offset);
            let loaded = self.ir.load(start, view.element, count, alignment, access);
            if per_thread {
                self.mark_per_thread(&loaded);
            }
            scalars.extend(loaded);
        }
        Ok(super::types::arranged(&scalars, &ty))
    }

    /// `view = value`. Storing is the one place where a float narrows without a cast.
    pub(super) fn store(&mut self, view: &View, value: &Val<'p>) -> Result<()> {
        if let Some(local) = view.of_tile {
            self.variables.forget(local);
        }
        let per_thread = view.axes.is_empty() || self.is_run(view) || self.is_threads_own(value);
        if self.is_tile(value) || !per_thread {
            self.store_tile(view, value)
        } else {
            self.store_run(view, value, None)
        }
    }

    pub(super) fn store_run(&mut self, view: &View, value: &Val<'p>, explicit: Explicit) -> Result<()> {
        let (ty, access) = (self.run_type(view)?, self.access(view, explicit)?);
        let value = if let Val::View(source) = value { self.load_run(source, None)? } else { value.clone() };
        let value = self.narrowed(&value, view.element)?;
        let value = self.coerce(&value, &ty)?;
        let scalars = self.scalars(&value)?;
        self.check_bounds(view);
        self.note_write(view);
        let stretches = self.stretches(view, explicit)?;
        for (&(start, _, alignment), part) in
            stretches.iter().zip(scalars.chunks(scalars.len() / stretches.len()))
        {
            self.ir.store(start, part, alignment, access);
        }
        Ok(())
    }

    pub(super) fn narrowed(&mut self, value: &Val<'p>, to: Scalar) -> Result<Val<'p>> {
        self.elementwise(std::slice::from_ref(value), &mut |this, args| match args[0] {
            Val::Run(float) if to.is_float() && this.ir.ty(float).element.is_float() => {
                Ok(Val::Run(this.ir.convert(float, to)))
            }
            _ => Ok(args[0].clone()),
        })
    }
}
