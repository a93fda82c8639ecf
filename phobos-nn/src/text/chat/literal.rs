//! Values as models write them: in JSON or in Python's spelling. Numbers keep their digits.

use std::fmt;

use serde_json::Value as Json;

/// With a call's own object, as deep as `serde_json` reads.
const MAX_DEPTH: usize = 128;

/// About the most that a parsed value and its copies take, besides their text.
const BYTES_PER_VALUE: usize = 256;

/// Fails unless the host has the memory to parse JSON `texts`, whose values take far more than their spelling.
pub(super) fn require_room<'a>(texts: impl IntoIterator<Item = &'a str>) -> crate::Result<()> {
    let bytes = |text: &str| 4 * text.len() + BYTES_PER_VALUE * text.matches([',', '[', ':']).count();
    crate::host::require_host_memory(texts.into_iter().map(bytes).sum::<usize>() as u64, "parsing JSON")
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Literal {
    Null,
    Bool(bool),
    /// As JSON spells it.
    Number(String),
    String(String),
    Array(Vec<Literal>),
    Object(Vec<(String, Literal)>),
}

impl Literal {
    /// `None` unless all of `text` is one value.
    pub fn parse(text: &str) -> Option<Literal> {
        let mut reader = Reader(text);
        reader.value(1).filter(|_| reader.0.trim().is_empty())
    }

    /// JSON Schema's name for its type.
    pub fn type_name(&self) -> &'static str {
        match self {
            Literal::Null => "null",
            Literal::Bool(_) => "boolean",
            Literal::Number(digits) if digits.contains(['.', 'e', 'E']) => "number",
            Literal::Number(_) => "integer",
            Literal::String(_) => "string",
            Literal::Array(_) => "array",
            Literal::Object(_) => "object",
        }
    }
}

impl From<&Json> for Literal {
    fn from(json: &Json) -> Literal {
        match json {
            Json::Null => Literal::Null,
            Json::Bool(flag) => Literal::Bool(*flag),
            Json::Number(number) => Literal::Number(number.to_string()),
            Json::String(text) => Literal::String(text.clone()),
            Json::Array(items) => Literal::Array(items.iter().map(Literal::from).collect()),
            Json::Object(entries) => {
                Literal::Object(entries.iter().map(|(key, value)| (key.clone(), value.into())).collect())
            }
        }
    }
}

/// Compact JSON, or with `#` the spaces of Python's `json.dumps`.
impl fmt::Display for Literal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (comma, colon) = if f.alternate() { (", ", ": ") } else { (",", ":") };
        let before = |index: usize| if index > 0 { comma } else { "" };
        match self {
            Literal::Null => f.write_str("null"),
            Literal::Bool(flag) => write!(f, "{flag}"),
            Literal::Number(digits) => f.write_str(digits),
            Literal::String(text) => write!(f, "{}", Json::from(text.as_str())),
            Literal::Array(items) => {
                f.write_str("[")?;
                for (index, item) in items.iter().enumerate() {
                    f.write_str(before(index))?;
                    item.fmt(f)?;
                }
                f.write_str("]")
            }
            Literal::Object(entries) => {
                f.write_str("{")?;
                for (index, (key, value)) in entries.iter().enumerate() {
                    write!(f, "{}{}{colon}", before(index), Json::from(key.as_str()))?;
                    value.fmt(f)?;
                }
                f.write_str("}")
            }
        }
    }
}

/// The text that is still to be read.
struct Reader<'a>(&'a str);

