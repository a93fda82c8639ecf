//! Types: evaluating them, fitting values to them, and reading one type's bits as another's.

use std::rc::Rc;

use super::overwrites::as_memory;
use super::value::{Scope, Ty, Val};
use super::{Elaborator, MAX_VECTOR, Result};
use crate::ir::{Op, Scalar, Type, Value};
use crate::syntax::ast::{Expr, ExprKind, Name, Shaped};

/// The most elements in a tile.
const MAX_TILE: usize = 1 << 20;

impl<'p> Elaborator<'p, '_> {
    pub(super) fn eval_type(&mut self, expr: &'p Expr, scope: &Scope<'p>) -> Result<Ty<'p>> {
        self.at(expr.span, |this| match this.eval(expr, scope)? {
            Val::Type(ty) => Ok(ty),
            other => this.mismatch("a type", &other),
        })
    }

    pub(super) fn eval_element(&mut self, expr: &'p Expr, scope: &Scope<'p>) -> Result<Scalar> {
        self.at(expr.span, |this| match this.eval_type(expr, scope)? {
            Ty::Run(Type { element, shape: None }) => Ok(element),
            other => this.mismatch("a scalar type", &Val::Type(other)),
        })
    }

    /// A compile-time integer from `least` to `most`.
    pub(super) fn eval_count(
        &mut self,
        expr: &'p Expr,
        scope: &Scope<'p>,
        least: usize,
        most: usize,
    ) -> Result<usize> {
        let value = self.eval(expr, scope)?;
        self.at(expr.span, |this| this.count(&value, least, most))
    }

    pub(super) fn count(&self, value: &Val<'p>, least: usize, most: usize) -> Result<usize> {
        let number = self.integer(value)?;
        let fitting = usize::try_from(number).ok().filter(|count| (least..=most).contains(count));
        fitting.map_or_else(
            || self.fail(format!("expected a number from {least} to {most}, found {number}")),
            Ok,
        )
    }

    pub(super) fn known_integer(&self, value: &Val<'p>) -> Option<i128> {
        match *value {
            Val::Int(number) => Some(number),
            Val::Run(value) if self.ir.ty(value).element.is_integer() => self.ir.known(value),
            _ => None,
        }
    }

    pub(super) fn integer(&self, value: &Val<'p>) -> Result<i128> {
        self.known_integer(value).map_or_else(|| self.mismatch("an integer known at compile time", value), Ok)
    }

    pub(super) fn shaped_type(
        &mut self,
        kind: Shaped,
        element: &'p Expr,
        dims: &'p [Expr],
        scope: &Scope<'p>,
    ) -> Result<Ty<'p>> {
        let most = if kind == Shaped::Vec { MAX_VECTOR } else { MAX_TILE };
        match kind {
            Shaped::Tensor => return self.fail("a tensor type belongs on a parameter, a `shared` or a `const`, or after `as`; a `var` holds a `tile` or a `vec`"),
            Shaped::Table => return self.fail("a table type belongs on a kernel's parameter; a function takes it as `any`"),
            Shaped::Vec | Shaped::Tile => {}
        }
        let sizes = self.each(dims, |this, dim| this.eval_count(dim, scope, 1, most))?;
        if kind == Shaped::Tile {
            let element = self.eval_element(element, scope)?;
            return self.tile_type(element, &sizes).map(Ty::Run);
        }
        let item = self.eval_type(element, scope)?;
        let ty = sizes.iter().rev().fold(item, |item, &length| Ty::Vec(Rc::new(item), length));
        if sizes.is_empty() || ty.flattened().1 > most {
            return self.fail(format!("a vector needs a length, and holds at most {most} items"));
        }
        Ok(ty)
    }

    pub(super) fn tile_type(&self, element: Scalar, sizes: &[usize]) -> Result<Type> {
        let [rows, columns] = match *sizes {
            [length] => [1, length],
            [rows, columns] => [rows, columns],
            _ => return self.fail(format!("a tile has one or two dimensions, not {}", sizes.len())),
        };
        if !(1..=MAX_TILE).contains(&rows.saturating_mul(columns)) {
            return self.fail(format!("a tile holds from 1 to {MAX_TILE} elements, not {rows} x {columns}"));
        }
        Ok(Type::tile(element, [rows as u32, columns as u32]))
    }

    /// The type that a `var` of this value would have.
    pub(super) fn type_of(&self, value: &Val<'p>) -> Ty<'p> {
        let scalar = |element: Scalar| Ty::Run(element.into());
        match value {
            Val::Bool(_) => scalar(Scalar::Bool),
            Val::Int(number) if i32::try_from(*number).is_ok() => scalar(Scalar::I32),
            Val::Int(_) => scalar(Scalar::I64),
            Val::Float(_) => scalar(Scalar::F32),
            Val::Run(value) => Ty::Run(self.ir.ty(*value)),
            Val::Slot(local) => Ty::Run(self.ir.kernel.locals[*local].ty),
            Val::Vec(items) => {
                let typed = items.iter().find(|item| !matches!(item, Val::Int(_) | Val::Float(_)));
                let float = items.iter().find(|item| matches!(item, Val::Float(_)));
                Ty::Vec(Rc::new(self.type_of(typed.or(float).unwrap_or(&items[0]))), items.len())
            }
            Val::Record(record, _) => Ty::Record(record, record.name.span.file as usize),
            Val::Type(_) => Ty::Meta("type"),
            Val::Function(..) | Val::Builtin(_) => Ty::Meta("fn"),
            Val::Module(_) => Ty::Meta("module"),
            _ => Ty::Meta("any"),
        }
    }

    pub(super) fn describe(&self, value: &Val<'p>) -> String {
        match value {
            Val::Nothing => "nothing".to_owned(),
            Val::Int(number) => format!("the number {number}"),
            Val::Float(number) => format!("the number {number:?}"),
            Val::Table(_) => "a table of addresses".to_owned(),
            Val::Text(_) => "a string".to_owned(),
            Val::View(view) => format!("`{}`", self.view_type_name(view)),
            Val::Type(ty) => format!("the type `{ty}`"),
            Val::Function(..) | Val::Builtin(_) => "a function".to_owned(),
            Val::Module(module) => {
                self.program.sources.files().nth(*module).map_or("", |(name, _)| name).to_owned()
            }
            Val::Namespace(path) => format!("`{path}`"),
            _ => format!("`{}`", self.type_of(value)),
        }
    }

    pub(super) fn mismatch<T>(&self, expected: &str, found: &Val<'p>) -> Result<T> {
        self.fail(format!("expected {expected}, found {}", self.describe(found)))
    }

    /// Gives a value the type `ty`. Literals adopt it, narrower numbers of the same kind widen, and a
    /// scalar fills a vector or tile. Nothing that could lose information happens without a cast.
    pub(super) fn coerce(&mut self, value: &Val<'p>, ty: &Ty<'p>) -> Result<Val<'p>> {
        match (ty, value) {
            (Ty::Meta("any"), _) => Ok(value.clone()),
            (Ty::Meta("int"), _) => self.integer(value).map(Val::Int),
            (Ty::Run(ty), _) => self.coerce_run(value, *ty).map(Val::Run),
            (Ty::Vec(..), Val::View(view)) => {
                let loaded = self.load_run(view, None)?;
                self.coerce(&loaded, ty)
            }
            (Ty::Vec(item, length), Val::Vec(items)) if items.len() == *length => {
                Ok(Val::Vec(self.each(items.iter(), |this, part| this.coerce(part, item))?.into()))
            }
            (Ty::Vec(item, length), Val::Bool(_) | Val::Int(_) | Val::Float(_) | Val::Run(_)) => {
                self.spend(*length)?;
                Ok(Val::Vec(vec![self.coerce(value, item)?; *length].into()))
            }
            _ if self.type_of(value).same(ty) => Ok(value.clone()),
            _ => self.mismatch(&format!("`{ty}`"), value),
        }
    }

    pub(super) fn coerce_run(&mut self, value: &Val<'p>, ty: impl Into<Type>) -> Result<Value> {
        let ty: Type = ty.into();
        let element = ty.element;
        let given = match *value {
            Val::Bool(truth) if element == Scalar::Bool => self.ir.constant(element, truth.into()),
            Val::Int(number) if element.is_float() => self.ir.float(element, number as f64),
            Val::Int(number) if element.is_integer() => {
                let (least, most) = element.limits();
                if !(least..=most).contains(&number) {
                    return self.fail(format!("{number} does not fit in `{element}`"));
                }
                self.ir.constant(element, number as u64)
            }
            Val::Float(number) if element.is_float() => self.ir.float(element, number),
            Val::View(ref view) if ty.shape.is_some() => {
                let loaded = Val::Run(self.load_tile(view)?);
                return self.coerce_run(&loaded, ty);
            }
            Val::Run(given) if widens(self.ir.ty(given).element, element) => self.ir.convert(given, element),
            Val::Run(sum) if self.unsigned_sums.contains(&sum) && widens(Scalar::U32, element) => {
                self.ir.convert(sum, element)
            }
            Val::Run(_) | Val::Int(_) | Val::Float(_) | Val::Bool(_) => {
                let remedy = match (element, value) {
                    (Scalar::Bool, _) => "compare it, as in `x != 0`".to_owned(),
                    (_, Val::Float(_)) => {
                        "cast the integer that it meets, as in `f32(n)`, or start a variable at `0.0`"
                            .to_owned()
                    }
                    _ => format!("convert it with `{element}(..)`"),
                };
                return self.fail(format!("expected `{ty}`, found {}; {remedy}", self.describe(value)));
            }
            _ => return self.mismatch(&format!("`{ty}`"), value),
        };
        match (self.ir.ty(given).shape, ty.shape) {
            (None, _) => {}
            (Some(from), Some(to)) if (0..2).all(|axis| from[axis] == to[axis] || from[axis] == 1) => {}
            (_, None) => {
                let remedy = if element == Scalar::Bool {
                    "choose element by element with `where`"
                } else {
                    "reduce it with `sum` or `max`, or use a tile here"
                };
                return self.fail(format!("expected one `{ty}`, found {}; {remedy}", self.describe(value)));
            }
            _ => return self.mismatch(&format!("`{ty}`"), value),
        }
        Ok(self.ir.emit(Op::Broadcast, &[given], ty))
    }

    /// A scalar or tile in the type that it has, or that a literal has by default.
    pub(super) fn materialize(&mut self, value: &Val<'p>) -> Result<Value> {
        match self.type_of(value) {
            Ty::Run(ty) => self.coerce_run(value, ty),
            _ => self.mismatch("a scalar or a tile", value),
        }
    }

    /// Fits a value to a declared type, binding in `scope` what the declaration leaves open: a
    /// function's `generics`, and the unknown dimensions of a tensor.
    pub(super) fn fit(
        &mut self,
        value: &Val<'p>,
        declared: &'p Expr,
        generics: &mut Vec<&'p Name>,
        scope: &mut Scope<'p>,
    ) -> Result<Val<'p>> {
        let ExprKind::Shaped { kind: Shaped::Tensor, element, dims } = &declared.kind else {
            let value = match (value, &declared.kind) {
                _ if !mentions(declared, generics) => value.clone(),
                (Val::View(view), ExprKind::Shaped { kind: Shaped::Vec, .. }) => self.load_run(view, None)?,
                _ => self.operand(value)?,
            };
            infer(declared, self.type_of(&value), generics, scope);
            if mentions(declared, generics) {
                return self.mismatch(&format!("`{}`", self.program.sources.text(declared.span)), &value);
            }
            let ty = self.eval_type(declared, scope)?;
            return self.coerce(&value, &ty);
        };
        let Val::View(view) = value else { return self.mismatch("a tensor", value) };
        infer(element, Ty::Run(view.element.into()), generics, scope);
        let mut fits = view.axes.len() == dims.len() && self.eval_element(element, scope)? == view.element;
        for (dim, axis) in dims.iter().zip(&view.axes) {
            let length = self.number(axis.length);
            match &dim.kind {
                ExprKind::Name(name) if name == "_" => {}
                ExprKind::Name(name) if take(generics, name) || self.find(name, scope)?.is_none() => {
                    scope.bind(name, length)
                }
                _ => {
                    let wanted = self.eval(dim, scope)?;
                    fits &= self
                        .known_integer(&wanted)
                        .zip(self.known_integer(&length))
                        .is_none_or(|(a, b)| a == b);
                }
            }
        }
        if fits {
            Ok(as_memory(value))
        } else {
            self.mismatch(&format!("`{}`", self.program.sources.text(declared.span)), value)
        }
    }

    /// An integer as a literal if it is known, so that it can size things.
    pub(super) fn number(&self, value: Value) -> Val<'p> {
        self.ir.known(value).map_or(Val::Run(value), Val::Int)
    }

    /// The scalars of a value, in memory order. They must be of one type.
    pub(super) fn scalars(&mut self, value: &Val<'p>) -> Result<Vec<Value>> {
        let value = if let Val::View(view) = value { self.load_run(view, None)? } else { value.clone() };
        let ty = self.type_of(&value);
        let Ty::Run(Type { element, shape: None }) = *ty.flattened().0 else {
            return self.mismatch("a scalar or a vector of scalars", &value);
        };
        let leaves = self.leaves(&value)?;
        self.each(&leaves, |this, leaf| this.coerce_run(leaf, element))
    }

    /// `value as ty`, for scalars and vectors of one size in bytes, or tiles of one element size.
    pub(super) fn reinterpret(&mut self, value: &Val<'p>, ty: &Ty<'p>) -> Result<Val<'p>> {
        let refuse = |this: &Self| {
            this.fail(format!("cannot read {} as `{ty}`: their sizes differ; `as` keeps the bits, and a cast such as `f32(x)` keeps the value", this.describe(value)))
        };
        let (&Ty::Run(to), count) = ty.flattened() else {
            return self.fail(format!("nothing can be read as `{ty}`"));
        };
        let scalars = match *value {
            Val::Run(tile) if self.ir.ty(tile).shape.is_some() => {
                let from = self.ir.ty(tile);
                if count != 1
                    || from.element.bytes() != to.element.bytes()
                    || to.shape.is_some_and(|_| to.shape != from.shape)
                {
                    return refuse(self);
                }
                return Ok(Val::Run(self.ir.emit(Op::Bitcast, &[tile], from.of(to.element))));
            }
            Val::Int(bits) if bits > i32::MAX.into() && bits <= u32::MAX.into() => {
                vec![self.ir.constant(Scalar::U32, bits as u64)]
            }
            _ => self.scalars(value)?,
        };
        let from = self.ir.ty(scalars[0]).element;
        if from == Scalar::Bool || to.element == Scalar::Bool {
            return self.fail("a `bool` has no bits to read; cast it instead");
        }
        if to.shape.is_some() || scalars.len() * from.bytes() as usize != count * to.element.bytes() as usize
        {
            return refuse(self);
        }
        Ok(arranged(&self.ir.reinterpret(&scalars, to.element), ty))
    }
}

