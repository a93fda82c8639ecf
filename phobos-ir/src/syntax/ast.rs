//! The syntax tree. Types are compile-time values, so they are expressions too.

use crate::Span;
use crate::ir::{Binary, Compare};

#[derive(Clone, Debug)]
pub(crate) struct Name {
    pub text: String,
    pub span: Span,
}

#[derive(Debug, Default)]
pub(crate) struct File {
    pub imports: Vec<Import>,
    pub items: Vec<Item>,
    pub kernels: Vec<Kernel>,
}

/// Without an alias, an import brings the other file's own items into scope.
#[derive(Debug)]
pub(crate) struct Import {
    pub path: Name,
    pub alias: Option<Name>,
}

#[derive(Debug)]
pub(crate) enum Item {
    Const(Binding),
    /// A constant that a setting may replace, and must if it has no default.
    Param {
        name: Name,
        default: Option<Expr>,
    },
    Function(Function),
    Record(Record),
}

impl Item {
    pub fn name(&self) -> &Name {
        match self {
            Item::Const(Binding { name, .. }) | Item::Param { name, .. } => name,
            Item::Function(Function { name, .. }) | Item::Record(Record { name, .. }) => name,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Binding {
    pub name: Name,
    pub ty: Option<Expr>,
    pub value: Expr,
}

/// A parameter of a kernel or function, or a field of a record.
#[derive(Debug)]
pub(crate) struct Field {
    pub name: Name,
    pub ty: Expr,
    /// Declared `var`: the function works on the caller's variable.
    pub by_reference: bool,
    /// What follows `stride`, after the type of a kernel's tensor.
    pub row_stride: Option<Expr>,
}

#[derive(Debug)]
pub(crate) struct Function {
    pub name: Name,
    /// Types and lengths that are inferred from the arguments.
    pub generics: Vec<Name>,
    pub parameters: Vec<Field>,
    pub result: Option<Expr>,
    pub body: Vec<Statement>,
}

#[derive(Debug)]
pub(crate) struct Record {
    pub name: Name,
    pub fields: Vec<Field>,
}

#[derive(Debug)]
pub(crate) struct Kernel {
    pub name: Name,
    pub attributes: Vec<Attribute>,
    pub parameters: Vec<Field>,
    pub body: Vec<Statement>,
}

#[derive(Debug)]
pub(crate) struct Attribute {
    pub name: Name,
    pub arguments: Vec<Argument>,
}

/// `value`, `name = value`, or in an attribute `name in value`.
#[derive(Debug)]
pub(crate) struct Argument {
    pub name: Option<Name>,
    pub value: Expr,
}

#[derive(Debug)]
pub(crate) struct Statement {
    pub kind: StatementKind,
    pub span: Span,
}

#[derive(Debug)]
pub(crate) enum StatementKind {
    Let(Binding),
    Var(Binding),
    Const(Binding),
    Shared { name: Name, ty: Expr },
    Function(Function),
    Assign { target: Expr, op: Option<Binary>, value: Expr },
    If { condition: Expr, then: Vec<Statement>, otherwise: Vec<Statement> },
    For { range: Box<Range>, unroll: Unroll, body: Vec<Statement> },
    While { condition: Expr, body: Vec<Statement> },
    Break,
    Continue,
    Return(Option<Expr>),
    Expr(Expr),
}

/// `index in range(first, end[, step])`
#[derive(Debug)]
pub(crate) struct Range {
    pub index: Name,
    pub first: Expr,
    pub end: Expr,
    pub step: Option<Expr>,
}

#[derive(Debug)]
pub(crate) enum Unroll {
    Unstated,
    Fully,
    By(Expr),
}

#[derive(Debug)]
pub(crate) struct Expr {
    pub kind: ExprKind,
    pub span: Span,
}

#[derive(Debug)]
pub(crate) enum ExprKind {
    Int(i128),
    Float(f64),
    Bool(bool),
    Text(String),
    Name(String),
    Negate(Box<Expr>),
    Not(Box<Expr>),
    Infix(Infix, Box<[Expr; 2]>),
    /// `value as type`
    Reinterpret(Box<[Expr; 2]>),
    /// `if condition { yes } else { no }`
    Choose(Box<[Expr; 3]>),
    Member(Box<Expr>, Name),
    Subscript(Box<Expr>, Vec<Subscript>),
    Call {
        callee: Box<Expr>,
        option: Option<CallOption>,
        arguments: Vec<Argument>,
    },
    List(Vec<Expr>),
    /// `[item for index in range(..)]`
    Comprehension(Box<Expr>, Box<Range>),
    /// `vec<T, N..>`, `tile<T>[dims]`, `tensor<T>[dims]` or `table<T>[dims]`
    Shaped {
        kind: Shaped,
        element: Box<Expr>,
        dims: Vec<Expr>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Infix {
    Arithmetic(Binary),
    Compare(Compare),
    And,
    Or,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Shaped {
    Vec,
    Tile,
    Tensor,
    Table,
}

#[derive(Debug)]
pub(crate) enum CallOption {
    /// `load<stream>(..)`
    Word(Name),
    /// `sum<over ctx.lane>(..)`, with the name after the dot.
    Over(Name),
}

#[derive(Debug)]
pub(crate) enum Subscript {
    Index(Expr),
    /// `first : end`, either of which may be left out.
    Between(Option<Expr>, Option<Expr>),
    /// `first :+ length`
    Run(Expr, Expr),
}
