//! The grammar of a whole reply: free thinking, and then an answer or calls in the form that its parser reads.
//!
//! llguidance's lexer takes the longest match and never goes back, except that a `[lazy]` rule ends at its
//! first match. So free text is always one lazy rule together with the tag that ends it.

use serde_json::Value as Json;

use super::calls::Form;
use super::parser::{THINK, THINK_END, Thinking};
use super::tool::Spelling;
use super::{Parser, Tool, ToolChoice};
use crate::constraint::Grammar;
use crate::{Constraint, GenerateOptions, Result};

/// `None` if the model may write anything.
pub(crate) fn of_reply(parser: Option<&Parser>, options: &GenerateOptions) -> Result<Option<Grammar>> {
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
    if let Some(form) = form {
        let named = if let ToolChoice::Named(name) = &options.tool_choice { Some(name) } else { None };
        let tools = options.tools.iter().filter(|tool| named.is_none_or(|name| name == tool.name()));
        add_call(&mut grammar, form, tools)?;
        let calls = if is_prose { among_prose(&mut grammar, form) } else { alone(form, named.is_none()) };
        choices.push(calls);
    }
    grammar.rule("answer", &choices.join(" | "));

    // A parser drops the newlines at the start of an answer. Prose has room for them by itself.
    let gap = if parser.is_some() && !is_prose { r"/\n{1,2}/?" } else { "" };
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

/// What a `call` comes between.
fn framing(form: Form) -> [&'static str; 2] {
    match form {
        Form::Json | Form::Glm => ["<tool_call>", ""],
        Form::Xml => ["<tool_call>\n<function=", "\n</tool_call>"],
        Form::Llama => ["", ""],
    }
}

/// One call, or `several`, with no other text.
fn alone(form: Form, several: bool) -> String {
    let [before, after] = framing(form).map(quoted);
    let call = format!("{before} call {after}");
    if several && form != Form::Llama { format!(r#"{call} ("\n" {call})*"#) } else { call }
}

/// Any text, in which a call that is opened must be a right one.
fn among_prose(grammar: &mut Grammar, form: Form) -> String {
    let Some(opener) = form.openers().last() else { return r"call | /\s*[^{\s](?s:.*)/".into() };
    grammar.rule("prose[lazy]", &format!("ANY {}", quoted(opener)));
    "(prose call)* ANY".into()
}

/// Adds the rule `call`. Only a strict tool's schema is read, so no other can make a request fail.
fn add_call<'a>(grammar: &mut Grammar, form: Form, tools: impl Iterator<Item = &'a Tool>) -> Result<()> {
    let any_arguments = match form {
        Form::Json | Form::Llama => grammar.part("a call", Constraint::json_schema(r#"{"type": "object"}"#)?),
        Form::Xml => {
            grammar.rule("text[lazy]", r#"ANY "</parameter>""#);
            r#"("<parameter=" /[^<>\n]+/ ">" text "\n")*"#.into()
        }
        Form::Glm => {
            grammar.rule("text[lazy]", r#"ANY "</arg_value>""#);
            r#"("<arg_key>" /[^<>\n]+/ "</arg_key>" "\n"? "<arg_value>" text "\n"?)*"#.into()
        }
    };
    grammar.rule("arguments", &any_arguments);
    let mut calls = Vec::new();
    for tool in tools {
        let arguments =
            if tool.is_strict() { strict_arguments(grammar, form, tool)? } else { "arguments".into() };
        let (name, json_name) = (quoted(tool.name()), quoted(&quoted(tool.name())));
        calls.push(match form {
            Form::Json => {
                format!(r#""\n{{\"name\": " {json_name} ", \"arguments\": " {arguments} "}}\n</tool_call>""#)
            }
            // In the pieces of JSON, since an answer under a schema may start with the same ones.
            Form::Llama => format!(
                r#""{{" "\"name\"" ":" " " {json_name} "," " " "\"parameters\"" ":" " " {arguments} "}}""#
            ),
            Form::Xml => format!(r#"{name} ">\n" {arguments} "</function>""#),
            Form::Glm => format!(r#"{name} "\n"? {arguments} "</tool_call>""#),
        });
    }
    grammar.rule("call", &calls.join(" | "));
    Ok(())
}

fn strict_arguments(grammar: &mut Grammar, form: Form, tool: &Tool) -> Result<String> {
    let label = tool.label();
    if matches!(form, Form::Json | Form::Llama) {
        return Ok(grammar.part(&label, tool.constraint()?));
    }
    let mut arguments = String::new();
    for (key, is_required, spelling) in tool.spellings()? {
        let (start, end, gap) = match form {
            Form::Xml => (quoted(&format!("<parameter={key}>\n")), "\n</parameter>", r#""\n""#),
            _ => {
                let key = quoted(&format!("<arg_key>{key}</arg_key>"));
                (format!(r#"{key} "\n"? "<arg_value>""#), "</arg_value>", r#""\n"?"#)
            }
        };
        let value = match spelling {
            Spelling::Text => "text".into(),
            Spelling::OneOf(words) => {
                let words: Vec<String> = words.into_iter().map(|word| quoted(&(word + end))).collect();
                format!("({})", words.join(" | "))
            }
            Spelling::Json(schema) => format!("{} {}", grammar.part(&label, schema), quoted(end)),
        };
        arguments += &format!("({start} {value} {gap}){} ", if is_required { "" } else { "?" });
    }
    Ok(arguments)
}

/// Lark spells a literal as JSON does.
fn quoted(text: &str) -> String {
    if text.is_empty() { String::new() } else { Json::from(text).to_string() }
}
