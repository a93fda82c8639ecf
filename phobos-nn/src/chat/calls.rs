//! The forms in which models write a tool call.

use std::hash::{BuildHasher, RandomState};

use serde_json::{Map, Value as Json};

use super::ToolCall;
use super::tool::{Tool, is_name, typed};

pub(super) const OPEN: &str = "<tool_call>";
pub(super) const CLOSE: &str = "</tool_call>";
const FUNCTION: &str = "<function=";
const FUNCTION_END: &str = "</function>";
const KEY: &str = "<arg_key>";

/// The tags that a vocabulary may hold as control tokens.
pub(super) const TAGS: [&str; 6] = [OPEN, CLOSE, KEY, "</arg_key>", "<arg_value>", "</arg_value>"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Form {
    /// `<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`
    Json,
    /// `<tool_call><function=f><parameter=a>1</parameter></function></tool_call>`
    Xml,
    /// `<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`
    Glm,
    /// `{"name": "f", "parameters": {"a": 1}}`, as the whole answer.
    Llama,
}

/// Why some text is not a call.
#[derive(PartialEq)]
pub(super) enum NoCall {
    /// It ends inside a value, so a closing tag after it is part of that value.
    Unfinished,
    Malformed,
}

type Parsed<T> = Result<T, NoCall>;
type Arguments = Map<String, Json>;

impl Form {
    /// The form that a chat template teaches.
    pub fn of(template: &str) -> Option<Form> {
        let signs: [(&[&str], Form); _] = [
            (&[OPEN, KEY], Form::Glm),
            (&[FUNCTION, "<parameter="], Form::Xml),
            (&[OPEN], Form::Json),
            (&["ipython", "\"parameters\":"], Form::Llama),
        ];
        let found = signs.into_iter().find(|(signs, _)| signs.iter().all(|sign| template.contains(sign)));
        found.map(|(_, form)| form)
    }

    /// The tags that can open a call. Models of the XML form often leave the outer one out.
    pub fn openers(self) -> &'static [&'static str] {
        match self {
            Form::Json | Form::Glm => &[OPEN],
            Form::Xml => &[OPEN, FUNCTION],
            Form::Llama => &[],
        }
    }

    /// Reads a call from its opening tag on, with or without the last of its closing tags.
    pub fn parse(self, text: &str, tools: &[Tool]) -> Parsed<ToolCall> {
        let body = text.strip_prefix(OPEN).unwrap_or(text).trim_start();
        let tool = |name: &str| tools.iter().find(|tool| tool.name() == name);
        let (name, arguments) = match self {
            Form::Json | Form::Llama => json(body)?,
            Form::Xml => xml(body, tool)?,
            Form::Glm => glm(body, tool)?,
        };
        if !is_name(&name) {
            return Err(NoCall::Malformed);
        }
        let id = format!("call_{:016x}", RandomState::new().hash_one(text));
        Ok(ToolCall { id, name, arguments: Json::Object(arguments).to_string() })
    }
}

/// The tag that closes the call with which `text` starts.
pub(super) fn closer(text: &str) -> &'static str {
    if text.starts_with(FUNCTION) { FUNCTION_END } else { CLOSE }
}

/// Whether an answer that starts with `text` is a call in Llama's form, or `None` if it is too soon to say.
pub(super) fn opens_bare_call(text: &str) -> Option<bool> {
    let start = text.chars().filter(|c| !c.is_whitespace()).take(7).collect::<String>();
    let signs = ["{\"name\"", "{\"type\""];
    let is_whole = signs.contains(&start.as_str());
    (is_whole || !signs.iter().any(|sign| sign.starts_with(&start))).then_some(is_whole)
}

fn json(body: &str) -> Parsed<(String, Arguments)> {
    let mut call: Arguments = serde_json::from_str(body).map_err(|error| {
        if error.is_eof() && is_in_string(body) { NoCall::Unfinished } else { NoCall::Malformed }
    })?;
    let arguments = match call.remove("arguments").or_else(|| call.remove("parameters")) {
        None | Some(Json::Null) => Arguments::new(),
        Some(Json::Object(arguments)) => arguments,
        Some(Json::String(quoted)) => serde_json::from_str(&quoted).map_err(|_| NoCall::Malformed)?,
        Some(_) => return Err(NoCall::Malformed),
    };
    Ok((call.get("name").and_then(Json::as_str).ok_or(NoCall::Malformed)?.into(), arguments))
}

/// Of JSON that ends too soon. Only inside a string can it go on with a letter and still be unfinished.
fn is_in_string(json: &str) -> bool {
    serde_json::from_str::<Json>(&format!("{json}x")).is_err_and(|error| error.is_eof())
}

fn xml<'t>(body: &str, tool: impl Fn(&str) -> Option<&'t Tool>) -> Parsed<(String, Arguments)> {
    let (name, mut rest) = between(body, FUNCTION, ">")?;
    let mut arguments = Arguments::new();
    while !["", FUNCTION_END].contains(&rest.trim()) {
        let (key, after) = between(rest, "<parameter=", ">")?;
        let (value, after) = value(after, "</parameter>", &["<parameter=", FUNCTION_END])?;
        // One newline on each side is framing. Any other space is the value's own.
        let value = value.strip_prefix('\n').unwrap_or(value);
        arguments.insert(key.into(), typed(tool(name), key, value.strip_suffix('\n').unwrap_or(value)));
        rest = after;
    }
    Ok((name.into(), arguments))
}

fn glm<'t>(body: &str, tool: impl Fn(&str) -> Option<&'t Tool>) -> Parsed<(String, Arguments)> {
    let (name, mut rest) = body.split_at(body.find(KEY).unwrap_or(body.len()));
    let (name, mut arguments) = (name.trim(), Arguments::new());
    while !rest.trim().is_empty() {
        let (key, after) = between(rest, KEY, "</arg_key>")?;
        let after = after.trim_start().strip_prefix("<arg_value>").ok_or(NoCall::Malformed)?;
        let (value, after) = value(after, "</arg_value>", &[KEY])?;
        arguments.insert(key.into(), typed(tool(name), key, value));
        rest = after;
    }
    Ok((name.into(), arguments))
}

/// The name between `open`, with which `text` starts, and `close`; and the text after that.
fn between<'a>(text: &'a str, open: &str, close: &str) -> Parsed<(&'a str, &'a str)> {
    let found = text.trim_start().strip_prefix(open).and_then(|text| text.split_once(close));
    found.map(|(name, rest)| (name.trim(), rest)).ok_or(NoCall::Malformed)
}

/// A value, and the text after its closing tag. Nothing in a value is escaped, so that tag counts only before
/// one of `followers` or the end.
fn value<'a>(text: &'a str, close: &str, followers: &[&str]) -> Parsed<(&'a str, &'a str)> {
    let mut cuts =
        text.match_indices(close).map(|(at, _)| (&text[..at], text[at + close.len()..].trim_start()));
    cuts.find(|(_, rest)| rest.is_empty() || followers.iter().any(|tag| rest.starts_with(tag)))
        .ok_or(NoCall::Unfinished)
}