impl Reader<'_> {
    fn skip(&mut self, start: char) -> bool {
        self.0.trim_start().strip_prefix(start).map(|rest| self.0 = rest).is_some()
    }

    fn value(&mut self, depth: usize) -> Option<Literal> {
        if let Some(quote) = ['"', '\''].into_iter().find(|&quote| self.skip(quote)) {
            return self.string(quote).map(Literal::String);
        }
        let brackets = [('{', '}'), ('[', ']'), ('(', ')')];
        match brackets.into_iter().find(|&(open, _)| self.skip(open)) {
            None => self.word(),
            Some(_) if depth >= MAX_DEPTH => None,
            Some((_, '}')) => self.items('}', |reader| reader.entry(depth + 1)).map(Literal::Object),
            Some((_, close)) => self.items(close, |reader| reader.value(depth + 1)).map(Literal::Array),
        }
    }

    fn items<T>(&mut self, close: char, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.skip(close) {
            items.push(item(self)?);
            if !self.skip(',') {
                return self.skip(close).then_some(items);
            }
        }
        Some(items)
    }

    fn entry(&mut self, depth: usize) -> Option<(String, Literal)> {
        let (Literal::String(key) | Literal::Number(key)) = self.value(depth)? else { return None };
        self.skip(':').then(|| Some((key, self.value(depth)?)))?
    }

    fn word(&mut self) -> Option<Literal> {
        let text = self.0.trim_start();
        let rest = text.trim_start_matches(is_in_word);
        self.0 = rest;
        match &text[..text.len() - rest.len()] {
            "null" | "None" => Some(Literal::Null),
            "true" | "True" => Some(Literal::Bool(true)),
            "false" | "False" => Some(Literal::Bool(false)),
            // Skipping a value checks its syntax, and not its range.
            word => {
                serde_json::from_str::<serde::de::IgnoredAny>(word).ok().map(|_| Literal::Number(word.into()))
            }
        }
    }

    /// From just after the opening quote.
    fn string(&mut self, quote: char) -> Option<String> {
        let mut text = String::new();
        loop {
            let at = self.0.find([quote, '\\'])?;
            let (is_end, rest) = (self.0[at..].starts_with(quote), &self.0[at + 1..]);
            text.push_str(&self.0[..at]);
            self.0 = rest;
            if is_end {
                return Some(text);
            }
            text.push(self.escape().unwrap_or('\\'));
        }
    }

    /// From just after a backslash. As in Python, one that escapes nothing stays.
    fn escape(&mut self) -> Option<char> {
        if let Some(code) =
            [("u", 4), ("x", 2), ("U", 8)].into_iter().find_map(|(mark, count)| self.hex(mark, count))
        {
            let mut ahead = Reader(self.0);
            let low = ahead.hex("\\u", 4).filter(|low| (0xDC00..0xE000).contains(low));
            let Some(low) = low.filter(|_| (0xD800..0xDC00).contains(&code)) else {
                return Some(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER));
            };
            *self = ahead;
            return char::decode_utf16([code as u16, low as u16]).next()?.ok();
        }
        let character = match self.0.chars().next()? {
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'b' => '\u{8}',
            'f' => '\u{C}',
            itself @ ('"' | '\'' | '\\' | '/') => itself,
            _ => return None,
        };
        self.0 = &self.0[1..];
        Some(character)
    }

    fn hex(&mut self, mark: &str, count: usize) -> Option<u32> {
        let (digits, rest) = self.0.strip_prefix(mark)?.split_at_checked(count)?;
        let code = u32::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'))?;
        self.0 = rest;
        Some(code)
    }
}

fn is_in_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || "+-.".contains(character)
}

/// Finds where an object ends as its text arrives, so that it is parsed only once.
#[derive(Clone, Copy, Default)]
pub(super) struct Extent {
    depth: usize,
    quote: Option<char>,
    is_escaped: bool,
}

impl Extent {
    /// Whether the object ends with its next `character`, or cannot go on with it.
    pub fn ends_at(&mut self, character: char) -> bool {
        match (self.quote, character) {
            (Some(quote), _) => {
                self.quote = self.quote.filter(|_| self.is_escaped || character != quote);
                self.is_escaped = !self.is_escaped && character == '\\';
            }
            (_, '"' | '\'') => self.quote = Some(character),
            (_, '{' | '[' | '(') => self.depth += 1,
            (_, '}' | ']' | ')') => self.depth = self.depth.saturating_sub(1),
            _ if is_in_word(character) || character.is_whitespace() || ",:".contains(character) => {}
            _ => return true,
        }
        self.depth == 0 || self.depth > MAX_DEPTH
    }
}
