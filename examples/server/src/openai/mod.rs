//! The three dialects of OpenAI's API: how each asks, and how it is answered.

mod chat;
mod completion;
mod constraint;
mod field;
mod responses;
mod sampling;
mod template;
mod tools;
mod unsupported;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::SystemTime;

use axum::body::Body;
use axum::response::sse::Event;
use futures_util::stream;
use phobos_nn::{FinishReason, Model};
use serde::Serialize;
use serde_json::{Value, json};

pub use self::chat::Chat;
pub use self::completion::Completion;
pub use self::field::Field;
pub use self::responses::Responses;
use super::Server;
use super::error::ApiError;
use super::guard::Scope;
use super::json::{self, Extended, Lazy};
use super::worker::{Job, Scored, Tokens, Update};

type Result<T> = std::result::Result<T, ApiError>;

/// The state of one answer.
pub trait Dialect: Sized + Send + 'static {
    const ROUTE: &'static str;

    /// It leaves a `body` that refers to nothing stored, so that a recording of it replays on any server.
    fn read(body: &mut Value, server: &Arc<Server>, scope: Scope) -> Result<(Job, Self)>;

    /// Takes an update in, and adds the `events` that tell a stream of it.
    fn tell(&mut self, update: Update, events: &mut Events);

    /// The answer that is not streamed, once it has been told all but the last update.
    fn whole(self, tokens: Tokens) -> Body;
}

/// Server-sent events. Unless the answer is streamed, none is written.
pub struct Events {
    is_streamed: bool,
    pub list: Vec<Event>,
}

impl Events {
    pub fn new(is_streamed: bool) -> Events {
        Events { is_streamed, list: Vec::new() }
    }

    fn send(&mut self, name: Option<&str>, data: impl Serialize) {
        if self.is_streamed {
            self.list.push(name.into_iter().fold(Event::default(), Event::event).data(json::text(data)));
        }
    }
}

fn new_id(prefix: &str) -> String {
    format!("{prefix}{:032x}", fastrand::u128(..))
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// llama.cpp's addition, which benchmarks read.
fn timings(tokens: Tokens) -> Value {
    json!({"predicted_ms": tokens.writing.as_secs_f64() * 1e3})
}

fn finish_reason(reason: FinishReason) -> &'static str {
    match reason {
        FinishReason::Length | FinishReason::ContextFull => "length",
        FinishReason::ToolCalls => "tool_calls",
        _ => "stop",
    }
}

/// JSON has no infinity.
fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

/// The list of log-probabilities that chats and responses have.
fn logprobs_json<'a>(model: &'a Model, tokens: &'a [Scored]) -> impl Serialize {
    #[derive(Serialize)]
    struct Token<'a> {
        token: std::borrow::Cow<'a, str>,
        logprob: f32,
        bytes: &'a [u8],
    }
    fn token(bytes: &[u8], logprob: f32) -> Token<'_> {
        Token { token: String::from_utf8_lossy(bytes), logprob: finite(logprob), bytes }
    }
    #[derive(Serialize)]
    struct Entry<'a> {
        #[serde(flatten)]
        chosen: Token<'a>,
        top_logprobs: Vec<Token<'a>>,
    }
    Lazy(tokens.iter().map(move |Scored { bytes, logprobs }| {
        let others =
            logprobs.alternatives.iter().map(|&(other, logprob)| token(model.token_bytes(other), logprob));
        Entry { chosen: token(bytes, logprobs.logprob), top_logprobs: others.collect() }
    }))
}

/// What chats and completions have around their choices.
struct Envelope {
    id: String,
    created: u64,
    model: String,
    streams_usage: bool,
}

impl Envelope {
    fn read(request: &Field, server: &Server, prefix: &str) -> Result<Envelope> {
        let streams_usage = request.get("stream_options").get("include_usage").optional()?.unwrap_or(false);
        Ok(Envelope { id: new_id(prefix), created: unix_time(), model: server.name.clone(), streams_usage })
    }

    fn around<C>(&self, object: &str, choices: C, tokens: Option<Tokens>) -> Extended<C> {
        let usage = tokens.map(|Tokens { prompt, cached, generated, reasoning, .. }| {
            json!({
                "prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated,
                "prompt_tokens_details": {"cached_tokens": cached},
                "completion_tokens_details": {"reasoning_tokens": reasoning},
            })
        });
        let members = json!({
            "id": self.id, "object": object, "created": self.created, "model": self.model,
            "usage": usage, "timings": tokens.map(timings),
        });
        Extended(members, "choices", choices)
    }

    fn chunk(&self, object: &str, choice: impl Serialize, events: &mut Events) {
        if events.is_streamed {
            events.send(None, self.around(object, [choice], None));
        }
    }

    fn end(&self, object: &str, outcome: Result<Tokens>, events: &mut Events) {
        match outcome {
            Ok(tokens) if self.streams_usage => {
                events.send(None, self.around(object, json!([]), Some(tokens)))
            }
            Ok(_) => {}
            Err(error) => events.send(None, error.json()),
        }
        events.list.push(Event::default().data("[DONE]"));
    }

    /// Several choices are each written when the client has taken the one before, since log-probabilities take
    /// far more room as text.
    fn whole(
        &self,
        object: &str,
        choices: impl ExactSizeIterator<Item = String> + Send + 'static,
        tokens: Tokens,
    ) -> Body {
        let mut opening = json::text(self.around(object, json!([]), Some(tokens)));
        let closing = opening.split_off(opening.len() - "]}".len());
        let count = choices.len();
        let choices =
            choices.zip(1..).map(move |(choice, number)| if number < count { choice + "," } else { choice });
        let parts = [opening].into_iter().chain(choices).chain([closing]);
        match count {
            1 => String::from_iter(parts).into(),
            _ => Body::from_stream(stream::iter(parts.map(Ok::<_, Infallible>))),
        }
    }
}
