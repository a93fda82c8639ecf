//! Values as Python writes them, where MiniJinja's own filters differ.

use std::fmt::{self, Write};
use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr, ValueKind};
use minijinja::{Error, Value};

use super::guard::{MAX_DEPTH, MAX_TEXT_BYTES, too_much_text};
use super::invalid;
use crate::text::chat::markers::ESCAPE;

const MAX_JSON_INDENT: usize = 64;

/// A JSON number that no integer or float of MiniJinja's holds, which is printed as it was written.
#[derive(Debug)]
struct Digits(String);

impl Object for Digits {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The value of a JSON number. As in Python, an integer keeps all its digits.
pub(in crate::text::chat) fn number(text: &str) -> Value {
    let float =
        || text.parse().ok().filter(|float: &f64| float.is_finite() && text.contains(['.', 'e', 'E']));
    let value = text.parse::<i128>().ok().map(Value::from).or_else(|| float().map(Value::from));
    value.unwrap_or_else(|| Value::from_object(Digits(text.into())))
}

/// Python's `str`. It differs from MiniJinja's in giving very large and very small floats an exponent.
pub(super) fn python_str(value: &Value) -> String {
    let is_float = value.is_number() && !value.is_integer();
    let Some(float) = f64::try_from(value.clone()).ok().filter(|_| is_float) else {
        return value.to_string();
    };
    let text = format!("{float:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

/// Python's `json.dumps`. Jinja's own filter escapes HTML and sorts keys, which models were not trained on.
pub(super) fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?;
    if indent > Some(MAX_JSON_INDENT) {
        return Err(invalid("the indent of tojson is too large"));
    }
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let (ensure_ascii, sort_keys) = (flag("ensure_ascii")?, flag("sort_keys")?);
    options.assert_all_used()?;
    let mut json = Json { text: String::new(), indent, comma, colon, ensure_ascii, sort_keys };
    json.value(value, 0)?;
    Ok(json.text)
}

struct Json {
    text: String,
    indent: Option<usize>,
    comma: String,
    colon: String,
    ensure_ascii: bool,
    sort_keys: bool,
}

impl Json {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            _ if depth > MAX_DEPTH => return Err(invalid("the value is nested too deeply for tojson")),
            _ if self.text.len() > MAX_TEXT_BYTES => return Err(too_much_text()),
            ValueKind::None => self.text.push_str("null"),
            ValueKind::Bool => write!(self.text, "{}", value.is_true())?,
            ValueKind::Number => self.text.push_str(&python_str(value)),
            _ if let Some(Digits(digits)) = value.downcast_object_ref() => self.text.push_str(digits),
            ValueKind::String => self.string(&value.to_string())?,
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.collection(value, depth)?,
            kind => return Err(invalid(format!("tojson cannot write a value of type {kind}"))),
        }
        Ok(())
    }

    fn collection(&mut self, collection: &Value, depth: usize) -> Result<(), Error> {
        let is_map = collection.kind() == ValueKind::Map;
        let mut items: Vec<Value> = collection.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.text.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.text.push_str(&self.comma);
            }
            self.new_line(depth + 1);
            if is_map {
                self.string(&item.to_string())?;
                self.text.push_str(&self.colon);
                self.value(&collection.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = self.indent {
            self.text.push('\n');
            self.text.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        let quoted = serde_json::Value::from(text).to_string();
        if self.text.len() + quoted.len() > MAX_TEXT_BYTES {
            return Err(too_much_text());
        }
        for character in quoted.chars() {
            if self.ensure_ascii && character > '~' && character != ESCAPE {
                character
                    .encode_utf16(&mut [0; 2])
                    .iter()
                    .try_for_each(|unit| write!(self.text, "\\u{unit:04x}"))?;
            } else {
                self.text.push(character);
            }
        }
        Ok(())
    }
}
