//! `/v1/responses`.

mod input;
mod output;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::body::Body;
use phobos_nn::{Event, FinishReason, GenerateOptions, ToolCall};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use self::input::Conversation;
use self::output::{Item, Text};
use super::tools::Offered;
use super::{
    Dialect, Events, Field, Result, Scope, Server, constraint, finish_reason, logprobs_json, new_id,
    sampling, template, timings, unix_time,
};
use crate::json::{self, Extended, Lazy};
use crate::with::With;
use crate::worker::{Job, Prompt, Scored, Tokens, Update};

/// The settings that a response repeats.
const ECHOED: [&str; 11] = [
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
    "truncation",
];

pub struct Responses {
    server: Arc<Server>,
    scope: Scope,
    id: String,
    tools: Offered,
    /// The request's items, if the response is to be stored.
    input: Option<Vec<Box<RawValue>>>,
    /// The members of the response, but for its output.
    members: BTreeMap<&'static str, Box<RawValue>>,
    /// The items that have ended, and the one that follows them.
    output: Vec<Item>,
    open: Option<Text>,
    is_cut: bool,
    events_sent: usize,
}

/// Its events.
impl Responses {
    /// An event with these `members`, and with one more that may be large.
    fn send(
        &mut self,
        kind: &str,
        mut members: Value,
        last: (&'static str, impl Serialize),
        events: &mut Events,
    ) {
        let kind = format!("response.{kind}");
        (members["type"], members["sequence_number"]) = (kind.as_str().into(), self.events_sent.into());
        self.events_sent += 1;
        events.send(Some(&kind), Extended(members, last.0, last.1));
    }

    fn send_response(&mut self, kind: &str, events: &mut Events) {
        self.send(kind, json!({}), ("response", self.json()), events);
    }

    fn send_item(&mut self, kind: &str, item: impl Serialize, events: &mut Events) {
        self.send(kind, json!({"output_index": self.output.len()}), ("item", item), events);
    }

    /// The members that place an event in `text`.
    fn place(&self, text: &Text) -> Value {
        json!({"output_index": self.output.len(), "item_id": text.id, "content_index": 0})
    }
}

/// Its state.
impl Responses {
    fn set(&mut self, name: &'static str, value: impl Serialize) {
        self.members.insert(name, json::raw(value));
    }

    fn json(&self) -> Box<RawValue> {
        #[derive(Serialize)]
        struct Response<Members, Output> {
            #[serde(flatten)]
            members: Members,
            output: Output,
        }
        let output = Lazy(self.output.iter().map(|item| item.json(Some(&self.server.model))));
        json::raw(Response { members: &self.members, output })
    }

    /// A client may refer to an item as soon as it has seen it.
    fn store_item(&self, item: &Item) {
        if self.input.is_some() {
            self.server.store.items.put(self.scope, item.id(), item.json(None).get());
        }
    }

    fn end_item(&mut self, item: Item, events: &mut Events) {
        self.store_item(&item);
        if events.is_streamed {
            self.send_item("output_item.done", item.json(Some(&self.server.model)), events);
        }
        self.output.push(item);
    }

    fn add_text(&mut self, is_reasoning: bool, piece: &str, scored: Vec<Scored>, events: &mut Events) {
        let model = self.server.model.clone();
        let mut text = self.open.take_if(|text| text.is_reasoning == is_reasoning).unwrap_or_else(|| {
            self.end_text("completed", events);
            let text = Text::new(is_reasoning);
            self.send_item("output_item.added", text.item(&[]), events);
            self.send("content_part.added", self.place(&text), ("part", text.part(Some(&model))), events);
            text
        });
        let mut members = self.place(&text);
        members["delta"] = piece.into();
        self.send(
            &format!("{}.delta", text.kind()),
            members,
            ("logprobs", logprobs_json(&model, &scored)),
            events,
        );
        text.text += piece;
        text.scored.extend(scored);
        self.open = Some(text);
    }

