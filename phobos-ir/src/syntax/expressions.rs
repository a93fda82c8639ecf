//! Parses expressions, by precedence climbing.

use super::ast::*;
use super::lexer::Kind;
use super::parser::{Parser, Result};
use crate::ir::{Binary, Compare};

/// Each operator with its precedence, which is Rust's: bit operators bind tighter than comparisons.
pub(super) const INFIX: [(&str, u8, Infix); 18] = [
    ("||", 1, Infix::Or),
    ("&&", 2, Infix::And),
    ("==", 3, Infix::Compare(Compare::Eq)),
    ("!=", 3, Infix::Compare(Compare::Ne)),
    ("<", 3, Infix::Compare(Compare::Lt)),
    ("<=", 3, Infix::Compare(Compare::Le)),
    (">", 3, Infix::Compare(Compare::Gt)),
    (">=", 3, Infix::Compare(Compare::Ge)),
    ("|", 4, Infix::Arithmetic(Binary::Or)),
    ("^", 5, Infix::Arithmetic(Binary::Xor)),
    ("&", 6, Infix::Arithmetic(Binary::And)),
    ("<<", 7, Infix::Arithmetic(Binary::Shl)),
    (">>", 7, Infix::Arithmetic(Binary::Shr)),
    ("+", SUM, Infix::Arithmetic(Binary::Add)),
    ("-", SUM, Infix::Arithmetic(Binary::Sub)),
    ("*", 9, Infix::Arithmetic(Binary::Mul)),
    ("/", 9, Infix::Arithmetic(Binary::Div)),
    ("%", 9, Infix::Arithmetic(Binary::Rem)),
];
const SUM: u8 = 8;

