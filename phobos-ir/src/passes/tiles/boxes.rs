//! Loads of tiles by TMA, which takes coordinates in a tensor where a window has offsets and strides.

use std::collections::HashMap;

use super::Lowering;
use super::plan::Plan;
use super::scratch::Scratch;
use crate::ir::{Address, Base, Binary, Compare, Inst, Op, Scalar, TileView, Value, walk};
use crate::layout::{COLUMNS, ROWS, VECTOR_BYTES, index};
use crate::{Dim, ParameterKind, TensorMap};

/// The longest side of a box.
const MAX_ROWS: u32 = 256;

/// The most dimensions of a tensor map.
const MAX_DIMS: usize = 5;

/// An offset is taken apart into at most this many ops.
const MAX_OPS: u32 = 64;

/// A constant times extents and other `i32` values.
#[derive(Clone, Default, PartialEq)]
struct Term {
    constant: i128,
    extents: Vec<usize>,
    others: Vec<Value>,
}

impl Term {
    fn of(constant: impl Into<i128>, dims: &[Dim]) -> Option<Term> {
        dims.iter().try_fold(Term { constant: constant.into(), ..Term::default() }, |term, dim| {
            term.times(&match *dim {
                Dim::Fixed(size) => Term { constant: size.into(), ..Term::default() },
                Dim::Extent(extent) => Term { constant: 1, extents: vec![extent], others: Vec::new() },
            })
        })
    }

    fn times(&self, other: &Term) -> Option<Term> {
        let mut extents = [&self.extents[..], &other.extents].concat();
        extents.sort_unstable();
        let others = [&self.others[..], &other.others].concat();
        Some(Term { constant: self.constant.checked_mul(other.constant)?, extents, others })
    }

    /// The quotient by a product of dimensions, if it is exact.
    fn over(mut self, divisor: &Term) -> Option<Term> {
        for extent in &divisor.extents {
            self.extents.remove(self.extents.iter().position(|it| it == extent)?);
        }
        (self.constant.checked_rem(divisor.constant)? == 0)
            .then(|| Term { constant: self.constant / divisor.constant, ..self })
    }
}

/// An integer as a sum of terms that are not zero.
fn terms(plan: &Plan, value: Value, ops: &mut u32) -> Option<Vec<Term>> {
    *ops = ops.checked_sub(1)?;
    if let Some(constant) = plan.kernel.known(value) {
        return Some(Term::of(constant, &[]).into_iter().filter(|_| constant != 0).collect());
    }
    let Inst { op, args, .. } = plan.definitions.get(&value)?;
    match (op, plan.element(value)) {
        (&Op::Extent(extent), _) => Some(vec![Term::of(1, &[Dim::Extent(extent)])?]),
        (_, Scalar::I32) => Some(vec![Term { constant: 1, extents: Vec::new(), others: vec![value] }]),
        (Op::Convert, Scalar::I64) => terms(plan, args[0], ops),
        (Op::Binary(Binary::Add), Scalar::I64) => {
            Some([terms(plan, args[0], ops)?, terms(plan, args[1], ops)?].concat())
        }
        (Op::Binary(Binary::Mul), Scalar::I64) => {
            let (left, right) = (terms(plan, args[0], ops)?, terms(plan, args[1], ops)?);
            let [factor] = &right[..] else { return None };
            left.iter().map(|term| term.times(factor)).collect()
        }
        _ => None,
    }
}

/// A window on the last two dimensions of a tensor, which TMA can read.
#[derive(Clone)]
pub(super) struct Boxed {
    tensor: usize,
    dims: Vec<Dim>,
    /// Which of the tensor's matrices it is on.
    matrix: Vec<Term>,
    first: [Value; 2],
}

