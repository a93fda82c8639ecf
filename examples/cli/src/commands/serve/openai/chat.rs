//! `/v1/chat/completions`.

use axum::response::sse;
use phobos_nn::{Event, GenerateOptions, Logprobs, Message, Model, ToolCall};
use serde_json::{Value, json};

use super::settings::{self, MOST_ALTERNATIVES};
use super::{Dialect, Envelope, Field, Result, Server, finish_reason};
use crate::commands::serve::worker::{Job, Prompt, Tokens, Update};
use crate::options::With;

const CHUNK: &str = "chat.completion.chunk";

pub struct Chat {
    envelope: Envelope,
    /// If log-probabilities are wanted, what spells their tokens.
    speller: Option<Model>,
    ended: Vec<Value>,
    /// Of the present choice.
    turn: Option<Message>,
    logprobs: Vec<Value>,
}

fn read_message(field: Field) -> Result<Message> {
    let mut message = Message::new(settings::role(&field.get("role"))?, field.get("content").text()?);
    message.reasoning = field.get("reasoning_content").or(field.get("reasoning")).text()?;
    message.tool_call_id = field.get("tool_call_id").optional()?;
    for call in field.get("tool_calls").items()? {
        let (id, function) = (call.get("id").text()?, call.get("function"));
        let arguments = function.get("arguments").value;
        let arguments = arguments.as_str().map_or_else(|| arguments.to_string(), String::from);
        message.tool_calls.push(ToolCall::new(id, function.get("name").required::<&str>()?, arguments));
    }
    Ok(message)
}

fn call_json(call: &ToolCall) -> Value {
    json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
}

/// Responses have the same form.
pub fn logprobs_json(model: &Model, logprobs: &[Logprobs]) -> Vec<Value> {
    let token = |token, logprob: f32| {
        let bytes = model.token_bytes(token);
        // JSON has no infinity.
        json!({"token": String::from_utf8_lossy(bytes), "logprob": logprob.max(-9999.0), "bytes": bytes})
    };
    let entry = |entry: &Logprobs| {
        let mut chosen = token(entry.token, entry.logprob);
        chosen["top_logprobs"] =
            entry.alternatives.iter().map(|&(other, logprob)| token(other, logprob)).collect();
        chosen
    };
    logprobs.iter().map(entry).collect()
}

impl Chat {
    /// A chunk of the present choice, which is opened first if need be.
    fn send(
        &mut self,
        delta: Value,
        logprobs: &[Logprobs],
        finish: Option<&str>,
        events: &mut Vec<sse::Event>,
    ) {
        self.open(events);
        let logprobs = self.speller.as_ref().map(|model| logprobs_json(model, logprobs));
        self.logprobs.extend(logprobs.iter().flatten().cloned());
        let logprobs = logprobs.map(|content| json!({"content": content}));
        let choice =
            json!({"index": self.ended.len(), "delta": delta, "logprobs": logprobs, "finish_reason": finish});
        events.push(self.envelope.chunk(CHUNK, choice));
    }

    fn open(&mut self, events: &mut Vec<sse::Event>) -> &mut Message {
        self.turn.get_or_insert_with(|| {
            let delta = json!({"role": "assistant", "content": ""});
            let choice =
                json!({"index": self.ended.len(), "delta": delta, "logprobs": null, "finish_reason": null});
            events.push(self.envelope.chunk(CHUNK, choice));
            Message::assistant("")
        })
    }

    fn close(&mut self, finish: &str) {
        let Some(Message { content, reasoning, tool_calls, .. }) = self.turn.take() else { return };
        let content = Some(content).filter(|content| !content.is_empty() || tool_calls.is_empty());
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if !tool_calls.is_empty() {
            message["tool_calls"] = tool_calls.iter().map(call_json).collect();
        }
        let logprobs = self.speller.as_ref().map(|_| json!({"content": std::mem::take(&mut self.logprobs)}));
        self.ended.push(json!({"index": self.ended.len(), "message": message, "logprobs": logprobs, "finish_reason": finish}));
    }
}

impl Dialect for Chat {
    const ROUTE: &'static str = "/v1/chat/completions";

    fn read(request: &Field, server: &Server) -> Result<(Job, Chat)> {
        request.get("functions").only(json!([]))?;
        request.get("modalities").only(json!(["text"]))?;
        let messages = request.get("messages").items()?.map(read_message).collect::<Result<Vec<_>>>()?;
        if messages.is_empty() {
            return Err(request.get("messages").invalid("it needs at least one message"));
        }
        let most_tokens = request.get("max_completion_tokens").or(request.get("max_tokens"));
        let mut job = settings::job(request, server, vec![Prompt::Chat(messages)], most_tokens)?;
        let alternatives = request.get("top_logprobs").number_up_to(0, MOST_ALTERNATIVES)?.unwrap_or(0);
        let logprobs = request.get("logprobs").optional()?.unwrap_or(false).then_some(alternatives);
        job.options = settings::of_chat(
            job.options,
            request,
            request.get("reasoning_effort"),
            request.get("response_format"),
        )?
        .with(logprobs, GenerateOptions::logprobs);
        let (envelope, speller) =
            (Envelope::read(request, server, "chatcmpl-")?, logprobs.map(|_| server.model.clone()));
        Ok((job, Chat { envelope, speller, ended: Vec::new(), turn: None, logprobs: Vec::new() }))
    }

    fn tell(&mut self, update: Update, events: &mut Vec<sse::Event>) {
        match update {
            Update::Accepted => _ = self.open(events),
            Update::Piece(event, logprobs) => {
                let turn = self.open(events);
                let delta = match event {
                    Event::Text(text) => {
                        turn.content += &text;
                        json!({"content": text})
                    }
                    Event::Reasoning(text) => {
                        turn.reasoning += &text;
                        json!({"reasoning_content": text})
                    }
                    Event::ToolCall(call) => {
                        let mut delta = call_json(&call);
                        delta["index"] = turn.tool_calls.len().into();
                        turn.tool_calls.push(call);
                        json!({"tool_calls": [delta]})
                    }
                    _ => json!({}),
                };
                self.send(delta, &logprobs, None, events);
            }
            Update::ChoiceEnded(reason, logprobs) => {
                self.send(json!({}), &logprobs, Some(finish_reason(reason)), events);
                self.close(finish_reason(reason));
            }
            Update::Ended(tokens) => self.envelope.end(CHUNK, Ok(tokens), events),
            Update::Failed(error) => self.envelope.end(CHUNK, Err(error), events),
        }
    }

    fn whole(self, tokens: Tokens) -> Value {
        self.envelope.around("chat.completion", self.ended, Some(tokens))
    }
}
