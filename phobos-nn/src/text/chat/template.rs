//! One of a model's chat templates, and what it is given.

use std::sync::OnceLock;

use minijinja::Value;
use phobos_gguf::Tokenizer;

use super::forms::Form;
use super::jinja::{self, Template};
use super::literal::Literal;
use super::markers::Markers;
use super::parser::{THINK, THINK_END};
use super::prefill::{PLACEHOLDER, Prefill};
use super::variables::{EFFORT, GENERATION_PROMPT, Variables};
use crate::Result;
use crate::text::chat::{Message, Role, Tool, ToolCall};

pub(super) struct ChatTemplate {
    source: String,
    /// Or what is wrong with it. It stays unset while the host lacks the memory to parse it.
    parsed: OnceLock<Result<Template, String>>,
    pub may_think: bool,
    pub form: Option<&'static Form>,
}

impl ChatTemplate {
    pub fn new(source: &str) -> ChatTemplate {
        let may_think = source.contains(THINK) || source.contains(THINK_END);
        let template = ChatTemplate {
            source: source.into(),
            parsed: OnceLock::new(),
            may_think,
            form: Form::of(source),
        };
        // So that the first chat need not.
        _ = template.parsed();
        template
    }

    pub fn parsed(&self) -> Result<&Result<Template, String>> {
        if let Some(parsed) = self.parsed.get() {
            return Ok(parsed);
        }
        let parsed = match self.source.trim_start_matches('\u{FEFF}').trim() {
            "" => Err("it is empty".into()),
            _ => Template::parse(&self.source)?.map_err(|error| error.to_string()),
        };
        Ok(self.parsed.get_or_init(|| parsed))
    }
}

type Rendered = Result<String, minijinja::Error>;

/// All that a template is given besides the messages.
pub(super) struct Renderer<'a> {
    pub template: &'a Template,
    pub form: Option<&'static Form>,
    pub tokenizer: &'a Tokenizer,
    pub markers: &'a Markers,
    pub tools: &'a [Tool],
    pub variables: &'a Variables<'a>,
}

