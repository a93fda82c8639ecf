//! `/v1/responses`. Nothing is stored, so each request has its whole conversation.

use axum::response::sse;
use phobos_nn::{Event, FinishReason, GenerateOptions, Message, Model, Role, ToolCall};
use serde_json::{Value, json};

use super::chat::logprobs_json;
use super::settings::{self, MOST_ALTERNATIVES};
use super::{Dialect, Field, Result, Server, finish_reason, new_id, timings, unix_time};
use crate::commands::serve::worker::{Job, Prompt, Tokens, Update};
use crate::options::With;

/// The settings that a response repeats.
const ECHOED: [&str; 9] = [
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
];

pub struct Responses {
    model: Model,
    /// With the items that have ended.
    response: Value,
    open: Option<Part>,
    events: usize,
}

/// The text of a message or of reasoning, each of which is an item with one part.
struct Part {
    id: String,
    is_reasoning: bool,
    text: String,
    logprobs: Vec<Value>,
}

impl Part {
    fn kind(&self) -> &'static str {
        if self.is_reasoning { "reasoning_text" } else { "output_text" }
    }

    fn json(&self) -> Value {
        match self.is_reasoning {
            true => json!({"type": self.kind(), "text": self.text}),
            false => {
                json!({"type": self.kind(), "text": self.text, "annotations": [], "logprobs": self.logprobs})
            }
        }
    }

    fn item(&self, status: &str, content: &[Value]) -> Value {
        match self.is_reasoning {
            true => {
                json!({"type": "reasoning", "id": self.id, "status": status, "summary": [], "content": content})
            }
            false => {
                json!({"type": "message", "id": self.id, "status": status, "role": "assistant", "content": content})
            }
        }
    }
}

/// The assistant's turn that an item belongs to. Reasoning, text and calls are items of their own, in that order.
fn turn(messages: &mut Vec<Message>, goes_on: impl Fn(&Message) -> bool) -> &mut Message {
    if !messages.last().is_some_and(|last| last.role == Role::Assistant && goes_on(last)) {
        messages.push(Message::assistant(""));
    }
    messages.last_mut().expect("there is one by now")
}

fn read_input(request: &Field) -> Result<Vec<Message>> {
    let mut messages = Vec::from_iter(request.get("instructions").optional::<&str>()?.map(Message::system));
    let input = request.get("input");
    if let Some(text) = input.value.as_str() {
        messages.push(Message::user(text));
        return Ok(messages);
    }
    for item in input.items()? {
        let text = |name| item.get(name).text();
        match item.get("type").optional()?.unwrap_or("message") {
            "message" => match settings::role(&item.get("role"))? {
                Role::Assistant => {
                    turn(&mut messages, |turn| turn.content.is_empty()).content = text("content")?
                }
                role => messages.push(Message::new(role, text("content")?)),
            },
            "reasoning" => {
                let reasoning = Some(text("content")?).filter(|text| !text.is_empty());
                turn(&mut messages, |_| false).reasoning = reasoning.map_or_else(|| text("summary"), Ok)?;
            }
            "function_call" => {
                let call =
                    ToolCall::new(text("call_id")?, item.get("name").required::<&str>()?, text("arguments")?);
                turn(&mut messages, |_| true).tool_calls.push(call);
            }
            "function_call_output" => messages.push(Message::tool_result(text("call_id")?, text("output")?)),
            _ => return Err(item.get("type").unsupported()),
        }
    }
    if messages.is_empty() { Err(input.invalid("it is missing or empty")) } else { Ok(messages) }
}

impl Responses {
    fn event(&mut self, kind: &str, mut fields: Value) -> sse::Event {
        let kind = format!("response.{kind}");
        (fields["type"], fields["sequence_number"]) = (kind.as_str().into(), self.events.into());
        self.events += 1;
        sse::Event::default().event(kind).data(fields.to_string())
    }

    fn of_response(&mut self, kind: &str) -> sse::Event {
        self.event(kind, json!({"response": self.response}))
    }

    fn output(&mut self) -> &mut Vec<Value> {
        self.response["output"].as_array_mut().expect("a response starts with a list")
    }

    fn of_item(&mut self, kind: &str, mut fields: Value) -> sse::Event {
        fields["output_index"] = self.output().len().into();
        self.event(kind, fields)
    }

    fn of_part(&mut self, kind: &str, part: &Part, mut fields: Value) -> sse::Event {
        (fields["item_id"], fields["content_index"]) = (part.id.as_str().into(), 0.into());
        self.of_item(kind, fields)
    }

    fn end_item(&mut self, item: Value, events: &mut Vec<sse::Event>) {
        events.push(self.of_item("output_item.done", json!({"item": item})));
        self.output().push(item);
    }

