//! The three dialects of OpenAI's API: how each asks, and how it is answered.

mod chat;
mod completion;
mod field;
mod responses;
mod settings;

use std::time::SystemTime;

use axum::response::sse::Event;
use phobos_nn::FinishReason;
use serde_json::{Value, json};

pub use self::chat::Chat;
pub use self::completion::Completion;
pub use self::field::Field;
pub use self::responses::Responses;
use super::Server;
use super::error::ApiError;
use super::worker::{Job, Tokens, Update};

type Result<T> = std::result::Result<T, ApiError>;

/// The state of one answer.
pub trait Dialect: Sized + Send + 'static {
    const ROUTE: &'static str;

    fn read(request: &Field, server: &Server) -> Result<(Job, Self)>;

    /// Takes an update in, and adds the `events` that tell a stream of it.
    fn tell(&mut self, update: Update, events: &mut Vec<Event>);

    /// The answer that is not streamed, once it has been told all but the last update.
    fn whole(self, tokens: Tokens) -> Value;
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

    fn around(&self, object: &str, choices: Vec<Value>, tokens: Option<Tokens>) -> Value {
        let usage = tokens.map(|Tokens { prompt, cached, generated, reasoning, .. }| {
            json!({
                "prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated,
                "prompt_tokens_details": {"cached_tokens": cached},
                "completion_tokens_details": {"reasoning_tokens": reasoning},
            })
        });
        json!({
            "id": self.id, "object": object, "created": self.created, "model": self.model,
            "choices": choices, "usage": usage, "timings": tokens.map(timings),
        })
    }

    fn chunk(&self, object: &str, choice: Value) -> Event {
        Event::default().data(self.around(object, vec![choice], None).to_string())
    }

    fn end(&self, object: &str, outcome: Result<Tokens>, events: &mut Vec<Event>) {
        let last = match outcome {
            Ok(tokens) => self.streams_usage.then(|| self.around(object, Vec::new(), Some(tokens))),
            Err(error) => Some(error.json()),
        };
        let lines = last.map(|last| last.to_string()).into_iter().chain(["[DONE]".into()]);
        events.extend(lines.map(|line| Event::default().data(line)));
    }
}
