//! Statements.

use super::control::Flow;
use super::overwrites::as_memory;
use super::ranks::Rank;
use super::value::{Scope, Ty, Val};
use super::views::View;
use super::{Elaborator, MAX_VECTOR, Result};
use crate::ir::{Base, Inst, Op, Unary};
use crate::syntax::ast::{Binding, Expr, ExprKind, Range, Shaped, Statement, StatementKind, Unroll};

/// The widest swizzle repeats after this many bytes, so a buffer made of such runs starts on one.
const SWIZZLE_BYTES: u32 = 1024;

impl<'p> Elaborator<'p, '_> {
    pub(super) fn block(&mut self, statements: &'p [Statement], mut scope: Scope<'p>) -> Result<Flow> {
        for statement in statements {
            if self.at(statement.span, |this| this.statement(&statement.kind, &mut scope))? == Flow::Jumped {
                return Ok(Flow::Jumped);
            }
        }
        Ok(Flow::Continues)
    }

    fn statement(&mut self, statement: &'p StatementKind, scope: &mut Scope<'p>) -> Result<Flow> {
        match statement {
            StatementKind::Let(binding) => {
                let mut value = self.initial_value(binding, scope)?;
                let is_tensor =
                    binding.ty.is_some() || matches!(binding.value.kind, ExprKind::Reinterpret(_));
                if let (Val::View(view), false) = (&value, is_tensor) {
                    value = self.fresh_view(View::clone(view))?;
                }
                self.note_variable(&binding.name, &value);
                scope.bind(&binding.name.text, value);
            }
            StatementKind::Const(binding) => scope.bind(&binding.name.text, self.constant(binding, scope)?),
            StatementKind::Var(binding) => {
                let value = self.initial_value(binding, scope)?;
                let value = self.at(binding.value.span, |this| this.operand(&value))?;
                let place = self.variable(&binding.name.text, &value)?;
                self.note_variable(&binding.name, &place);
                scope.bind(&binding.name.text, place);
            }
            StatementKind::Shared { name, ty } => scope.bind(&name.text, self.shared(&name.text, ty, scope)?),
            StatementKind::Function(function) => {
                scope.bind(&function.name.text, Val::Function(function, scope.clone()))
            }
            StatementKind::Assign { target, op, value } => {
                let place = self.place(target, scope)?;
                let mut value = self.eval(value, scope)?;
                if let Some(op) = op {
                    let old = self.read(&as_memory(&place))?;
                    value = self.binary(*op, &old, &value)?;
                }
                self.write(&place, &value)?;
            }
            StatementKind::If { condition, then, otherwise } => {
                let arm =
                    |this: &mut Self, taken| this.block(if taken { then } else { otherwise }, scope.clone());
                return match self.eval_condition(condition, scope)? {
                    Ok(taken) => arm(self, taken),
                    Err(condition) => self.branch(condition, arm),
                };
            }
            StatementKind::For { range, unroll, body } => return self.for_loop(range, unroll, body, scope),
            StatementKind::While { condition, body } => self.while_loop(condition, body, scope)?,
            StatementKind::Break | StatementKind::Continue => {
                let Some([leave, again]) = self.frame.innermost_loop.clone() else {
                    return self.fail("this is outside any loop");
                };
                return Ok(self.jump(if matches!(statement, StatementKind::Break) { leave } else { again }));
            }
            StatementKind::Return(value) => return self.return_statement(value.as_ref(), scope),
            StatementKind::Expr(expr @ Expr { kind: ExprKind::Call { .. }, .. }) => {
                _ = self.eval(expr, scope)?
            }
            StatementKind::Expr(_) => {
                return self.fail("this expression has no effect; assign it, or `return` it");
            }
        }
        Ok(Flow::Continues)
    }

    fn initial_value(&mut self, binding: &'p Binding, scope: &Scope<'p>) -> Result<Val<'p>> {
        let value = self.eval(&binding.value, scope)?;
        self.at(binding.value.span, |this| match (&binding.ty, &value) {
            (_, Val::Nothing) => this.mismatch("a value", &value),
            (Some(ty), _) => {
                let fitted = this.fit(&value, ty, &mut Vec::new(), &mut scope.clone())?;
                if let ExprKind::Shaped { kind: Shaped::Tile, dims, .. } = &ty.kind {
                    this.set_rank(&fitted, Rank::of(dims.len()));
                }
                Ok(fitted)
            }
            (None, _) => Ok(value.clone()),
        })
    }

    pub(super) fn constant(&mut self, binding: &'p Binding, scope: &Scope<'p>) -> Result<Val<'p>> {
        if let Some(ExprKind::Shaped { kind: Shaped::Tensor, element, dims }) =
            binding.ty.as_ref().map(|ty| &ty.kind)
        {
            return self.constant_tensor(element, dims, &binding.value, scope);
        }
        let value = self.initial_value(binding, scope)?;
        let unknown = |this: &Self, leaf: &Val| match *leaf {
            Val::Run(value) => this.ir.kernel.values[value].constant.is_none(),
            _ => matches!(leaf, Val::View(_)),
        };
        if self.any_leaf(&value, unknown)? {
            return self.at(binding.value.span, |this| {
                this.fail("this is not known at compile time; name it with `let`")
            });
        }
        Ok(value)
    }

    fn shared(&mut self, name: &str, ty: &'p Expr, scope: &Scope<'p>) -> Result<Val<'p>> {
        let ExprKind::Shaped { kind: Shaped::Tensor, element, dims } = &ty.kind else {
            return self.fail("shared memory is declared as a tensor, as in `shared sums: tensor<f32>[32]`");
        };
        let element = self.eval_element(element, scope)?;
        let sizes = self.each(dims, |this, dim| this.eval_count(dim, scope, 1, i32::MAX as usize))?;
        let bytes = sizes.iter().fold(element.bytes(), |bytes, &size| bytes.saturating_mul(size as u32));
        let limit = self.ir.chip().block_shared_bytes();
        if bytes > limit {
            return self.fail(format!(
                "`{name}` is larger than the {limit} bytes that a block has on {}",
                self.ir.chip()
            ));
        }
        let alignment = if bytes.is_multiple_of(SWIZZLE_BYTES) { SWIZZLE_BYTES } else { 16 };
        let buffer = self.ir.shared(name, bytes, alignment);
        let start = self.ir.address(Base::Shared(buffer));
        let sizes: Vec<_> = sizes.iter().map(|&size| Val::Int(size as i128)).collect();
        Ok(self.dense_view(start, element, &sizes)?.into())
    }

    pub(super) fn eval_condition(
        &mut self,
        expr: &'p Expr,
        scope: &Scope<'p>,
    ) -> Result<std::result::Result<bool, crate::ir::Value>> {
        let value = self.eval(expr, scope)?;
        self.at(expr.span, |this| this.condition(&value))
    }

    pub(super) fn range_bounds(&mut self, range: &'p Range, scope: &Scope<'p>) -> Result<[Val<'p>; 3]> {
        let step = range.step.as_ref().map_or(Ok(Val::Int(1)), |step| self.eval(step, scope))?;
        if self.known_integer(&step).is_some_and(|step| step <= 0) {
            return self.fail("the step of a range must be positive");
        }
        Ok([self.eval(&range.first, scope)?, self.eval(&range.end, scope)?, step])
    }

    /// The indices of a range whose bounds must be known at compile time.
    pub(super) fn known_indices(&self, [first, end, step]: &[Val<'p>; 3]) -> Result<Vec<i128>> {
        let (first, end, step) = (self.integer(first)?, self.integer(end)?, self.integer(step)?);
        let indices = std::iter::successors(Some(first), |index| index.checked_add(step))
            .take_while(|&index| index < end);
        let indices: Vec<i128> = indices.take(MAX_VECTOR + 1).collect();
        if indices.len() > MAX_VECTOR {
            return self.fail(format!("this unrolls more than {MAX_VECTOR} times"));
        }
        Ok(indices)
    }

    fn for_loop(
        &mut self,
        range: &'p Range,
        unroll: &'p Unroll,
        body: &'p [Statement],
        scope: &Scope<'p>,
    ) -> Result<Flow> {
        let bounds = self.range_bounds(range, scope)?;
        let turn = |this: &mut Self, index: Val<'p>| {
            let mut scope = scope.clone();
            this.note_variable(&range.index, &index);
            scope.bind(&range.index.text, index);
            this.block(body, scope)
        };
        let label = self.ir.label();
        let unroll = match unroll {
            Unroll::Unstated => None,
            Unroll::By(count) => Some(self.eval_count(count, scope, 1, 1024)? as u32),
            Unroll::Fully => {
                let indices =
                    self.at(range.first.span.to(range.end.span), |this| this.known_indices(&bounds))?;
                return self.escapable(label, |this| {
                    for index in indices {
                        this.spend(4)?;
                        let next = this.ir.label();
                        let jumps = [Op::Break(label), Op::Break(next)];
                        if this
                            .escapable(next, |this| this.in_loop(jumps, |this| turn(this, Val::Int(index))))?
                            == Flow::Jumped
                        {
                            return Ok(Flow::Jumped);
                        }
                    }
                    Ok(Flow::Continues)
                });
            }
        };
        let args = self.unify(&bounds)?;
        let ty = self.ir.ty(args[0]);
        if !ty.element.is_integer() || ty.shape.is_some() {
            return self.fail(format!("a range counts in integers, not `{}`", Ty::Run(ty)));
        }
        let index = self.ir.value(ty);
        let values = &mut self.ir.kernel.values;
        values[index].zero_bits = values[args[0]].zero_bits.min(values[args[2]].zero_bits);
        if self.is_per_thread(args[0]) || self.is_per_thread(args[2]) {
            self.mark_per_thread(&[index]);
        }
        let block = self.repeated(label, &args, |this| turn(this, Val::Run(index)))?;
        self.ir.push(Inst {
            op: Op::For { label, unroll },
            args,
            results: vec![index],
            blocks: vec![block],
            span: self.ir.span,
        });
        Ok(Flow::Continues)
    }

    fn while_loop(&mut self, condition: &'p Expr, body: &'p [Statement], scope: &Scope<'p>) -> Result<()> {
        let label = self.ir.label();
        let block = self.repeated(label, &[], |this| {
            match this.eval_condition(condition, scope)? {
                Ok(true) => {}
                Ok(false) => return Ok(this.jump(Op::Break(label))),
                Err(going) => {
                    let done = this.ir.emit(Op::Unary(Unary::Not), &[going], this.ir.ty(going));
                    this.branch(done, |this, done| {
                        Ok(if done { this.jump(Op::Break(label)) } else { Flow::Continues })
                    })?;
                }
            }
            this.block(body, scope.clone())
        })?;
        self.ir.structured(Op::Loop(label), &[], vec![block]);
        Ok(())
    }
}
