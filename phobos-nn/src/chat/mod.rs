//! From messages to tokens by the model's own chat template, and from a reply back to a message.

mod calls;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod grammar;
mod jinja;
mod markers;
mod message;
mod parser;
#[cfg(test)]
mod tests;
mod tool;
mod window;

use std::path::PathBuf;

use minijinja::Value;
use phobos_gguf::{ModelFile, Tokenizer};
use serde_json::{Map, Value as Json, json};

use self::calls::Form;
pub(crate) use self::grammar::of_reply as grammar_of_reply;
use self::jinja::Template;
use self::markers::Markers;
pub use self::message::{Message, Role, ToolCall};
pub(crate) use self::parser::Parser;
pub use self::tool::{Tool, ToolChoice};
pub(crate) use self::window::fit;
use crate::{Error, GenerateOptions, Result};

pub(crate) const TEMPLATE_KEY: &str = "tokenizer.chat_template";

/// What a reply starts from.
pub(crate) struct Prompt {
    pub tokens: Vec<u32>,
    /// Unless the reply can be nothing but an answer.
    pub parser: Option<Parser>,
    /// The messages that were left out.
    pub dropped: usize,
}

pub(crate) struct Chat {
    path: PathBuf,
    /// Or why there is none. A model without a usable template still continues raw prompts.
    template: Result<Template, String>,
    markers: Markers,
    may_think: bool,
    call_form: Option<Form>,
}

impl Chat {
    pub fn new(file: &ModelFile, tokenizer: &Tokenizer) -> Result<Chat> {
        let source: Option<&str> = file.optional(TEMPLATE_KEY)?;
        let template = match source {
            Some(source) => Template::parse(source).map_err(|error| error.to_string()),
            None => Err("the model has none, so it can only continue a raw prompt".into()),
        };
        Ok(Chat {
            path: file.path().into(),
            template,
            markers: Markers::new(tokenizer),
            may_think: source
                .is_some_and(|source| source.contains(parser::THINK) || source.contains(parser::THINK_END)),
            call_form: source.and_then(Form::of),
        })
    }

    /// The conversation up to where the assistant's next turn begins.
    pub fn prompt(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        options: &GenerateOptions,
    ) -> Result<Prompt> {
        let failure =
            |cause: &str| Error::Template { path: self.path.clone(), cause: markers::unescape(cause) };
        let template = self.template.as_ref().map_err(|cause| failure(cause))?;
        let tools = options.offered_tools()?;
        if !tools.is_empty() && self.call_form.is_none() {
            return Err(failure(
                "it has no tool calls in a form that Phobos reads (JSON, XML, GLM or Llama)",
            ));
        }

        let render = |messages: &[Message]| {
            template.render(self.variables(tokenizer, messages, tools, options.thinking))
        };
        let rendered = render(messages)
            .or_else(|error| with_one_system_message(messages).map_or(Err(error), |merged| render(&merged)))
            .map_err(|error| failure(&error.to_string()))?;
        let parser = Parser::new(&rendered, self.may_think, self.call_form, tools);
        Ok(Prompt { tokens: markers::encode(tokenizer, &rendered), parser, dropped: 0 })
    }

    /// As transformers passes them. Templates ask whether a key is there, so an empty one is left out.
    fn variables(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        tools: &[Tool],
        thinking: Option<bool>,
    ) -> Value {
        let spelling =
            |token: Option<u32>| String::from_utf8_lossy(&tokenizer.decode(token.as_slice())).into_owned();
        let messages: Vec<Value> = messages.iter().map(|message| self.escaped(&as_json(message))).collect();
        let tools: Vec<Value> = tools.iter().map(|tool| self.escaped(tool.definition())).collect();
        let variables = [
            ("messages", messages.into()),
            ("tools", if tools.is_empty() { Value::from(()) } else { tools.into() }),
            ("add_generation_prompt", true.into()),
            ("bos_token", spelling(tokenizer.bos()).into()),
            ("eos_token", spelling(tokenizer.eos()).into()),
        ];
        Value::from_pairs(variables.into_iter().chain(thinking.map(|on| ("enable_thinking", on.into()))))
    }

    /// `json` for a template, with every key and string kept as text.
    fn escaped(&self, json: &Json) -> Value {
        match json {
            Json::Null => Value::from(()),
            Json::Bool(flag) => Value::from(*flag),
            Json::Number(number) => {
                number.as_i128().map_or_else(|| number.as_f64().unwrap_or_default().into(), Value::from)
            }
            Json::String(text) => self.markers.escape(text).into(),
            Json::Array(items) => items.iter().map(|item| self.escaped(item)).collect::<Vec<_>>().into(),
            Json::Object(entries) => Value::from_pairs(
                entries.iter().map(|(key, value)| (self.markers.escape(key), self.escaped(value))),
            ),
        }
    }
}

fn as_json(message: &Message) -> Json {
    let mut json = json!({"role": message.role.name(), "content": message.content});
    if !message.reasoning.is_empty() {
        json["reasoning_content"] = message.reasoning.as_str().into();
    }
    let call = |call: &ToolCall| {
        // One broken call in the history must not block every later request.
        let arguments: Map<String, Json> = serde_json::from_str(&call.arguments).unwrap_or_default();
        json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}})
    };
    if !message.tool_calls.is_empty() {
        json["tool_calls"] = message.tool_calls.iter().map(call).collect();
    }
    if let Some(id) = &message.tool_call_id {
        json["tool_call_id"] = id.as_str().into();
    }
    json
}

/// The conversation with its system messages joined at its start, as strict templates demand, unless it is so.
fn with_one_system_message(messages: &[Message]) -> Option<Vec<Message>> {
    let is_system = |message: &&Message| message.role.is_system();
    messages.iter().skip(1).find(is_system)?;
    let texts: Vec<&str> =
        messages.iter().filter(is_system).map(|message| message.content.as_str()).collect();
    let others = messages.iter().filter(|message| !is_system(message)).cloned();
    Some([Message::system(texts.join("\n\n"))].into_iter().chain(others).collect())
}
