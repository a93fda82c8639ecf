//! Parses items and statements, by recursive descent.

use super::ast::*;
use super::expressions::INFIX;
use super::hints;
use super::lexer::{Kind, Token, tokenize};
use crate::{Diagnostic, Span};

pub(super) type Result<T> = std::result::Result<T, Diagnostic>;

/// The deepest tree that source may build. A chain of operators counts one for each.
const MAX_DEPTH: usize = 512;

const KEYWORDS: &str =
    "as break const continue else false fn for if import in kernel let return true var while";

pub(crate) fn parse(text: &str, file: u32) -> Result<File> {
    Parser { tokens: tokenize(text, file)?, at: 0, depth: 0 }.file()
}

pub(super) struct Parser<'a> {
    tokens: Vec<Token<'a>>,
    at: usize,
    pub depth: usize,
}

impl<'a> Parser<'a> {
    pub fn peek(&self, ahead: usize) -> Token<'a> {
        self.tokens[(self.at + ahead).min(self.tokens.len() - 1)]
    }

    pub fn next(&mut self) -> Token<'a> {
        self.at += 1;
        self.tokens[(self.at - 1).min(self.tokens.len() - 1)]
    }

    /// The span from `start` to the last token taken.
    pub fn since(&self, start: Span) -> Span {
        start.to(self.tokens[self.at.saturating_sub(1).min(self.tokens.len() - 1)].span)
    }

    pub fn sees(&self, text: &str) -> bool {
        self.peek(0).text == text
    }

    pub fn accept(&mut self, text: &str) -> bool {
        let found = self.sees(text);
        self.at += usize::from(found);
        found
    }

    pub fn expect(&mut self, text: &str) -> Result<()> {
        if self.accept(text) { Ok(()) } else { Err(self.expected(&format!("`{text}`"))) }
    }

    /// As [`Self::expect`], with other words for what is missing.
    fn require(&mut self, text: &str, what: &str) -> Result<()> {
        if self.accept(text) { Ok(()) } else { Err(self.expected(what)) }
    }

    /// Takes a `>`, even one that the lexer joined to what follows it.
    pub fn close_angle(&mut self) -> Result<()> {
        let token = self.peek(0);
        match token.text.strip_prefix('>') {
            Some(rest) if !rest.is_empty() => {
                self.tokens[self.at] =
                    Token { text: rest, span: Span { start: token.span.start + 1, ..token.span }, ..token };
                Ok(())
            }
            _ => self.expect(">"),
        }
    }

    pub fn expected(&self, what: &str) -> Diagnostic {
        let Token { kind, text, span } = self.peek(0);
        match kind {
            Kind::End => Diagnostic::new(span, format!("expected {what}, found the end of the file")),
            Kind::Newline => Diagnostic::new(
                Span { end: span.start, ..span },
                format!("expected {what}, found the end of the line"),
            ),
            _ => Diagnostic::new(
                span,
                format!("expected {what}, found `{text}`{}", hints::foreign(text).unwrap_or_default()),
            ),
        }
    }

    pub fn skip_newlines(&mut self) {
        while self.peek(0).kind == Kind::Newline {
            self.at += 1;
        }
    }

    /// Takes an `else`, which may stand on a later line.
    pub fn accept_else(&mut self) -> bool {
        let before = self.at;
        self.skip_newlines();
        self.accept("else") || {
            self.at = before;
            false
        }
    }

    pub fn deepen(&mut self) -> Result<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(Diagnostic::new(self.peek(0).span, format!("this nests more than {MAX_DEPTH} deep")));
        }
        Ok(())
    }

    pub fn name(&mut self) -> Result<Name> {
        let Token { kind, text, span } = self.peek(0);
        if kind != Kind::Word || KEYWORDS.split(' ').any(|keyword| keyword == text) {
            return Err(self.expected("a name"));
        }
        self.at += 1;
        Ok(Name { text: text.to_owned(), span })
    }

    /// Items separated by commas, up to and including `close`.
    pub fn list<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.accept(close) {
            items.push(item(self)?);
            if !self.accept(",") && !self.sees(close) {
                return Err(self.expected(&format!("`,` or `{close}`")));
            }
        }
        Ok(items)
    }

    fn skip_separators(&mut self) {
        while self.peek(0).kind == Kind::Newline || self.sees(";") {
            self.at += 1;
        }
    }

    fn at_end_of_statement(&self) -> bool {
        matches!(self.peek(0).kind, Kind::Newline | Kind::End) || self.sees(";") || self.sees("}")
    }

    fn file(&mut self) -> Result<File> {
        let mut file = File::default();
        loop {
            self.skip_separators();
            if self.peek(0).kind == Kind::End {
                return Ok(file);
            } else if self.sees("@") || self.sees("kernel") {
                file.kernels.push(self.kernel()?);
            } else if self.accept("import") {
                file.imports.push(self.import()?);
            } else {
                file.items.push(self.item()?);
            }
        }
    }

    fn import(&mut self) -> Result<Import> {
        if self.peek(0).kind != Kind::Text {
            return Err(self.expected("a path in quotes"));
        }
        let Token { text, span, .. } = self.next();
        let path = Name { text: text.trim_matches('"').to_owned(), span };
        Ok(Import { path, alias: self.accept("as").then(|| self.name()).transpose()? })
    }

    fn item(&mut self) -> Result<Item> {
        if self.accept("const") {
            Ok(Item::Const(self.binding()?))
        } else if self.accept("param") {
            Ok(Item::Param {
                name: self.name()?,
                default: self.accept("=").then(|| self.expr()).transpose()?,
            })
        } else if self.accept("fn") {
            Ok(Item::Function(self.function()?))
        } else if self.accept("record") {
            Ok(Item::Record(self.record()?))
        } else {
            Err(self.expected("`kernel`, `fn`, `const`, `param`, `record` or `import`"))
        }
    }

    fn record(&mut self) -> Result<Record> {
        let mut record = Record { name: self.name()?, fields: Vec::new() };
        self.expect("{")?;
        self.skip_newlines();
        while !self.accept("}") {
            record.fields.push(self.field()?);
            self.accept(",");
            self.skip_newlines();
        }
        distinct(record.fields.iter().map(|field| &field.name))?;
        Ok(record)
    }

    fn kernel(&mut self) -> Result<Kernel> {
        let mut attributes = Vec::new();
        while self.accept("@") {
            let name = self.name()?;
            let arguments = if self.accept("(") { self.list(")", Self::argument)? } else { Vec::new() };
            attributes.push(Attribute { name, arguments });
            self.skip_newlines();
        }
        self.expect("kernel")?;
        Ok(Kernel { name: self.name()?, attributes, parameters: self.parameters()?, body: self.block()? })
    }

    fn function(&mut self) -> Result<Function> {
        Ok(Function {
            name: self.name()?,
            generics: if self.accept("<") { self.list(">", Self::name)? } else { Vec::new() },
            parameters: self.parameters()?.into_iter().map(without_stride).collect::<Result<_>>()?,
            result: self.accept("->").then(|| self.expr()).transpose()?,
            body: self.block()?,
        })
    }

    fn parameters(&mut self) -> Result<Vec<Field>> {
        self.expect("(")?;
        let parameters =
            self.list(")", |parser| Ok(Field { by_reference: parser.accept("var"), ..parser.field()? }))?;
        distinct(parameters.iter().map(|field| &field.name))?;
        Ok(parameters)
    }

    fn field(&mut self) -> Result<Field> {
        let name = self.name()?;
        self.require(":", "`:` and a type, as in `x: tensor<f32>[N]` or `n: i32`")?;
        let (ty, row_stride) = (self.expr()?, self.accept("stride").then(|| self.expr()).transpose()?);
        Ok(Field { name, ty, by_reference: false, row_stride })
    }

    fn binding(&mut self) -> Result<Binding> {
        let name = self.name()?;
        if name.text == "mut" && self.peek(0).kind == Kind::Word {
            return Err(Diagnostic::new(
                name.span,
                "a variable that changes is declared with `var`, not `let mut`",
            ));
        }
        let ty = self.accept(":").then(|| self.expr()).transpose()?;
        self.require("=", "`=` and a first value")?;
        self.skip_newlines();
        Ok(Binding { name, ty, value: self.expr()? })
    }

    fn block(&mut self) -> Result<Vec<Statement>> {
        self.skip_newlines();
        let opening = self.peek(0).span;
        self.expect("{")?;
        let mut statements = Vec::new();
        self.skip_separators();
        while !self.accept("}") {
            if self.peek(0).kind == Kind::End {
                return Err(Diagnostic::new(opening, "this `{` is never closed"));
            }
            statements.push(self.statement()?);
            if !self.at_end_of_statement() {
                return Err(self.expected("a new line or `;`"));
            }
            self.skip_separators();
        }
        Ok(statements)
    }

    fn statement(&mut self) -> Result<Statement> {
        let start = self.peek(0).span;
        self.deepen()?;
        let kind = self.statement_kind()?;
        self.depth -= 1;
        Ok(Statement { kind, span: self.since(start) })
    }

    fn statement_kind(&mut self) -> Result<StatementKind> {
        Ok(match self.next().text {
            "let" => StatementKind::Let(self.binding()?),
            "var" => StatementKind::Var(self.binding()?),
            "const" => StatementKind::Const(self.binding()?),
            "shared" if self.peek(0).kind == Kind::Word => {
                let Field { name, ty, .. } = without_stride(self.field()?)?;
                StatementKind::Shared { name, ty }
            }
            "fn" => StatementKind::Function(self.function()?),
            "if" => {
                let (condition, then) = (self.expr()?, self.block()?);
                let otherwise = match self.accept_else() {
                    true if self.sees("if") => vec![self.statement()?],
                    true => self.block()?,
                    false => Vec::new(),
                };
                StatementKind::If { condition, then, otherwise }
            }
            "for" => StatementKind::For {
                unroll: self.unroll()?,
                range: Box::new(self.range()?),
                body: self.block()?,
            },
            "while" => StatementKind::While { condition: self.expr()?, body: self.block()? },
            "break" => StatementKind::Break,
            "continue" => StatementKind::Continue,
            "return" => {
                StatementKind::Return((!self.at_end_of_statement()).then(|| self.expr()).transpose()?)
            }
            _ => {
                self.at -= 1;
                self.assignment_or_expr()?
            }
        })
    }

    fn assignment_or_expr(&mut self) -> Result<StatementKind> {
        let target = self.expr()?;
        let Some(symbol) = self.peek(0).text.strip_suffix('=') else {
            return Ok(StatementKind::Expr(target));
        };
        let op = INFIX.iter().find_map(|&(text, _, infix)| match infix {
            Infix::Arithmetic(op) if text == symbol => Some(op),
            _ => None,
        });
        self.next();
        self.skip_newlines();
        Ok(StatementKind::Assign { target, op, value: self.expr()? })
    }

    fn unroll(&mut self) -> Result<Unroll> {
        if !self.accept("<") {
            return Ok(Unroll::Unstated);
        }
        self.expect("unroll")?;
        let unroll = if self.sees(">") { Unroll::Fully } else { Unroll::By(self.angle_argument()?) };
        self.close_angle()?;
        Ok(unroll)
    }

    pub fn range(&mut self) -> Result<Range> {
        let index = self.name().map_err(|_| self.expected("an index, as in `for i in range(0, n)`"))?;
        self.expect("in")?;
        self.require("range", "`range(first, end)`")?;
        self.expect("(")?;
        let first = self.expr()?;
        self.require(",", "both ends of the range, as in `range(0, n)`")?;
        let range = Range {
            index,
            first,
            end: self.expr()?,
            step: self.accept(",").then(|| self.expr()).transpose()?,
        };
        self.expect(")")?;
        Ok(range)
    }
}

fn without_stride(field: Field) -> Result<Field> {
    match &field.row_stride {
        Some(stride) => Err(Diagnostic::new(
            stride.span,
            "only a kernel's tensors state a `stride`; a function takes a view of any",
        )),
        None => Ok(field),
    }
}

fn distinct<'a>(mut names: impl Iterator<Item = &'a Name>) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    match names.find(|name| !seen.insert(&name.text)) {
        Some(name) => Err(Diagnostic::new(name.span, format!("`{}` is declared twice", name.text))),
        None => Ok(()),
    }
}
