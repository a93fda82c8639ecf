//! `/v1/chat/completions`.

use std::sync::Arc;

use axum::body::Body;
use phobos_nn::{Event, GenerateOptions, Message, Model, ToolCall};
use serde::Serialize;
use serde_json::{Value, json};

use super::tools::{self, Kind, Offered, Tools};
use super::{
    Dialect, Envelope, Events, Field, Result, Scope, Server, constraint, finish_reason, logprobs_json,
    sampling, template,
};
use crate::json::{self, Extended};
use crate::with::With;
use crate::worker::{Job, Prompt, Scored, Tokens, Update};

const CHUNK: &str = "chat.completion.chunk";

pub struct Chat {
    envelope: Envelope,
    tools: Offered,
    /// If log-probabilities are wanted, what spells their tokens.
    speller: Option<Model>,
    /// The last is the present one, unless it has finished.
    choices: Vec<Choice>,
}

#[derive(Default)]
struct Choice {
    content: String,
    reasoning: String,
    calls: Vec<Value>,
    /// Kept only for an answer that is not streamed.
    scored: Vec<Scored>,
    finish: Option<&'static str>,
}

fn read_message(field: Field) -> Result<Message> {
    field.get("function_call").forbid()?;
    field.get("audio").forbid()?;
    let content = field.get("content").or(field.get("refusal")).text()?;
    let mut message = Message::new(template::role(&field.get("role"))?, content);
    message.reasoning = field.any(&["reasoning_content", "reasoning"]).text()?;
    message.name = field.get("name").optional()?;
    message.tool_call_id = field.get("tool_call_id").optional()?;
    for call in field.get("tool_calls").items()? {
        let (function, custom) = (call.get("function"), call.get("custom"));
        let arguments = match custom.value {
            Value::Null => tools::arguments(&function.get("arguments")),
            _ => tools::custom_arguments(&custom.get("input"))?,
        };
        let name: &str = function.or(custom).get("name").required()?;
        message.tool_calls.push(ToolCall::new(call.get("id").text()?, name, arguments));
    }
    Ok(message)
}

/// A choice with these `members`, and with the log-probabilities of `scored` if there is a `speller`.
fn choice_json<'a>(members: Value, speller: Option<&'a Model>, scored: &'a [Scored]) -> impl Serialize {
    let logprobs =
        speller.map(|model| Extended(json!({"refusal": null}), "content", logprobs_json(model, scored)));
    Extended(members, "logprobs", logprobs)
}

impl Chat {
    fn call_json(&self, call: &ToolCall) -> Value {
        let is_custom = self.tools.find(call).is_some_and(|tool| tool.kind == Kind::Custom);
        match is_custom.then(|| tools::custom_input(call)).flatten() {
            Some(input) => {
                json!({"id": call.id, "type": "custom", "custom": {"name": call.name, "input": input}})
            }
            None => {
                json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
            }
        }
    }

    /// The present choice, which is opened first if need be.
    fn open(&mut self, events: &mut Events) -> &mut Choice {
        if self.choices.last().is_none_or(|choice| choice.finish.is_some()) {
            let delta = json!({"role": "assistant", "content": ""});
            let members = json!({"index": self.choices.len(), "delta": delta, "finish_reason": null});
            self.envelope.chunk(CHUNK, choice_json(members, None, &[]), events);
            self.choices.push(Choice::default());
        }
        self.choices.last_mut().expect("there is one by now")
    }

    /// A chunk of the present choice, which is open.
    fn send(&mut self, delta: Value, scored: Vec<Scored>, events: &mut Events) {
        let index = self.choices.len() - 1;
        if !events.is_streamed {
            return self.choices[index].scored.extend(scored);
        }
        let members = json!({"index": index, "delta": delta, "finish_reason": self.choices[index].finish});
        self.envelope.chunk(CHUNK, choice_json(members, self.speller.as_ref(), &scored), events);
    }
}

impl Dialect for Chat {
    const ROUTE: &'static str = "/v1/chat/completions";

    fn read(body: &mut Value, server: &Arc<Server>, scope: Scope) -> Result<(Job, Chat)> {
        let request = &Field::root(body);
        for of_other_routes in ["instructions", "previous_response_id", "suffix"] {
            request.get(of_other_routes).forbid()?;
        }
        let messages = request.get("messages").items()?.map(read_message).collect::<Result<Vec<_>>>()?;
        if messages.is_empty() {
            return Err(request.get("messages").invalid("it needs at least one message"));
        }
        let mut job = sampling::job(request, server, scope, vec![Prompt::Chat(messages)])?;
        let format = request.get("response_format").or(request.get("text").get("format"));
        let options = template::read(job.options, request, template::effort(request))?
            .with(constraint::read(request, format)?, GenerateOptions::constraint);
        let mut tools = Tools::default();
        tools.add(&request.get("tools"))?;
        let (options, tools) = tools.offer(options, request)?;
        job.options = options;
        let speller = sampling::alternatives(request)?.map(|_| server.model.clone());
        Ok((
            job,
            Chat {
                envelope: Envelope::read(request, server, "chatcmpl-")?,
                tools,
                speller,
                choices: Vec::new(),
            },
        ))
    }

    fn tell(&mut self, update: Update, events: &mut Events) {
        match update {
            Update::Accepted => _ = self.open(events),
            Update::Piece(event, scored) => {
                let delta = match event {
                    Event::Text(text) => {
                        self.open(events).content += &text;
                        json!({"content": text})
                    }
                    Event::Reasoning(text) => {
                        self.open(events).reasoning += &text;
                        json!({"reasoning_content": text})
                    }
                    Event::ToolCall(call) => {
                        let mut delta = self.call_json(&call);
                        let calls = &mut self.open(events).calls;
                        calls.push(delta.clone());
                        delta["index"] = (calls.len() - 1).into();
                        json!({"tool_calls": [delta]})
                    }
                    _ => return,
                };
                self.send(delta, scored, events);
            }
            Update::ChoiceEnded(reason, scored) => {
                self.open(events).finish = Some(finish_reason(reason));
                self.send(json!({}), scored, events);
            }
            Update::Ended(tokens) => self.envelope.end(CHUNK, Ok(tokens), events),
            Update::Failed(error) => self.envelope.end(CHUNK, Err(error), events),
        }
    }

    fn whole(self, tokens: Tokens) -> Body {
        let Chat { envelope, speller, choices, .. } = self;
        let write = move |(index, Choice { content, reasoning, calls, scored, finish })| {
            let content = Some(content).filter(|content: &String| !content.is_empty() || calls.is_empty());
            let mut message = json!({"role": "assistant", "content": content, "refusal": null});
            if !reasoning.is_empty() {
                message["reasoning_content"] = reasoning.into();
            }
            if !calls.is_empty() {
                message["tool_calls"] = calls.into();
            }
            let members = json!({"index": index, "message": message, "finish_reason": finish});
            json::text(choice_json(members, speller.as_ref(), &scored))
        };
        envelope.whole("chat.completion", choices.into_iter().enumerate().map(write), tokens)
    }
}