impl Parser<'_> {
    pub fn expr(&mut self) -> Result<Expr> {
        self.infix(0)
    }

    /// An expression between `<` and `>`, where those two cannot be operators.
    pub fn angle_argument(&mut self) -> Result<Expr> {
        self.infix(SUM)
    }

    pub fn argument(&mut self) -> Result<Argument> {
        let mut name = None;
        if matches!(self.peek(1).text, "=" | "in") {
            name = Some(self.name()?);
            self.next();
        }
        Ok(Argument { name, value: self.expr()? })
    }

    fn infix(&mut self, loosest: u8) -> Result<Expr> {
        let (start, depth) = (self.peek(0).span, self.depth);
        let mut left = self.prefix()?;
        while self.accept("as") {
            let kind = ExprKind::Reinterpret(Box::new([left, self.prefix()?]));
            left = Expr { kind, span: self.since(start) };
            self.deepen()?;
        }
        while let Some(&(_, level, op)) =
            INFIX.iter().find(|(text, level, _)| self.sees(text) && *level >= loosest)
        {
            self.next();
            self.skip_newlines();
            let kind = ExprKind::Infix(op, Box::new([left, self.infix(level + 1)?]));
            left = Expr { kind, span: self.since(start) };
            self.deepen()?;
        }
        self.depth = depth;
        Ok(left)
    }

    fn prefix(&mut self) -> Result<Expr> {
        let start = self.peek(0).span;
        self.deepen()?;
        let kind = if self.accept("-") {
            ExprKind::Negate(Box::new(self.prefix()?))
        } else if self.accept("!") || self.accept("~") {
            ExprKind::Not(Box::new(self.prefix()?))
        } else {
            return self.postfix();
        };
        Ok(Expr { kind, span: self.since(start) })
    }

    fn postfix(&mut self) -> Result<Expr> {
        let start = self.peek(0).span;
        let mut expr = Expr { kind: self.primary()?, span: self.since(start) };
        loop {
            let option = self.call_option()?;
            let kind = if option.is_some() || self.sees("(") {
                self.expect("(")?;
                ExprKind::Call { callee: Box::new(expr), option, arguments: self.list(")", Self::argument)? }
            } else if self.accept("[") {
                ExprKind::Subscript(Box::new(expr), self.list("]", Self::subscript)?)
            } else if self.accept(".") {
                ExprKind::Member(Box::new(expr), self.name()?)
            } else {
                return Ok(expr);
            };
            expr = Expr { kind, span: self.since(start) };
            self.deepen()?;
        }
    }

    /// Neither form could be read as a comparison: comparisons do not chain.
    fn call_option(&mut self) -> Result<Option<CallOption>> {
        let option = match [0, 1, 2, 3].map(|ahead| self.peek(ahead).text) {
            ["<", "over", "ctx", "."] => {
                (0..4).for_each(|_| _ = self.next());
                CallOption::Over(self.name()?)
            }
            ["<", _, ">", "("] => {
                self.next();
                CallOption::Word(self.name()?)
            }
            _ => return Ok(None),
        };
        self.expect(">")?;
        Ok(Some(option))
    }

    fn subscript(&mut self) -> Result<Subscript> {
        let mut first = None;
        if !self.accept(":") {
            let index = self.expr()?;
            if self.accept(":+") {
                return Ok(Subscript::Run(index, self.expr()?));
            } else if !self.accept(":") {
                return Ok(Subscript::Index(index));
            }
            first = Some(index);
        }
        let open = self.sees(",") || self.sees("]");
        Ok(Subscript::Between(first, (!open).then(|| self.expr()).transpose()?))
    }

    fn primary(&mut self) -> Result<ExprKind> {
        let token = self.peek(0);
        let kind = match (token.kind, token.text, self.peek(1).text) {
            (Kind::Int(value), ..) => ExprKind::Int(value),
            (Kind::Float(value), ..) => ExprKind::Float(value),
            (Kind::Text, text, _) => ExprKind::Text(text.trim_matches('"').to_owned()),
            (_, "true" | "false", _) => ExprKind::Bool(token.text == "true"),
            (_, "vec", "<") => return self.shaped(Shaped::Vec),
            (_, "tile", "<") if self.peek(3).text == ">" => return self.shaped(Shaped::Tile),
            (_, "table", "<") if self.peek(3).text == ">" => return self.shaped(Shaped::Table),
            (_, "tensor", "<") => return self.shaped(Shaped::Tensor),
            (_, "fn", _) => ExprKind::Name("fn".to_owned()),
            (_, "if", _) => return self.choice(),
            (_, "[", _) => return self.list_or_comprehension(),
            (_, "(", _) => {
                self.next();
                let inner = self.expr()?;
                self.expect(")")?;
                return Ok(inner.kind);
            }
            _ => return Ok(ExprKind::Name(self.name().map_err(|_| self.expected("an expression"))?.text)),
        };
        self.next();
        Ok(kind)
    }

    fn shaped(&mut self, kind: Shaped) -> Result<ExprKind> {
        self.next();
        self.next();
        let element = Box::new(self.angle_argument()?);
        let mut dims = Vec::new();
        while kind == Shaped::Vec && self.accept(",") {
            dims.push(self.angle_argument()?);
            self.deepen()?;
        }
        self.close_angle()?;
        if kind != Shaped::Vec {
            self.expect("[")?;
            dims = self.list("]", Self::expr)?;
        }
        Ok(ExprKind::Shaped { kind, element, dims })
    }

    fn choice(&mut self) -> Result<ExprKind> {
        self.next();
        let (condition, yes) = (self.expr()?, self.braced()?);
        if !self.accept_else() {
            return Err(self.expected("`else`, since this `if` gives a value"));
        }
        let no = if self.sees("if") { self.prefix()? } else { self.braced()? };
        Ok(ExprKind::Choose(Box::new([condition, yes, no])))
    }

    fn braced(&mut self) -> Result<Expr> {
        self.expect("{")?;
        self.skip_newlines();
        let inner = self.expr()?;
        self.skip_newlines();
        self.expect("}")?;
        Ok(inner)
    }

    fn list_or_comprehension(&mut self) -> Result<ExprKind> {
        self.next();
        let first = self.expr()?;
        if self.accept("for") {
            let range = self.range()?;
            self.expect("]")?;
            return Ok(ExprKind::Comprehension(Box::new(first), Box::new(range)));
        }
        if !self.sees("]") {
            self.expect(",")?;
        }
        let rest = self.list("]", Self::expr)?;
        Ok(ExprKind::List(std::iter::once(first).chain(rest).collect()))
    }
}
