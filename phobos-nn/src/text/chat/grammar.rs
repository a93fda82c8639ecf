//! The grammar of a whole reply: free thinking, and then an answer or calls in the form that its parser reads.
//!
//! llguidance's lexer takes the longest match and never goes back, except that a `[lazy]` rule ends at its
//! first match. So free text is always one lazy rule together with the tag that ends it.

use serde_json::Value as Json;

use super::forms::{Arguments, CDATA, Form, Tags};
use super::parser::{THINK, THINK_END, Thinking};
use super::{Parser, Tool, ToolChoice, strict};
use crate::Result;
use crate::text::constraint::{Constraint, Grammar};
use crate::text::options::TextOptions;

/// `None` if the model may write anything.
pub(crate) fn of_reply(parser: Option<&Parser>, options: &TextOptions) -> Result<Option<Grammar>> {
    let form = parser.and_then(Parser::form);
    let is_forced = form.is_some() && options.tool_choice != ToolChoice::Auto;
    let has_strict = form.is_some() && options.tools.iter().any(Tool::is_strict);
    if !is_forced && !has_strict && options.constraint.is_none() {
        return Ok(None);
    }
    let mut grammar = Grammar::default();
    grammar.rule("ANY", "/(?s:.*)/");
    let mut choices = Vec::new();
    if let Some(constraint) = options.constraint.as_ref().filter(|_| !is_forced) {
        choices.push(grammar.part("the constraint", constraint.clone()));
    }
    let is_prose = !is_forced && choices.is_empty();
    // The text before a call is free, but a constraint is on the whole answer.
    let [prefilled, open_call] = parser.map(Parser::prefilled_answer).unwrap_or_default();
    let has_text = prefilled.len() > open_call.len() && !prefilled.trim().is_empty();
    grammar.prefix = if choices.is_empty() || !open_call.is_empty() { open_call } else { prefilled }
        .trim_start_matches('\n')
        .into();
    if let Some(form) = form {
        let named = if let ToolChoice::Named(name) = &options.tool_choice { Some(name) } else { None };
        let tools: Vec<_> =
            options.tools.iter().filter(|tool| named.is_none_or(|name| name == tool.name())).collect();
        let calls = Calls { form, several: named.is_none() && form.openers().next().is_some(), is_prose };
        choices.push(calls.add(&mut grammar, &tools, form.starts_bare && !has_text)?);
    }
    grammar.rule("answer", &choices.join(" | "));

    // A parser drops the newlines at the start of an answer. Prose has room for them by itself.
    let gap = if parser.is_some() && !is_prose && grammar.prefix.is_empty() { r"/\n{1,2}/?" } else { "" };
    grammar.rule("opening[lazy]", &format!("{} {}", if is_prose { r"/\n*/" } else { "" }, quoted(THINK)));
    grammar.rule("thought[lazy]", &format!("ANY {}", quoted(THINK_END)));
    let start = match parser.map_or(Thinking::Never, Parser::thinking) {
        Thinking::Never => format!("{gap} answer"),
        Thinking::Allowed => format!("{gap} (opening thought {gap})? answer"),
        Thinking::Open => format!("thought {gap} answer"),
    };
    grammar.rule("start", &start);
    Ok(Some(grammar))
}

/// The rule `call` starts after a call's opening tags, and runs to the end of the turn through the rule `after`.
struct Calls {
    form: &'static Form,
    /// Whether another call may follow one.
    several: bool,
    /// Whether any text may stand around them.
    is_prose: bool,
}

