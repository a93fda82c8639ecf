//! The syntax tree as a list of labelled nodes, for a trace.

use super::ast::*;
use super::expressions::INFIX;
use crate::Span;

pub(crate) struct Node {
    pub depth: usize,
    /// The kind of node, and then whatever names it.
    pub label: String,
    pub span: Span,
}

/// The nodes of some items and a kernel, parents first.
pub(crate) fn outline<'a>(items: impl Iterator<Item = &'a Item>, kernel: &Kernel) -> Vec<Node> {
    let mut outline = Outline::default();
    items.for_each(|item| outline.item(item));
    outline.named("kernel", &kernel.name, |this| {
        for Attribute { name, arguments } in &kernel.attributes {
            this.named("attribute", name, |this| this.arguments(arguments));
        }
        this.fields("parameter", &kernel.parameters);
        this.statements(&kernel.body);
    });
    outline.nodes
}

fn symbol(infix: Infix) -> &'static str {
    INFIX.iter().find(|(.., known)| *known == infix).map_or("", |(symbol, ..)| symbol)
}

#[derive(Default)]
struct Outline {
    nodes: Vec<Node>,
    depth: usize,
}

impl Outline {
    fn node(&mut self, label: impl Into<String>, span: Span, children: impl FnOnce(&mut Self)) {
        self.nodes.push(Node { depth: self.depth, label: label.into(), span });
        self.depth += 1;
        children(self);
        self.depth -= 1;
    }

    fn named(&mut self, kind: &str, name: &Name, children: impl FnOnce(&mut Self)) {
        self.node(format!("{kind} {}", name.text), name.span, children);
    }

    /// A node whose children are all expressions.
    fn over<'a>(&mut self, label: impl Into<String>, span: Span, parts: impl IntoIterator<Item = &'a Expr>) {
        self.node(label, span, |this| this.exprs(parts));
    }

    fn item(&mut self, item: &Item) {
        match item {
            Item::Const(binding) => self.binding("const", binding),
            Item::Param { name, default } => self.named("param", name, |this| this.exprs(default)),
            Item::Function(function) => self.function(function),
            Item::Record(Record { name, fields }) => {
                self.named("record", name, |this| this.fields("field", fields))
            }
        }
    }

    fn binding(&mut self, kind: &str, Binding { name, ty, value }: &Binding) {
        self.named(kind, name, |this| this.exprs(ty.iter().chain([value])));
    }

    fn fields(&mut self, kind: &str, fields: &[Field]) {
        for Field { name, ty, row_stride, .. } in fields {
            self.named(kind, name, |this| this.exprs([ty].into_iter().chain(row_stride)));
        }
    }

    fn function(&mut self, function: &Function) {
        self.named("function", &function.name, |this| {
            function.generics.iter().for_each(|name| this.named("generic", name, |_| {}));
            this.fields("parameter", &function.parameters);
            function.result.iter().for_each(|ty| this.over("result", ty.span, [ty]));
            this.statements(&function.body);
        });
    }

    fn arguments(&mut self, arguments: &[Argument]) {
        for Argument { name, value } in arguments {
            match name {
                Some(name) => self.named("argument", name, |this| this.expr(value)),
                None => self.expr(value),
            }
        }
    }

    fn range(&mut self, Range { index, first, end, step }: &Range) {
        self.named("range", index, |this| this.exprs([first, end].into_iter().chain(step)));
    }

    fn statements(&mut self, statements: &[Statement]) {
        statements.iter().for_each(|statement| self.statement(&statement.kind, statement.span));
    }

    fn statement(&mut self, statement: &StatementKind, span: Span) {
        match statement {
            StatementKind::Let(binding) => self.binding("let", binding),
            StatementKind::Var(binding) => self.binding("var", binding),
            StatementKind::Const(binding) => self.binding("const", binding),
            StatementKind::Shared { name, ty } => self.named("shared", name, |this| this.expr(ty)),
            StatementKind::Function(function) => self.function(function),
            StatementKind::Assign { target, op, value } => {
                let op = op.map_or("", |op| symbol(Infix::Arithmetic(op)));
                self.over(format!("assign {op}="), span, [target, value]);
            }
            StatementKind::If { condition, then, otherwise } => self.node("if", span, |this| {
                this.expr(condition);
                this.node("then", span, |this| this.statements(then));
                if let Some(first) = otherwise.first() {
                    this.node("else", first.span, |this| this.statements(otherwise));
                }
            }),
            StatementKind::For { range, unroll, body } => self.node("for", span, |this| {
                match unroll {
                    Unroll::Unstated => {}
                    Unroll::Fully => this.over("unroll", span, []),
                    Unroll::By(count) => this.over("unroll", span, [count]),
                }
                this.range(range);
                this.statements(body);
            }),
            StatementKind::While { condition, body } => self.node("while", span, |this| {
                this.expr(condition);
                this.statements(body);
            }),
            StatementKind::Break => self.over("break", span, []),
            StatementKind::Continue => self.over("continue", span, []),
            StatementKind::Return(value) => self.over("return", span, value),
            StatementKind::Expr(expr) => self.expr(expr),
        }
    }

    fn exprs<'a>(&mut self, exprs: impl IntoIterator<Item = &'a Expr>) {
        exprs.into_iter().for_each(|expr| self.expr(expr));
    }

    fn expr(&mut self, &Expr { ref kind, span }: &Expr) {
        match kind {
            ExprKind::Int(value) => self.over(format!("literal {value}"), span, []),
            ExprKind::Float(value) => self.over(format!("literal {value:?}"), span, []),
            ExprKind::Bool(value) => self.over(format!("literal {value}"), span, []),
            ExprKind::Text(value) => self.over(format!("literal {value:?}"), span, []),
            ExprKind::Name(name) => self.over(format!("name {name}"), span, []),
            ExprKind::Negate(value) => self.over("operator -", span, [&**value]),
            ExprKind::Not(value) => self.over("operator !", span, [&**value]),
            ExprKind::Infix(op, sides) => self.over(format!("operator {}", symbol(*op)), span, &**sides),
            ExprKind::Reinterpret(sides) => self.over("operator as", span, &**sides),
            ExprKind::Choose(parts) => self.over("choice", span, &**parts),
            ExprKind::Member(owner, name) => self.over(format!("member {}", name.text), span, [&**owner]),
            ExprKind::Subscript(subject, subscripts) => self.node("subscript", span, |this| {
                this.expr(subject);
                for subscript in subscripts {
                    match subscript {
                        Subscript::Index(index) => this.expr(index),
                        Subscript::Between(first, end) => this.over("slice :", span, first.iter().chain(end)),
                        Subscript::Run(first, length) => this.over("slice :+", span, [first, length]),
                    }
                }
            }),
            ExprKind::Call { callee, option, arguments } => self.node("call", span, |this| {
                this.expr(callee);
                match option {
                    Some(CallOption::Word(word)) => this.named("option", word, |_| {}),
                    Some(CallOption::Over(what)) => this.named("over", what, |_| {}),
                    None => {}
                }
                this.arguments(arguments);
            }),
            ExprKind::List(items) => self.over("list", span, items),
            ExprKind::Comprehension(item, range) => self.node("comprehension", span, |this| {
                this.expr(item);
                this.range(range);
            }),
            ExprKind::Shaped { kind, element, dims } => {
                self.over(format!("type {kind:?}").to_lowercase(), span, [&**element].into_iter().chain(dims))
            }
        }
    }
}