/// Whether every value of `from` is one of `to`, and the two are the same kind of number.
pub(super) fn widens(from: Scalar, to: Scalar) -> bool {
    let same_kind = if from.is_float() { to.is_float() } else { from.is_integer() && to.is_integer() };
    from == to || (same_kind && from.bytes() < to.bytes() && (to.is_signed() || !from.is_signed()))
}

/// Scalars in memory order, nested as `ty` says.
pub(super) fn arranged<'p>(scalars: &[Value], ty: &Ty<'p>) -> Val<'p> {
    match ty {
        Ty::Vec(item, length) => {
            Val::Vec(scalars.chunks(scalars.len() / length).map(|part| arranged(part, item)).collect())
        }
        _ => Val::Run(scalars[0]),
    }
}

fn take(generics: &mut Vec<&Name>, name: &str) -> bool {
    generics.iter().position(|generic| generic.text == name).map(|at| generics.swap_remove(at)).is_some()
}

fn mentions(declared: &Expr, generics: &[&Name]) -> bool {
    match &declared.kind {
        ExprKind::Name(name) => generics.iter().any(|generic| generic.text == *name),
        ExprKind::Shaped { element, dims, .. } => {
            mentions(element, generics) || dims.iter().any(|dim| mentions(dim, generics))
        }
        _ => false,
    }
}

/// Binds the generics that `declared` mentions to the matching parts of `actual`.
fn infer<'p>(declared: &'p Expr, mut actual: Ty<'p>, generics: &mut Vec<&'p Name>, scope: &mut Scope<'p>) {
    let mut bind = |expr: &'p Expr, value: Val<'p>| match &expr.kind {
        ExprKind::Name(name) if take(generics, name) => scope.bind(name, value),
        _ => {}
    };
    match (&declared.kind, &actual) {
        (
            ExprKind::Shaped { kind: Shaped::Tile, element, dims },
            &Ty::Run(Type { element: scalar, shape: Some(shape) }),
        ) => {
            dims.iter()
                .rev()
                .zip(shape.iter().rev())
                .for_each(|(dim, &size)| bind(dim, Val::Int(size.into())));
            bind(element, Val::Type(Ty::Run(scalar.into())));
        }
        (ExprKind::Shaped { kind: Shaped::Vec, element, dims }, _) => {
            for dim in dims {
                let Ty::Vec(item, length) = actual else { return };
                bind(dim, Val::Int(length as i128));
                actual = Ty::clone(&item);
            }
            bind(element, Val::Type(actual));
        }
        _ => bind(declared, Val::Type(actual)),
    }
}