impl Renderer<'_> {
    /// The conversation, up to where the assistant's next turn begins if it `opens_turn`.
    pub fn closed(&self, messages: &[Message], opens_turn: bool) -> Rendered {
        self.render(messages, None, opens_turn)
    }

    /// The conversation, and then the assistant's turn as far as `prefill` has it.
    pub fn continued(&self, history: &[Message], prefill: Prefill) -> Rendered {
        let mut last = vec![("role", "assistant".into())];
        match prefill.answer {
            None => last.extend([("content", "".into()), ("reasoning_content", PLACEHOLDER.into())]),
            Some(_) => {
                last.push(("content", PLACEHOLDER.into()));
                last.extend(
                    (!prefill.reasoning.is_empty())
                        .then(|| ("reasoning_content", self.text(prefill.reasoning))),
                );
            }
        }
        let whole = self.render(history, Some(Value::from_pairs::<_, _, Value>(last)), false)?;
        let start = match whole.rfind(PLACEHOLDER) {
            Some(at) => whole[..at].into(),
            None => self.closed(history, true).map(|prompt| prompt.clone() + &prefill.lead_in(&prompt))?,
        };
        Ok(start + &self.markers.escape(prefill.unfinished()))
    }

    /// If the template refuses the reasoning effort or the places of the system messages, it gets others.
    fn render(&self, messages: &[Message], last: Option<Value>, opens_turn: bool) -> Rendered {
        let render = |messages: &[Message]| {
            let messages: Vec<Value> =
                messages.iter().flat_map(|message| self.turns(message)).chain(last.clone()).collect();
            let variables = self.variables(messages, opens_turn);
            let render = |effort: Option<&str>| {
                let effort = effort.map(|effort| (EFFORT, effort.into()));
                self.template.render(Value::from_pairs(variables.iter().cloned().chain(effort)))
            };
            render(None).or_else(|error| {
                let efforts =
                    self.variables.nearest_efforts().into_iter().filter(|_| jinja::is_refusal(&error));
                efforts.map(Some).find_map(|effort| render(effort).ok()).ok_or(error)
            })
        };
        render(messages)
            .or_else(|error| with_one_system_message(messages).map_or(Err(error), |merged| render(&merged)))
    }

    /// As transformers passes them. Of two with one name, the later counts.
    fn variables(&self, messages: Vec<Value>, opens_turn: bool) -> Vec<(&str, Value)> {
        let spelling = |token: Option<u32>| {
            String::from_utf8_lossy(&self.tokenizer.decode(token.as_slice())).into_owned()
        };
        let tools: Vec<Value> = self.tools.iter().map(|tool| self.value(&tool.definition().into())).collect();
        let own = [
            ("messages", messages.into()),
            ("tools", if tools.is_empty() { Value::from(()) } else { tools.into() }),
            (GENERATION_PROMPT, opens_turn.into()),
            ("bos_token", spelling(self.tokenizer.bos()).into()),
            ("eos_token", spelling(self.tokenizer.eos()).into()),
        ];
        self.variables.0.iter().map(|(&name, value)| (name, self.value(value))).chain(own).collect()
    }

    /// Templates ask whether a key is there, so an empty one is left out.
    fn turns(&self, message: &Message) -> Vec<Value> {
        let calls_are_turns = self.form.is_some_and(|form| form.calls_are_turns);
        let role =
            if calls_are_turns && message.role == Role::Tool { "observation" } else { message.role.name() };
        let mut turn = vec![("role", role.into()), ("content", self.text(&message.content))];
        turn.extend(message.name.as_deref().map(|name| ("name", self.text(name))));
        turn.extend(
            (!message.reasoning.is_empty()).then(|| ("reasoning_content", self.text(&message.reasoning))),
        );
        let calls = message.tool_calls.iter();
        if calls.len() > 0 && calls_are_turns {
            let own_turn = |call: &ToolCall| {
                let content = self.text(&format!("{:#}", arguments(call)));
                vec![("role", role.into()), ("metadata", self.text(&call.name)), ("content", content)]
            };
            let turns = (!message.content.is_empty()).then_some(turn).into_iter().chain(calls.map(own_turn));
            return turns.map(Value::from_pairs).collect();
        }
        let call = |call: &ToolCall| {
            let function = Value::from_pairs([
                ("name", self.text(&call.name)),
                ("arguments", self.value(&arguments(call))),
            ]);
            Value::from_pairs([
                ("id", self.text(&call.id)),
                ("type", "function".into()),
                ("function", function),
            ])
        };
        turn.extend((calls.len() > 0).then(|| ("tool_calls", calls.map(call).collect::<Vec<_>>().into())));
        turn.extend(message.tool_call_id.as_deref().map(|id| ("tool_call_id", self.text(id))));
        vec![Value::from_pairs(turn)]
    }

    fn text(&self, text: &str) -> Value {
        self.markers.escape(text).into()
    }

    /// With every key and string kept as text.
    fn value(&self, literal: &Literal) -> Value {
        match literal {
            Literal::Null => Value::from(()),
            Literal::Bool(flag) => Value::from(*flag),
            Literal::Number(digits) => jinja::number(digits),
            Literal::String(text) => self.text(text),
            Literal::Array(items) => items.iter().map(|item| self.value(item)).collect::<Vec<_>>().into(),
            Literal::Object(entries) => {
                Value::from_pairs(entries.iter().map(|(key, value)| (self.text(key), self.value(value))))
            }
        }
    }
}

/// One broken call in the history must not block every later request.
fn arguments(call: &ToolCall) -> Literal {
    let object = Literal::parse(&call.arguments).filter(|arguments| matches!(arguments, Literal::Object(_)));
    object.unwrap_or(Literal::Object(Vec::new()))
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
