//! Cuts text into tokens.

use crate::{Diagnostic, Span};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Word,
    Int(i128),
    Float(f64),
    Text,
    Symbol,
    /// A line break that may end a statement: one outside parentheses and square brackets.
    Newline,
    End,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Token<'a> {
    pub kind: Kind,
    pub text: &'a str,
    pub span: Span,
}

/// Longest first.
const SYMBOLS: &[&str] = &[
    "<<=", ">>=", ":+", "->", "==", "!=", "<=", ">=", "&&", "||", "<<", ">>", "+=", "-=", "*=", "/=", "%=",
    "&=", "|=", "^=", "+", "-", "*", "/", "%", "&", "|", "^", "~", "!", "<", ">", "=", "(", ")", "[", "]",
    "{", "}", ",", ";", ":", ".", "@",
];

pub(super) fn tokenize(text: &str, file: u32) -> Result<Vec<Token<'_>>, Diagnostic> {
    let mut tokens = Vec::new();
    let mut brackets = Vec::new();
    let mut at = 0;
    let span = |start: usize, length: usize| Span { file, start: start as u32, end: (start + length) as u32 };
    while let Some(first) = text[at..].chars().next() {
        let rest = &text[at..];
        let until = |stop: fn(char) -> bool| rest.find(stop).unwrap_or(rest.len());
        let fail = |length: usize, message: String| Diagnostic::new(span(at, length), message);
        let (kind, length) = match first {
            '\n' | '\r' if matches!(brackets.last(), None | Some(&"{")) => (Some(Kind::Newline), 1),
            _ if first.is_whitespace() => (None, first.len_utf8()),
            '/' if rest.starts_with("//") => (None, until(|c| c == '\n' || c == '\r')),
            '/' if rest.starts_with("/*") => {
                return Err(fail(2, "a comment starts with `//`, and ends with its line".into()));
            }
            '+' if rest.starts_with("++") => return Err(fail(2, "there is no `++`; write `+= 1`".into())),
            '*' if rest.starts_with("**") => {
                return Err(fail(2, "there is no `**`; multiply, or write `exp(y * log(x))`".into()));
            }
            '"' => match rest[1..].find(['"', '\n']).filter(|&end| rest[1 + end..].starts_with('"')) {
                Some(end) => (Some(Kind::Text), end + 2),
                None => return Err(fail(1, "this string is never closed".into())),
            },
            '0'..='9' => {
                let digits = &rest[..number_length(rest)];
                let hint = match digits.contains("..") {
                    true => "a loop goes over `range(first, end)`, and a slice is `first : end`",
                    false => "a literal has at most 64 bits, and no suffix",
                };
                let kind = number(digits)
                    .ok_or_else(|| fail(digits.len(), format!("`{digits}` is not a number; {hint}")))?;
                (Some(kind), digits.len())
            }
            _ if first.is_alphabetic() || first == '_' => {
                (Some(Kind::Word), until(|c| !c.is_alphanumeric() && c != '_'))
            }
            _ => {
                let begins = |symbol: &&str| symbol.as_bytes()[0] == first as u8 && rest.starts_with(symbol);
                let Some(symbol) = SYMBOLS.iter().copied().find(begins) else {
                    let hint = super::hints::foreign(&first.to_string()).unwrap_or_default();
                    return Err(fail(first.len_utf8(), format!("unexpected character {first:?}{hint}")));
                };
                match symbol {
                    "(" | "[" | "{" => brackets.push(symbol),
                    ")" | "]" | "}" => _ = brackets.pop(),
                    _ => {}
                }
                (Some(Kind::Symbol), symbol.len())
            }
        };
        tokens.extend(kind.map(|kind| Token { kind, text: &rest[..length], span: span(at, length) }));
        at += length;
    }
    tokens.push(Token { kind: Kind::End, text: "", span: span(text.trim_end().len(), 0) });
    Ok(tokens)
}

fn number_length(text: &str) -> usize {
    let bytes = text.as_bytes();
    let continues = |at: usize| match bytes[at] {
        b'+' | b'-' => !text.starts_with("0x") && bytes[at - 1].eq_ignore_ascii_case(&b'e'),
        byte => byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'.',
    };
    (1..bytes.len()).find(|&at| !continues(at)).unwrap_or(bytes.len())
}

fn number(text: &str) -> Option<Kind> {
    let digits = text.replace('_', "").to_ascii_lowercase();
    match digits.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).ok().map(|value| Kind::Int(value.into())),
        None if digits.contains(['.', 'e']) => digits.parse().ok().map(Kind::Float),
        None => digits.parse::<u64>().ok().map(|value| Kind::Int(value.into())),
    }
}