    /// Takes the log-probabilities of text that has been sent already.
    fn add_scored(&mut self, scored: Vec<Scored>, events: &mut Events) {
        if scored.is_empty() {
            return;
        }
        if self.open.as_ref().is_some_and(|text| !text.is_reasoning) {
            return self.add_text(false, "", scored, events);
        }
        let last_message = self.output.iter_mut().rev().find_map(|item| match item {
            Item::Text(text) if !text.is_reasoning => Some(text),
            _ => None,
        });
        if let Some(text) = last_message {
            text.scored.extend(scored);
        }
    }

    fn end_text(&mut self, status: &'static str, events: &mut Events) {
        let Some(mut text) = self.open.take() else { return };
        text.status = status;
        if events.is_streamed {
            let (model, mut members) = (self.server.model.clone(), self.place(&text));
            members["text"] = text.text.as_str().into();
            self.send(
                &format!("{}.done", text.kind()),
                members,
                ("logprobs", logprobs_json(&model, &text.scored)),
                events,
            );
            self.send("content_part.done", self.place(&text), ("part", text.part(Some(&model))), events);
        }
        self.end_item(Item::Text(text), events);
    }

    fn add_call(&mut self, call: &ToolCall, events: &mut Events) {
        self.end_text("completed", events);
        let item = output::call_item(call, self.tools.find(call));
        let streamed = match item["type"].as_str() {
            Some("function_call") => Some(("function_call_arguments", "arguments")),
            Some("custom_tool_call") => Some(("custom_tool_call_input", "input")),
            _ => None,
        };
        let mut opening = item.clone();
        opening["status"] = "in_progress".into();
        streamed.inspect(|&(_, member)| opening[member] = "".into());
        self.send_item("output_item.added", opening, events);
        if let Some((kind, member)) = streamed {
            let mut place = json!({"output_index": self.output.len(), "item_id": item["id"]});
            self.send(&format!("{kind}.delta"), place.clone(), ("delta", &item[member]), events);
            place["name"] = item["name"].clone();
            self.send(&format!("{kind}.done"), place, (member, &item[member]), events);
        }
        self.end_item(Item::Call(item), events);
    }

    fn status(&self) -> &'static str {
        if self.is_cut { "incomplete" } else { "completed" }
    }

    fn finish(&mut self, reason: FinishReason, events: &mut Events) {
        self.is_cut = finish_reason(reason) == "length";
        self.end_text(self.status(), events);
        self.set("status", self.status());
        self.set("incomplete_details", self.is_cut.then(|| json!({"reason": "max_output_tokens"})));
        if let Some(mut items) = self.input.take() {
            items.extend(self.output.iter().map(|item| item.json(None)));
            self.server.store.conversations.put(self.scope, &self.id, &json::text(items));
        }
    }

    fn set_usage(&mut self, tokens: Tokens) {
        let Tokens { prompt, cached, generated, reasoning, .. } = tokens;
        let usage = json!({
            "input_tokens": prompt, "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": generated, "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + generated,
        });
        self.set("usage", usage);
        self.set("timings", timings(tokens));
    }
}

/// A client that has hung up may still refer to the item that it saw begin.
impl Drop for Responses {
    fn drop(&mut self) {
        self.end_text("incomplete", &mut Events::new(false));
    }
}

/// The tokens that `truncation` leaves free for the answer, if the oldest turns may be dropped.
fn room_for_answer(request: &Field, context: usize) -> Result<Option<usize>> {
    let truncation = request.get("truncation");
    match truncation.optional()? {
        None | Some("disabled") => Ok(None),
        Some("auto") => Ok(Some(sampling::max_tokens(request)?.unwrap_or(usize::MAX).min(context / 4))),
        Some(_) => Err(truncation.unsupported()),
    }
}

impl Dialect for Responses {
    const ROUTE: &'static str = "/v1/responses";

