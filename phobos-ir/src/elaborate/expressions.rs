//! Expressions.

use super::control::Flow;
use super::value::{Scope, Val};
use super::{Elaborator, Result};
use crate::ir::{Binary, Compare, Op, Scalar, Unary, Value};
use crate::syntax::ast::{Expr, ExprKind, Infix, Shaped, Subscript};

/// Indexing a vector at run time costs a select for each item. Longer ones must be constants, in memory.
const MAX_SELECTED: usize = 64;

impl<'p> Elaborator<'p, '_> {
    /// The value of an expression. A slice stays a view.
    pub(super) fn eval(&mut self, expr: &'p Expr, scope: &Scope<'p>) -> Result<Val<'p>> {
        let place = self.place(expr, scope)?;
        self.at(expr.span, |this| this.read(&place))
    }

    /// An expression with its variables and memory not yet read, so that it may be assigned to.
    pub(super) fn place(&mut self, expr: &'p Expr, scope: &Scope<'p>) -> Result<Val<'p>> {
        self.at(expr.span, |this| match this.place_of_kind(&expr.kind, scope)? {
            Val::Constant(index) => this.constant_view(index).map(Val::from),
            place => Ok(place),
        })
    }

    fn place_of_kind(&mut self, kind: &'p ExprKind, scope: &Scope<'p>) -> Result<Val<'p>> {
        match kind {
            &ExprKind::Int(number) => Ok(Val::Int(number)),
            &ExprKind::Float(number) => Ok(Val::Float(number)),
            &ExprKind::Bool(truth) => Ok(Val::Bool(truth)),
            ExprKind::Text(text) => Ok(Val::Text(text)),
            ExprKind::Name(name) => self.lookup(name, scope),
            ExprKind::Negate(operand) | ExprKind::Not(operand) => {
                let operand = self.eval(operand, scope)?;
                self.unary(if matches!(kind, ExprKind::Not(_)) { Unary::Not } else { Unary::Neg }, &operand)
            }
            ExprKind::Infix(op, operands) => self.infix(*op, operands, scope),
            ExprKind::Reinterpret(operands) => self.reinterpretation(operands, scope),
            ExprKind::Choose(parts) => self.choice(parts, scope),
            ExprKind::Member(owner, name) => {
                let owner = self.place(owner, scope)?;
                self.at(name.span, |this| this.member(&owner, &name.text))
            }
            ExprKind::Subscript(owner, subscripts) => {
                let owner = self.place(owner, scope)?;
                self.subscripted(owner, subscripts, scope)
            }
            ExprKind::Call { callee, option, arguments } => {
                self.call(callee, option.as_ref(), arguments, scope)
            }
            ExprKind::List(items) => {
                Ok(Val::Vec(self.each(items, |this, item| this.eval(item, scope))?.into()))
            }
            ExprKind::Comprehension(item, range) => {
                let bounds = self.range_bounds(range, scope)?;
                let items = self.each(self.known_indices(&bounds)?, |this, index| {
                    let mut scope = scope.clone();
                    scope.bind(&range.index.text, Val::Int(index));
                    this.eval(item, &scope)
                })?;
                if items.is_empty() {
                    self.fail("a vector cannot be empty")
                } else {
                    Ok(Val::Vec(items.into()))
                }
            }
            ExprKind::Shaped { kind, element, dims } => {
                self.shaped_type(*kind, element, dims, scope).map(Val::Type)
            }
        }
    }

    fn infix(&mut self, op: Infix, [left, right]: &'p [Expr; 2], scope: &Scope<'p>) -> Result<Val<'p>> {
        let left = self.eval(left, scope)?;
        match op {
            Infix::Arithmetic(op) => self.eval(right, scope).and_then(|right| self.binary(op, &left, &right)),
            Infix::Compare(op) => self.eval(right, scope).and_then(|right| self.compare(op, &left, &right)),
            Infix::And | Infix::Or => self.short_circuit(op == Infix::And, left, right, scope),
        }
    }

    /// `&&` or `||`. The right side is evaluated only where the left leaves the answer open.
    fn short_circuit(
        &mut self,
        and: bool,
        left: Val<'p>,
        right: &'p Expr,
        scope: &Scope<'p>,
    ) -> Result<Val<'p>> {
        let combine = |this: &mut Self| {
            let right = this.eval(right, scope)?;
            let both = this.binary(if and { Binary::And } else { Binary::Or }, &left, &right)?;
            match this.type_of(&both).flattened().0 {
                super::value::Ty::Run(ty) if ty.element == Scalar::Bool => Ok(both),
                _ => this.mismatch("`bool`", &right),
            }
        };
        if matches!(left, Val::Vec(_) | Val::View(_)) || self.is_tile(&left) {
            return combine(self);
        }
        let decided = match self.condition(&left)? {
            Ok(truth) if truth != and => return Ok(Val::Bool(truth)),
            Ok(_) => return combine(self),
            Err(decided) => decided,
        };
        let mark = self.variables.writes.len();
        let (block, both) = self.conditional(&[decided], combine)?;
        let harmless = |op: &Op| op.is_pure() || matches!(op, Op::Get(_));
        let may_fault = |inst: &crate::ir::Inst| {
            matches!(inst.op, Op::Binary(Binary::Div | Binary::Rem | Binary::Shl | Binary::Shr))
                && self.ir.known(inst.args[1]).is_none()
        };
        if self.is_tile(&both) || block.iter().all(|inst| harmless(&inst.op) && !may_fault(inst)) {
            block.into_iter().for_each(|inst| self.ir.push(inst));
            self.forget_writes_since(mark);
            return Ok(both);
        }
        let answer = self.variable("answer", &left)?;
        let mut block = Some(block);
        self.branch(decided, |this, truth| {
            if truth == and {
                block.take().into_iter().flatten().for_each(|inst| this.ir.push(inst));
                this.write(&answer, &both)?;
            }
            Ok(Flow::Continues)
        })?;
        self.forget_writes_since(mark);
        self.read(&answer)
    }

    fn choice(&mut self, [condition, yes, no]: &'p [Expr; 3], scope: &Scope<'p>) -> Result<Val<'p>> {
        let condition = match self.eval_condition(condition, scope)? {
            Ok(taken) => return self.eval(if taken { yes } else { no }, scope),
            Err(condition) => condition,
        };
        let mut chosen = Val::Nothing;
        self.branch(condition, |this, taken| {
            let arm = if taken { yes } else { no };
            let value = this.eval(arm, scope)?;
            this.at(arm.span, |this| {
                if taken {
                    this.carrier(&value).map(|carrier| chosen = carrier)
                } else {
                    this.write(&chosen, &value)
                }
            })?;
            Ok(Flow::Continues)
        })?;
        self.read(&chosen)
    }

    fn reinterpretation(&mut self, [value, ty]: &'p [Expr; 2], scope: &Scope<'p>) -> Result<Val<'p>> {
        let ExprKind::Shaped { kind: Shaped::Tensor, element, dims } = &ty.kind else {
            let (value, ty) = (self.eval(value, scope)?, self.eval_type(ty, scope)?);
            return self.reinterpret(&value, &ty);
        };
        let place = self.place(value, scope)?;
        let start = self.start_of(&place)?;
        let element = self.eval_element(element, scope)?;
        let sizes = self.each(dims, |this, dim| this.eval(dim, scope))?;
        let mut reshaped = self.dense_view(start, element, &sizes)?;
        // A row that is missing is missing in any shape.
        if let Val::View(source) = &place {
            (reshaped.indexed, reshaped.of_tile) = (source.indexed.clone(), source.of_tile);
        }
        Ok(reshaped.into())
    }

    fn subscripted(
        &mut self,
        owner: Val<'p>,
        subscripts: &'p [Subscript],
        scope: &Scope<'p>,
    ) -> Result<Val<'p>> {
        let Some((first, rest)) = subscripts.split_first() else { return Ok(owner) };
        let items = match &owner {
            Val::Vec(items) => items,
            Val::View(view) => return self.subscript_view(view, subscripts, scope),
            Val::Table(views) => return self.subscript_table(views, subscripts, scope),
            &Val::Slot(local) if self.is_tile(&owner) => {
                let view = self.view_of_tile(local, subscripts.len())?;
                return self.subscript_view(&view, subscripts, scope);
            }
            _ if self.is_tile(&owner) => return self.fail("to index a tile, declare it with `var`"),
            _ => return self.mismatch("a vector, a tile or a tensor", &owner),
        };
        let bound =
            |this: &mut Self, expr: &'p Expr, least: usize| this.eval_count(expr, scope, least, items.len());
        let (start, end) = match first {
            Subscript::Index(expr) => {
                let index = self.eval(expr, scope)?;
                let item = self.at(expr.span, |this| match this.known_integer(&index) {
                    Some(_) => Ok(items[this.count(&index, 0, items.len() - 1)?].clone()),
                    None => match this.index_value(&index)? {
                        index if items.len() > MAX_SELECTED => this.look_up(&owner, index),
                        index => this.select_item(items, index),
                    },
                })?;
                return self.subscripted(item, rest, scope);
            }
            Subscript::Between(start, end) => (
                start.as_ref().map_or(Ok(0), |start| bound(self, start, 0))?,
                end.as_ref().map_or(Ok(items.len()), |end| bound(self, end, 1))?,
            ),
            Subscript::Run(start, length) => {
                let start = bound(self, start, 0)?;
                (start, start + bound(self, length, 1)?)
            }
        };
        if start >= end || end > items.len() {
            return self.fail(format!("items {start} to {end} are not within a vector of {}", items.len()));
        }
        Ok(Val::Vec(
            self.each(&items[start..end], |this, item| this.subscripted(item.clone(), rest, scope))?.into(),
        ))
    }

    fn select_item(&mut self, items: &[Val<'p>], index: Value) -> Result<Val<'p>> {
        let mut chosen = self.read(&items[0])?;
        for (position, item) in items.iter().enumerate().skip(1) {
            let here = self.compare(Compare::Eq, &Val::Run(index), &Val::Int(position as i128))?;
            let item = self.read(item)?;
            chosen = self.select(&here, &item, &chosen)?;
        }
        Ok(chosen)
    }
}