impl Calls {
    /// Returns the expansion of an answer with calls. Only a strict tool's schema is read, so no other can make a
    /// request fail.
    fn add(&self, grammar: &mut Grammar, tools: &[&Tool], starts_bare: bool) -> Result<String> {
        let form = self.form;
        let opening = spelled(&[form.wrapper[0], form.function[0]].concat());
        grammar.rule("CLOSING", &spelled(&[form.function[1], form.wrapper[1]].concat()));
        let inner_opener = form.openers().last();
        let after = match inner_opener {
            Some(opener) if self.is_prose => {
                grammar.rule("prose[lazy]", &format!("ANY {}", as_read(opener)));
                format!("prose {} call | ANY", if opener.ends_with('\n') { r#""\n"?"# } else { "" })
            }
            _ if self.several => {
                format!(r#"({} call)?"#, spelled(&["\n", form.wrapper[0], form.function[0]].concat()))
            }
            _ => r#""""#.into(),
        };
        grammar.rule("after", &after);

        let any_object = grammar.part("a call", Constraint::json_schema(r#"{"type": "object"}"#)?);
        if let Some(tags) = form.tags() {
            self.add_any_arguments(grammar, tags, tools.iter().any(|tool| tool.is_strict()));
            strict::add_terminals(grammar, form, tags);
        }
        let mut calls = Vec::new();
        for (index, tool) in tools.iter().enumerate() {
            let name = spelled(&[tool.name(), form.after_name].concat());
            let mut object = || -> Result<String> {
                Ok(if tool.is_strict() {
                    grammar.part(&tool.label(), tool.constraint()?)
                } else {
                    any_object.clone()
                })
            };
            calls.push(match &form.arguments {
                // In the pieces of JSON, since an answer under a schema may start with the same ones.
                Arguments::Envelope(key) => {
                    let [name, key] = [tool.name(), key].map(|text| quoted(&quoted(text)));
                    format!(
                        r#""{{" "\"name\"" ":" " " {name} "," " " {key} ":" " " {} "}}" CLOSING after"#,
                        object()?
                    )
                }
                Arguments::Object => format!(
                    "{} {} CLOSING after",
                    quoted(&[tool.name(), form.after_name].concat()),
                    object()?
                ),
                Arguments::Tagged(tags) if tool.is_strict() => {
                    format!("{name} {}", strict::add_arguments(grammar, tags, tool, index)?)
                }
                Arguments::Tagged(tags) => {
                    format!("{name} (CLOSING after | {} argument)", spelled(tags.before_key))
                }
            });
        }
        grammar.rule("call", &calls.join(" | "));

        Ok(match (self.is_prose, starts_bare) {
            (false, true) => "call".into(),
            (false, false) => format!("{opening} call"),
            (true, false) if inner_opener.is_some() => "after".into(),
            (true, false) => "ANY".into(),
            (true, true) => {
                // The lexer would never leave prose for a call that starts like it.
                let name = |tool: &&Tool| format!(r"{} /\s/", quoted(tool.name()));
                let starts = match form.arguments {
                    Arguments::Envelope(_) => quoted("{"),
                    _ => tools.iter().map(name).collect::<Vec<_>>().join(" | "),
                };
                grammar.rule("NO_CALL", &format!(r"ANY & ~(/\s*/ ({starts}) ANY)"));
                let Some(opener) = inner_opener else { return Ok("call | NO_CALL".into()) };
                grammar.rule("first_prose[lazy]", &format!("NO_CALL {}", as_read(opener)));
                "call | first_prose call | NO_CALL".into()
            }
        })
    }

    /// Adds the rule `argument`, which starts at a key. A value ends where the parser ends it, so it may quote tags,
    /// and a closing tag may be missing.
    fn add_any_arguments(&self, grammar: &mut Grammar, tags: &Tags, has_strict: bool) {
        let form = self.form;
        let [closer, next_key] = [tags.after_value, tags.before_key].map(as_read);
        let closing = as_read(&[form.function[1], " ", form.wrapper[1]].concat());
        let [open, close] = CDATA.map(quoted);
        let mut value = "ANY".to_owned();
        if let Some(opener) = form.openers().last().filter(|_| has_strict) {
            // A call that started inside a value would escape its schema.
            value += &format!(" & ~(ANY {} ANY)", as_read(opener));
        }
        if tags.has_cdata {
            value +=
                &format!(" & ~({open} ANY) | {open} {} {close}", if has_strict { "SECTION" } else { "ANY" });
        }
        grammar.rule("VALUE", &value);
        grammar.rule("value_then_key[lazy]", &format!(r"VALUE {closer} /\s*/ {next_key}"));
        grammar.rule("last_value[lazy]", &format!(r"VALUE {closer} /\s*/ {closing}"));
        let closers =
            [tags.after_value, form.function[1], form.wrapper[1]].into_iter().filter(|tag| !tag.is_empty());
        let closers: Vec<String> = closers.map(as_read).collect();
        grammar.rule("PARTLY_CLOSED", &format!(r"VALUE ({}) /\s*/", closers.join(" | ")));
        let mut endings = "value_then_key argument | last_value after | PARTLY_CLOSED".to_owned();
        if self.several {
            let opening = as_read(&[form.wrapper[0], form.function[0]].concat());
            grammar.rule("value_then_call[lazy]", &format!("PARTLY_CLOSED {opening}"));
            endings += " | value_then_call call";
        }
        let first = if tags.after_key.starts_with('"') { "\"'" } else { "" };
        let key = format!(r"/[^<>\s{first}][^<>\n{first}]{{0,63}}/");
        grammar.rule("argument", &format!("{key} {} ({endings})", spelled(tags.after_key)));
    }
}

/// Lark spells a literal as JSON does.
pub(super) fn quoted(text: &str) -> String {
    Json::from(text).to_string()
}

/// One lexeme for a tag as its template writes it, whose newlines some templates of the same form leave out.
pub(super) fn spelled(tag: &str) -> String {
    pattern(tag, |character| (character == '\n').then_some(r"\n?"))
}

/// One lexeme for every spelling of a tag that the parser takes.
pub(super) fn as_read(tag: &str) -> String {
    pattern(tag.trim(), |character| match character {
        '"' => Some(r#"["']"#),
        _ => character.is_whitespace().then_some(r"\s*"),
    })
}

fn pattern(tag: &str, special: impl Fn(char) -> Option<&'static str>) -> String {
    let escaped = |character: char| {
        special(character).map_or_else(|| format!(r"\x{{{:x}}}", u32::from(character)), String::from)
    };
    if tag.is_empty() { quoted("") } else { format!("/{}/", tag.chars().map(escaped).collect::<String>()) }
}
