//! Operators. Each works on literals, scalars, vectors and tiles alike, with broadcasting.

use super::types::widens;
use super::value::{Ty, Val};
use super::{Elaborator, Result};
use crate::ir::{Binary, Compare, Op, Scalar, Type, Unary, Value};

type Leafwise<'a, 'p, 'k> = dyn FnMut(&mut Elaborator<'p, 'k>, &[Val<'p>]) -> Result<Val<'p>> + 'a;

impl<'p, 'k> Elaborator<'p, 'k> {
    pub(super) fn is_tile(&self, value: &Val<'p>) -> bool {
        matches!(value, Val::Run(_) | Val::Slot(_))
            && matches!(self.type_of(value), Ty::Run(Type { shape: Some(_), .. }))
    }

    /// A value with its view, if it is one, loaded.
    pub(super) fn operand(&mut self, value: &Val<'p>) -> Result<Val<'p>> {
        Ok(self.operands(std::slice::from_ref(value))?.remove(0))
    }

    /// Loads the views among an operator's operands: as runs if any operand is a thread's own, else as tiles.
    pub(super) fn operands(&mut self, values: &[Val<'p>]) -> Result<Vec<Val<'p>>> {
        if !values.iter().any(|value| matches!(value, Val::View(_))) {
            return Ok(values.to_vec());
        }
        let per_thread = values.iter().any(|value| self.is_threads_own(value));
        self.each(values, |this, value| match value {
            Val::View(view) if per_thread || view.axes.is_empty() => this.load_run(view, None),
            Val::View(view) => this.load_tile(view).map(Val::Run),
            other => Ok(other.clone()),
        })
    }

    pub(super) fn is_threads_own(&mut self, value: &Val<'p>) -> bool {
        match value {
            Val::Vec(_) => true,
            Val::View(view) => self.is_run(view),
            &Val::Run(scalar) => !self.is_tile(value) && self.is_per_thread(scalar),
            _ => false,
        }
    }

    /// The items of the operands, position by position, with the scalars repeated. `None` if none is a vector.
    fn columns(&self, args: &[Val<'p>]) -> Result<Option<Vec<Vec<Val<'p>>>>> {
        let mut lengths =
            args.iter().filter_map(|arg| if let Val::Vec(items) = arg { Some(items.len()) } else { None });
        let Some(length) = lengths.next() else { return Ok(None) };
        if let Some(other) = lengths.find(|&other| other != length) {
            return self.fail(format!("these vectors have different lengths, {length} and {other}"));
        }
        let item = |arg: &Val<'p>, at: usize| {
            if let Val::Vec(items) = arg { items[at].clone() } else { arg.clone() }
        };
        Ok(Some((0..length).map(|at| args.iter().map(|arg| item(arg, at)).collect()).collect()))
    }

    /// Applies `work` to the operands, or to their items if any is a vector.
    pub(super) fn elementwise(
        &mut self,
        args: &[Val<'p>],
        work: &mut Leafwise<'_, 'p, 'k>,
    ) -> Result<Val<'p>> {
        let args = self.operands(args)?;
        match self.columns(&args)? {
            Some(columns) => {
                Ok(Val::Vec(self.each(columns, |this, column| this.elementwise(&column, work))?.into()))
            }
            None => work(self, &args),
        }
    }

    /// The type that scalars, tiles and literals have in common.
    fn common_type(&self, args: &[Val<'p>]) -> Result<Type> {
        let typed = |arg: &&Val| matches!(arg, Val::Run(_));
        let Ty::Vec(first, _) = self.type_of(&Val::Vec(args.into())) else { return self.fail("no operands") };
        let Ty::Run(mut common) = *first else { return self.mismatch("a number", &args[0]) };
        for arg in args.iter().filter(typed) {
            let Ty::Run(ty) = self.type_of(arg) else { continue };
            if widens(common.element, ty.element) {
                common.element = ty.element;
            } else if !widens(ty.element, common.element) {
                return self.fail(format!(
                    "cannot combine `{0}` with `{1}`; cast one of them, or declare a variable's type, as in `var x: {1} = 0`",
                    common.element, ty.element
                ));
            }
            common.shape = match (common.shape, ty.shape) {
                (Some(a), Some(b)) if (0..2).any(|axis| a[axis] != b[axis] && a[axis].min(b[axis]) != 1) => {
                    return self.fail(format!("the shapes {a:?} and {b:?} do not broadcast; along each axis they must be equal, or one must be 1"));
                }
                (Some(a), Some(b)) => Some([a[0].max(b[0]), a[1].max(b[1])]),
                (a, b) => a.or(b),
            };
        }
        Ok(common)
    }

    pub(super) fn unify(&mut self, args: &[Val<'p>]) -> Result<Vec<Value>> {
        let is_unsigned = |arg: &Val<'p>| matches!(*arg, Val::Run(value) if matches!(self.ir.ty(value).element, Scalar::U32 | Scalar::U64));
        let mut args = args.to_vec();
        if args.iter().any(is_unsigned) {
            for arg in &mut args {
                if let Val::Run(sum) = arg
                    && self.unsigned_sums.contains(sum)
                {
                    *sum = self.ir.convert(*sum, Scalar::U32);
                }
            }
        }
        let ty = self.common_type(&args)?;
        args.iter().map(|arg| self.coerce_run(arg, ty)).collect()
    }

    /// Does `op` on vectors of `f16` two items at a time, if that is what `args` are.
    fn packed(&mut self, op: &Op, args: &[Val<'p>]) -> Result<Option<Val<'p>>> {
        let halves = Ty::Run(Scalar::F16.into());
        let is_half = |arg: &Val<'p>| match self.type_of(arg) {
            Ty::Vec(item, length) => item.same(&halves) && length % 2 == 0,
            ty => ty.same(&halves) || matches!(arg, Val::Int(_) | Val::Float(_)),
        };
        if !args.iter().all(is_half) {
            return Ok(None);
        }
        let Some(columns) = self.columns(args)? else { return Ok(None) };
        let mut results = Vec::new();
        for pair in columns.chunks(2) {
            let words = self.each(0..args.len(), |this, at| {
                let two = [
                    this.coerce_run(&pair[0][at], Scalar::F16)?,
                    this.coerce_run(&pair[1][at], Scalar::F16)?,
                ];
                Ok(this.ir.emit(Op::Pack, &two, Scalar::F16x2))
            })?;
            let result = self.ir.emit(op.clone(), &words, Scalar::F16x2);
            results.extend(self.ir.reinterpret(&[result], Scalar::F16));
        }
        Ok(Some(Val::vector(results)))
    }

    /// Like [`Self::elementwise`], for an op that also has a form for pairs of `f16`.
    fn packable(&mut self, op: &Op, args: &[Val<'p>], work: &mut Leafwise<'_, 'p, 'k>) -> Result<Val<'p>> {
        let args = self.operands(args)?;
        if let Some(result) = self.packed(op, &args)? {
            return Ok(result);
        }
        match self.columns(&args)? {
            Some(columns) => {
                Ok(Val::Vec(self.each(columns, |this, column| this.packable(op, &column, work))?.into()))
            }
            None => work(self, &args),
        }
    }

    pub(super) fn binary(&mut self, op: Binary, left: &Val<'p>, right: &Val<'p>) -> Result<Val<'p>> {
        let args = [left.clone(), right.clone()];
        let mut work = |this: &mut Self, args: &[Val<'p>]| this.binary_leaf(op, &args[0], &args[1]);
        match op {
            Binary::Add | Binary::Sub | Binary::Mul => self.packable(&Op::Binary(op), &args, &mut work),
            _ => self.elementwise(&args, &mut work),
        }
    }

    fn binary_leaf(&mut self, op: Binary, left: &Val<'p>, right: &Val<'p>) -> Result<Val<'p>> {
        use Binary::*;
        match (left, right, literal(left).zip(literal(right))) {
            (&Val::Int(a), &Val::Int(b), _) => {
                return op
                    .on_integers(a, b)
                    .map_or_else(|| self.fail("this divides by zero or overflows"), |n| Ok(Val::Int(n)));
            }
            (&Val::Bool(a), &Val::Bool(b), _) if matches!(op, And | Or | Xor) => {
                return Ok(Val::Bool(op.on_integers(a.into(), b.into()) == Some(1)));
            }
            (_, _, Some((a, b))) => {
                let exact = [
                    (Add, a + b),
                    (Sub, a - b),
                    (Mul, a * b),
                    (Div, a / b),
                    (Min, a.min(b)),
                    (Max, a.max(b)),
                ];
                if let Some(&(_, number)) = exact.iter().find(|(known, _)| *known == op) {
                    return Ok(Val::Float(number));
                }
            }
            _ => {}
        }
        let mut right = right.clone();
        if let (Shl | Shr, Ty::Run(shifted), &Val::Run(amount)) = (op, self.type_of(left), &right)
            && self.ir.ty(amount).element.is_integer()
        {
            right = Val::Run(self.ir.convert(amount, shifted.element));
        }
        let args = self.unify(&[left.clone(), right])?;
        let element = self.ir.ty(args[0]).element;
        let allowed = match op {
            And | Or | Xor => !element.is_float(),
            Rem | Shl | Shr => element.is_integer(),
            _ => element != Scalar::Bool,
        };
        if !allowed {
            let wanted = if element == Scalar::Bool { "numbers" } else { "integers" };
            return self.fail(format!("this operator takes {wanted}, not `{element}`"));
        }
        match (op, self.ir.known(args[1])) {
            (Div | Rem, Some(0)) => return self.fail("this divides by zero"),
            (Shl | Shr, Some(by)) if !(0..i128::from(8 * element.bytes())).contains(&by) => {
                return self.fail(format!("`{element}` cannot be shifted by {by}"));
            }
            _ => {}
        }
        let fused = if op == Add { self.accumulate_dot(args[0], args[1]) } else { None };
        Ok(Val::Run(fused.unwrap_or_else(|| self.ir.binary(op, args[0], args[1]))))
    }

    pub(super) fn fma(&mut self, args: &[Val<'p>]) -> Result<Val<'p>> {
        self.packable(&Op::Fma, args, &mut |this, args| {
            let values = this.unify(args)?;
            let ty = this.ir.ty(values[0]);
            if !ty.element.is_float() {
                return this.fail(format!("`fma` takes floats, not `{}`", ty.element));
            }
            Ok(Val::Run(this.ir.emit(Op::Fma, &values, ty)))
        })
    }

    pub(super) fn compare(&mut self, op: Compare, left: &Val<'p>, right: &Val<'p>) -> Result<Val<'p>> {
        self.elementwise(&[left.clone(), right.clone()], &mut |this, args| {
            let equality = matches!(op, Compare::Eq | Compare::Ne);
            Ok(Val::Bool(match (&args[0], &args[1], literal(&args[0]).zip(literal(&args[1]))) {
                (Val::Int(a), Val::Int(b), _) => op.holds(a, b),
                (Val::Bool(a), Val::Bool(b), _) => op.holds(a, b),
                (Val::Type(a), Val::Type(b), _) if equality => op.holds(a.same(b), true),
                (Val::Module(a), Val::Module(b), _) if equality => op.holds(a, b),
                (_, _, Some((a, b))) => op.holds(a, b),
                _ => {
                    let values = this.unify(args)?;
                    return Ok(Val::Run(this.ir.compare(op, values[0], values[1])));
                }
            }))
        })
    }

    pub(super) fn select(&mut self, condition: &Val<'p>, yes: &Val<'p>, no: &Val<'p>) -> Result<Val<'p>> {
        self.elementwise(&[condition.clone(), yes.clone(), no.clone()], &mut |this, args| {
            if let (&Val::Bool(truth), true) = (&args[0], args[1..].iter().all(|arg| literal(arg).is_some()))
            {
                return Ok(args[if truth { 1 } else { 2 }].clone());
            }
            let mut ty = this.common_type(&args[1..])?;
            if let Ty::Run(Type { shape: Some(mask), .. }) = this.type_of(&args[0]) {
                ty.shape =
                    Some(ty.shape.map_or(mask, |shape| [shape[0].max(mask[0]), shape[1].max(mask[1])]));
            }
            let condition = this.coerce_run(&args[0], ty.of(Scalar::Bool))?;
            let (yes, no) = (this.coerce_run(&args[1], ty)?, this.coerce_run(&args[2], ty)?);
            Ok(Val::Run(this.ir.select(condition, yes, no)))
        })
    }

    pub(super) fn unary(&mut self, op: Unary, operand: &Val<'p>) -> Result<Val<'p>> {
        self.elementwise(std::slice::from_ref(operand), &mut |this, args| this.unary_leaf(op, &args[0]))
    }

    fn unary_leaf(&mut self, op: Unary, operand: &Val<'p>) -> Result<Val<'p>> {
        use Unary::*;
        match (op, operand) {
            (Not, &Val::Bool(truth)) => return Ok(Val::Bool(!truth)),
            (Not, &Val::Int(number)) => return Ok(Val::Int(!number)),
            (Neg, &Val::Int(number)) => return Ok(Val::Int(number.wrapping_neg())),
            (Abs, &Val::Int(number)) => return Ok(Val::Int(number.wrapping_abs())),
            _ => {}
        }
        if let Some(number) = literal(operand).and_then(|number| on_literal(op, number)) {
            return Ok(Val::Float(number));
        }
        let value = self.materialize(operand)?;
        let ty = self.ir.ty(value);
        let (allowed, working) = match op {
            Neg | Abs => (ty.element != Scalar::Bool, ty.element),
            Not => (!ty.element.is_float(), ty.element),
            CountOnes | LeadingZeros => (ty.element.is_integer() && ty.element.bytes() == 4, ty.element),
            Floor | Ceil | Round | Sqrt if ty.element == Scalar::F64 => (true, ty.element),
            Rsqrt | Reciprocal if ty.element == Scalar::F64 => {
                let divisor = if op == Rsqrt { self.unary_leaf(Sqrt, operand)? } else { operand.clone() };
                return self.binary(Binary::Div, &Val::Int(1), &divisor);
            }
            _ => (widens(ty.element, Scalar::F32), Scalar::F32),
        };
        if !allowed {
            return self.fail(match (ty.element, working) {
                (Scalar::F64, Scalar::F32) => {
                    "no chip computes this function in `f64`; convert the argument with `f32(..)`".to_owned()
                }
                (element, Scalar::F32) if op != Not => {
                    format!("this takes a float, not `{element}`; convert it with `f32(..)`")
                }
                (element, _) => format!("this operation does not take `{element}`"),
            });
        }
        let widened = self.ir.convert(value, working);
        let result = self.ir.emit(Op::Unary(op), &[widened], ty.of(working));
        Ok(Val::Run(self.ir.convert(result, ty.element)))
    }
}

fn literal(value: &Val) -> Option<f64> {
    match *value {
        Val::Int(number) => Some(number as f64),
        Val::Float(number) => Some(number),
        _ => None,
    }
}

fn on_literal(op: Unary, x: f64) -> Option<f64> {
    Some(match op {
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => x.round_ties_even(),
        Unary::Sqrt => x.sqrt(),
        Unary::Exp2 => x.exp2(),
        Unary::Log2 => x.log2(),
        Unary::Rsqrt => x.sqrt().recip(),
        Unary::Reciprocal => x.recip(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Tanh => x.tanh(),
        Unary::Not | Unary::CountOnes | Unary::LeadingZeros => return None,
    })
}
