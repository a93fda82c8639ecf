//! What an expression stands for while a kernel is being elaborated.

use std::fmt;
use std::rc::Rc;

use super::views::View;
use crate::ir::{Local, Type, Value};
use crate::syntax::ast;

#[derive(Clone)]
pub(super) enum Val<'p> {
    /// What a function with no result gives.
    Nothing,
    Bool(bool),
    /// A compile-time number, which takes the type of whatever it meets.
    Int(i128),
    Float(f64),
    Text(&'p str),
    /// A scalar or a tile at run time.
    Run(Value),
    /// One scalar or tile of a `var`.
    Slot(Local),
    /// Never empty.
    Vec(Rc<[Val<'p>]>),
    Record(&'p ast::Record, Rc<[Val<'p>]>),
    View(Rc<View>),
    /// One of the kernel's constants in memory. Naming it gives a view.
    Constant(usize),
    /// A `table` parameter: the addresses, and the tensor that would lie at address 0.
    Table(Rc<[View; 2]>),
    Type(Ty<'p>),
    Function(&'p ast::Function, Scope<'p>),
    Builtin(&'p str),
    Module(usize),
    /// `ctx`, `ctx.block`, `ctx.blocks` or `chip`.
    Namespace(&'static str),
}

#[derive(Clone)]
pub(super) enum Ty<'p> {
    /// A scalar or a tile.
    Run(Type),
    Vec(Rc<Ty<'p>>, usize),
    /// With the module that declares it.
    Record(&'p ast::Record, usize),
    /// `int`, `type`, `fn`, `module` or `any`: the types of what exists only at compile time.
    Meta(&'static str),
}

impl Ty<'_> {
    pub fn same(&self, other: &Ty) -> bool {
        match (self, other) {
            (Ty::Run(a), Ty::Run(b)) => a == b,
            (Ty::Vec(a, m), Ty::Vec(b, n)) => m == n && a.same(b),
            (Ty::Record(a, _), Ty::Record(b, _)) => std::ptr::eq(*a, *b),
            (Ty::Meta(a), Ty::Meta(b)) => a == b,
            _ => false,
        }
    }

    /// The innermost type of nested vectors, and how many of it they hold.
    pub fn flattened(&self) -> (&Self, usize) {
        let Ty::Vec(item, length) = self else { return (self, 1) };
        let (leaf, count) = item.flattened();
        (leaf, count.saturating_mul(*length))
    }
}

impl fmt::Display for Ty<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Ty::Run(ty) => ty.fmt(f),
            Ty::Vec(item, length) => write!(f, "vec<{item}, {length}>"),
            Ty::Record(record, _) => f.write_str(&record.name.text),
            Ty::Meta(name) => f.write_str(name),
        }
    }
}

impl<'p> Val<'p> {
    pub fn vector(values: impl IntoIterator<Item = Value>) -> Self {
        Val::Vec(values.into_iter().map(Val::Run).collect())
    }

    /// The items of a vector, or the fields of a record.
    pub fn parts(&self) -> Option<&[Val<'p>]> {
        match self {
            Val::Vec(parts) | Val::Record(_, parts) => Some(parts),
            _ => None,
        }
    }

    /// A vector or record like this one, made of other parts.
    pub fn with_parts(&self, parts: Vec<Val<'p>>) -> Self {
        match self {
            Val::Record(record, _) => Val::Record(record, parts.into()),
            _ => Val::Vec(parts.into()),
        }
    }
}

/// The names that are visible at a point in the source. Binding a name makes a new scope and leaves
/// the old one as it was, which is what lets a nested function capture it.
#[derive(Clone)]
pub(super) struct Scope<'p> {
    pub module: usize,
    innermost: Option<Rc<Bound<'p>>>,
}

struct Bound<'p> {
    name: &'p str,
    value: Val<'p>,
    outer: Option<Rc<Bound<'p>>>,
}

impl<'p> Scope<'p> {
    pub fn of_module(module: usize) -> Self {
        Self { module, innermost: None }
    }

    pub fn bind(&mut self, name: &'p str, value: Val<'p>) {
        self.innermost = Some(Rc::new(Bound { name, value, outer: self.innermost.take() }));
    }

    /// The bindings, innermost first.
    pub fn bindings(&self) -> impl Iterator<Item = (&'p str, &Val<'p>)> {
        std::iter::successors(self.innermost.as_deref(), |bound| bound.outer.as_deref())
            .map(|b| (b.name, &b.value))
    }
}