    fn read(body: &mut Value, server: &Arc<Server>, scope: Scope) -> Result<(Job, Responses)> {
        let echoed = ECHOED.into_iter().filter(|name| !body[name].is_null());
        let members = echoed.map(|name| (name, json::raw(&body[name]))).collect();
        if let Some(items) = input::expand(&Field::root(body), &server.store, scope)? {
            body["input"] = items.into();
            body.as_object_mut().and_then(|body| body.shift_remove("previous_response_id"));
        }
        let request = &Field::root(body);
        request.get("prompt").forbid()?;
        request.get("suffix").forbid()?;
        request.any(&["n", "n_cmpl"]).number_up_to(1, 1)?;

        let Conversation { messages, tools, effort, format, is_prefilled } = Conversation::read(request)?;
        let mut job = sampling::job(request, server, scope, vec![Prompt::Chat(messages)])?;
        let includes_logprobs =
            request.get("include").items()?.any(|it| it.value == "message.output_text.logprobs");
        let alternatives = sampling::alternatives(request)?.or(includes_logprobs.then_some(0));
        // An agent may end its input with an answer that is whole, and then wants another.
        let starts_turn = !is_prefilled && request.get("add_generation_prompt").value != false;
        let options = (job
            .options
            .with(starts_turn.then_some(false), GenerateOptions::continue_final_message))
        .with(alternatives, GenerateOptions::logprobs)
        .with(constraint::read(request, format)?, GenerateOptions::constraint)
        .with(room_for_answer(request, server.model.info().context)?, GenerateOptions::drop_oldest_turns);
        let (options, tools) = tools.offer(template::read(options, request, effort)?, request)?;
        job.options = options;

        let is_stored = request.get("store").optional()?.unwrap_or(true) && server.store.is_enabled();
        let input = is_stored.then(|| match &body["input"] {
            Value::Array(items) => items.iter().map(json::raw).collect(),
            Value::Null => Vec::new(),
            text => vec![json::raw(json!({"role": "user", "content": text}))],
        });
        let mut response = Responses {
            server: server.clone(),
            scope,
            id: new_id("resp_"),
            tools,
            input,
            members,
            output: Vec::new(),
            open: None,
            is_cut: false,
            events_sent: 0,
        };
        for (name, value) in [
            ("id", json!(response.id)),
            ("object", json!("response")),
            ("created_at", json!(unix_time())),
            ("model", json!(server.name)),
            ("status", json!("in_progress")),
            ("store", json!(is_stored)),
            ("tools", json!([])),
            ("tool_choice", json!("auto")),
            ("parallel_tool_calls", json!(true)),
            ("usage", Value::Null),
            ("error", Value::Null),
            ("incomplete_details", Value::Null),
        ] {
            response.members.entry(name).or_insert_with(|| json::raw(value));
        }
        Ok((job, response))
    }

    fn tell(&mut self, update: Update, events: &mut Events) {
        match update {
            Update::Accepted if events.is_streamed => {
                self.send_response("created", events);
                self.send_response("in_progress", events);
            }
            Update::Accepted => {}
            Update::Piece(Event::Text(text), scored) => self.add_text(false, &text, scored, events),
            Update::Piece(event, scored) => {
                self.add_scored(scored, events);
                match event {
                    Event::Reasoning(text) => self.add_text(true, &text, Vec::new(), events),
                    Event::ToolCall(call) => self.add_call(&call, events),
                    _ => {}
                }
            }
            Update::ChoiceEnded(reason, scored) => {
                self.add_scored(scored, events);
                self.finish(reason, events);
            }
            Update::Ended(tokens) => {
                self.set_usage(tokens);
                self.send_response(self.status(), events);
            }
            Update::Failed(error) => {
                self.set("status", "failed");
                self.set("error", json!({"code": "server_error", "message": error.message}));
                self.send_response("failed", events);
            }
        }
    }

    fn whole(mut self, tokens: Tokens) -> Body {
        self.set_usage(tokens);
        String::from(Box::<str>::from(self.json())).into()
    }
}