impl Boxed {
    pub fn new(plan: &Plan, load: &Inst, view: TileView) -> Option<Boxed> {
        let (kernel, Base::Tensor(tensor)) = (plan.kernel, view.place.base) else { return None };
        let parameter = &kernel.contract.parameters[tensor];
        let ParameterKind::Tensor { dims, row_stride: None, .. } = &parameter.kind else { return None };
        let (&[offset, row_stride, column_stride, top, left, rows, columns], &[.., height, width]) =
            (&load.args[..], &dims[..])
        else {
            return None;
        };
        let size = parameter.element.bytes();
        let terms = |value| terms(plan, value, &mut { MAX_OPS });
        let is = |value, term: Option<Term>| term.is_some_and(|term| terms(value) == Some(vec![term]));
        let is_whole_matrix = plan.element(load.results[0]) == parameter.element
            && is(column_stride, Term::of(size, &[]))
            && is(row_stride, Term::of(size, &[width]))
            && is(rows, Term::of(1, &[height]))
            && is(columns, Term::of(1, &[width]));
        let is_aligned = |value: Value| size << kernel.values[value].zero_bits.min(4) >= VECTOR_BYTES;
        // TMA would not see the kernel's own stores without a fence in each thread that made them.
        let mut is_written = false;
        walk(&kernel.body, &mut |inst| {
            is_written |= inst.op.written().is_some_and(|base| base.may_alias(view.place.base))
        });
        let fits = dims.len() <= MAX_DIMS && plan.shape(load.results[0])[ROWS] <= MAX_ROWS;
        if !(is_whole_matrix && is_aligned(columns) && is_aligned(left) && fits) || is_written {
            return None;
        }
        let matrix_bytes = Term::of(size, &[height, width])?;
        let displacement = Term::of(view.place.displacement, &[]).filter(|term| term.constant != 0);
        let offsets = terms(offset)?.into_iter().chain(displacement);
        let matrix = offsets.map(|term| term.over(&matrix_bytes)).collect::<Option<Vec<_>>>()?;
        (dims.len() > 2 || matrix.is_empty()).then(|| Boxed {
            tensor,
            dims: dims.clone(),
            matrix,
            first: [top, left],
        })
    }
}

/// The bytes that [`Lowering::load_boxes`] delivers. The last box may reach into the padding.
pub(super) fn box_bytes(to: &Scratch) -> u32 {
    to.shape[ROWS] * to.shape[COLUMNS].next_multiple_of(to.panel_columns()) * to.element.bytes()
}

impl Lowering<'_> {
    fn dim(&mut self, dim: Dim) -> Value {
        match dim {
            Dim::Fixed(size) => self.int(size),
            Dim::Extent(extent) => self.b.emit(Op::Extent(extent), &[], Scalar::I32),
        }
    }

    /// A tensor with no elements has no map.
    pub(super) fn has_map(&mut self, boxed: &Boxed) -> Value {
        boxed.dims.iter().fold(self.truth(true), |all, &dim| {
            let (size, zero) = (self.dim(dim), self.int(0));
            let some = self.b.compare(Compare::Gt, size, zero);
            self.b.binary(Binary::And, all, some)
        })
    }

    /// Starts the copies of a tile, a box to each panel. `early` stands in for the values that lead to it.
    pub(super) fn load_boxes(
        &mut self,
        boxed: &Boxed,
        early: &HashMap<Value, Value>,
        to: &Scratch,
        mbarrier: Address,
    ) {
        let mut matrix = self.int(0);
        for Term { constant, extents, others } in &boxed.matrix {
            let mut factors = self.early(early, others);
            factors.extend(extents.iter().map(|&extent| self.dim(Dim::Extent(extent))));
            let constant = self.int(*constant as i64);
            let term = factors.into_iter().fold(constant, |term, it| self.b.binary(Binary::Mul, term, it));
            matrix = self.b.binary(Binary::Add, matrix, term);
        }
        let mut coordinates = self.early(early, &boxed.first);
        let outer = &boxed.dims[..boxed.dims.len() - 2];
        for &dim in outer.iter().skip(1).rev() {
            let size = self.dim(dim);
            coordinates.insert(0, self.b.binary(Binary::Rem, matrix, size));
            matrix = self.b.binary(Binary::Div, matrix, size);
        }
        coordinates.splice(..0, outer.first().map(|_| matrix));

        let lengths = outer.iter().map(|_| 1).chain([to.shape[ROWS], to.panel_columns()]).collect();
        let from = self.b.kernel.tensor_map(TensorMap {
            tensor: boxed.tensor,
            lengths,
            swizzled: true,
            optional: true,
        });
        let left = coordinates.remove(outer.len() + 1);
        for column in (0..to.shape[COLUMNS]).step_by(to.panel_columns() as usize) {
            let left = self.b.binary_int(Binary::Add, left, column.into());
            let load = Op::LoadBox { to: to.place(index(0, column)), from, mbarrier: mbarrier.place };
            self.b.effect(load, &[&[to.start, mbarrier.offset], &coordinates[..], &[left]].concat());
        }
    }
}