    fn add_text(
        &mut self,
        is_reasoning: bool,
        text: &str,
        logprobs: Vec<Value>,
        events: &mut Vec<sse::Event>,
    ) {
        let mut part = self.open.take_if(|part| part.is_reasoning == is_reasoning).unwrap_or_else(|| {
            self.end_text("completed", events);
            let id = new_id(if is_reasoning { "rs_" } else { "msg_" });
            let part = Part { id, is_reasoning, text: String::new(), logprobs: Vec::new() };
            events.push(self.of_item("output_item.added", json!({"item": part.item("in_progress", &[])})));
            events.push(self.of_part("content_part.added", &part, json!({"part": part.json()})));
            part
        });
        events.push(self.of_part(
            &format!("{}.delta", part.kind()),
            &part,
            json!({"delta": text, "logprobs": logprobs}),
        ));
        part.text += text;
        part.logprobs.extend(logprobs);
        self.open = Some(part);
    }

    fn end_text(&mut self, status: &str, events: &mut Vec<sse::Event>) {
        let Some(part) = self.open.take() else { return };
        let whole = json!({"text": part.text, "logprobs": part.logprobs});
        events.push(self.of_part(&format!("{}.done", part.kind()), &part, whole));
        events.push(self.of_part("content_part.done", &part, json!({"part": part.json()})));
        self.end_item(part.item(status, &[part.json()]), events);
    }

    fn add_call(
        &mut self,
        ToolCall { id: call_id, name, arguments, .. }: ToolCall,
        events: &mut Vec<sse::Event>,
    ) {
        self.end_text("completed", events);
        let id = new_id("fc_");
        let item = |status, arguments| json!({"type": "function_call", "id": id, "call_id": call_id, "name": name, "arguments": arguments, "status": status});
        events.push(self.of_item("output_item.added", json!({"item": item("in_progress", "")})));
        events
            .push(self.of_item("function_call_arguments.delta", json!({"item_id": id, "delta": arguments})));
        events.push(self.of_item(
            "function_call_arguments.done",
            json!({"item_id": id, "name": name, "arguments": arguments}),
        ));
        self.end_item(item("completed", &arguments), events);
    }

    fn finish(&mut self, reason: FinishReason, events: &mut Vec<sse::Event>) {
        let is_cut = finish_reason(reason) == "length";
        let status = if is_cut { "incomplete" } else { "completed" };
        self.end_text(status, events);
        self.response["status"] = status.into();
        self.response["incomplete_details"] = is_cut.then(|| json!({"reason": "max_output_tokens"})).into();
    }

    fn set_usage(&mut self, tokens: Tokens) {
        let Tokens { prompt, cached, generated, reasoning, .. } = tokens;
        self.response["timings"] = timings(tokens);
        self.response["usage"] = json!({
            "input_tokens": prompt, "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": generated, "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + generated,
        });
    }
}

impl Dialect for Responses {
    const ROUTE: &'static str = "/v1/responses";

    fn read(request: &Field, server: &Server) -> Result<(Job, Responses)> {
        for stored in ["previous_response_id", "conversation", "prompt"] {
            request.get(stored).only(Value::Null)?;
        }
        request.get("background").only(json!(false))?;
        request.get("truncation").only(json!("disabled"))?;
        request.get("n").only(json!(1))?;
        let prompts = vec![Prompt::Chat(read_input(request)?)];
        let mut job = settings::job(request, server, prompts, request.get("max_output_tokens"))?;
        let alternatives = request.get("top_logprobs").number_up_to(0, MOST_ALTERNATIVES)?.unwrap_or(0);
        let includes =
            request.get("include").items()?.any(|item| item.value == "message.output_text.logprobs");
        let (effort, format) = (request.get("reasoning").get("effort"), request.get("text").get("format"));
        job.options = settings::of_chat(job.options, request, effort, format)?
            .with((includes || alternatives > 0).then_some(alternatives), GenerateOptions::logprobs);

        let mut response = json!({
            "id": new_id("resp_"), "object": "response", "created_at": unix_time(), "model": server.name,
            "status": "in_progress", "output": [], "usage": null, "error": null, "incomplete_details": null,
            "store": false, "tools": [], "tool_choice": "auto", "parallel_tool_calls": true,
        });
        for name in ECHOED.into_iter().filter(|name| !request.value[name].is_null()) {
            response[name] = request.value[name].clone();
        }
        Ok((job, Responses { model: server.model.clone(), response, open: None, events: 0 }))
    }

    fn tell(&mut self, update: Update, events: &mut Vec<sse::Event>) {
        match update {
            Update::Accepted => events.extend(["created", "in_progress"].map(|kind| self.of_response(kind))),
            Update::Piece(Event::Text(text), logprobs) => {
                self.add_text(false, &text, logprobs_json(&self.model, &logprobs), events)
            }
            Update::Piece(Event::Reasoning(text), _) => self.add_text(true, &text, Vec::new(), events),
            Update::Piece(Event::ToolCall(call), _) => self.add_call(call, events),
            Update::Piece(..) => {}
            Update::ChoiceEnded(reason, _) => self.finish(reason, events),
            Update::Ended(tokens) => {
                self.set_usage(tokens);
                events.push(self.of_response(if self.response["status"] == "completed" {
                    "completed"
                } else {
                    "incomplete"
                }));
            }
            Update::Failed(error) => {
                self.response["status"] = "failed".into();
                self.response["error"] = json!({"code": "server_error", "message": error.message});
                events.push(self.of_response("failed"));
            }
        }
    }

    fn whole(mut self, tokens: Tokens) -> Value {
        self.set_usage(tokens);
        self.response
    }
}
