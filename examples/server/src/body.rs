//! Reads and parses requests' bodies, within a budget of memory.

use std::sync::Arc;
use std::time::Duration;

use axum::body::HttpBody;
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use super::error::ApiError;

pub const MAX_BODY_BYTES: usize = 16 << 20;
/// Beyond a context of token ids. A parsed value takes up to 300 bytes, for as few as two of the body's.
const MAX_VALUES: usize = 1 << 20;
/// A body up to this size never waits for a larger one.
const SMALL_BYTES: usize = 256 << 10;
const MAX_SMALL_BYTES_PARSING: usize = 2 << 20;
const MAX_LARGE_BYTES_HELD: usize = 256 << 20;

pub struct Bodies {
    timeout: Duration,
    /// A permit for each byte of the large bodies whose requests have yet to end.
    held: Arc<Semaphore>,
    /// Parsing and tokenizing take many times a body's size. Small bodies have a permit for each byte, and large
    /// ones go one at a time.
    parsing_small: Arc<Semaphore>,
    parsing_large: Arc<Semaphore>,
}

pub struct Body {
    pub bytes: Vec<u8>,
    /// To keep until the request ends.
    pub held: Option<OwnedSemaphorePermit>,
    /// To keep until its prompts are known to fit the context.
    pub parsing: OwnedSemaphorePermit,
}

async fn acquire(semaphore: &Arc<Semaphore>, permits: usize) -> OwnedSemaphorePermit {
    semaphore.clone().acquire_many_owned(permits as u32).await.expect("it is never closed")
}

pub fn too_large() -> ApiError {
    let message = format!("a request may have at most {} MiB", MAX_BODY_BYTES >> 20);
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
}

impl Bodies {
    pub fn new(timeout: Duration) -> Bodies {
        let [held, parsing_small, parsing_large] = [MAX_LARGE_BYTES_HELD, MAX_SMALL_BYTES_PARSING, 1]
            .map(|permits| Arc::new(Semaphore::new(permits)));
        Bodies { timeout, held, parsing_small, parsing_large }
    }

    /// Returns when the body has come and may be parsed.
    pub async fn read(&self, body: axum::body::Body) -> Result<Body, ApiError> {
        let expected = body.size_hint().upper().unwrap_or(u64::MAX).min(MAX_BODY_BYTES as u64) as usize;
        let (mut chunks, mut bytes, mut held) = (body.into_data_stream(), Vec::new(), None);
        let mut deadline = Instant::now() + self.timeout;
        let late =
            |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the request's body did not come");
        while let Some(chunk) = timeout_at(deadline, chunks.next()).await.map_err(late)? {
            let chunk = chunk
                .map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, "invalid_body", error.to_string()))?;
            let length = bytes.len() + chunk.len();
            if length > MAX_BODY_BYTES {
                return Err(too_large());
            }
            if length > SMALL_BYTES && held.is_none() {
                // All at once, or bodies that are half read could wait for each other.
                let asked = Instant::now();
                held = Some(acquire(&self.held, expected).await);
                deadline += asked.elapsed();
                bytes.reserve_exact(expected - bytes.len());
            }
            bytes.extend_from_slice(&chunk);
        }
        let held = held.and_then(|mut held| held.split(bytes.len()));
        let parsing = match held {
            Some(_) => acquire(&self.parsing_large, 1).await,
            None => acquire(&self.parsing_small, bytes.len()).await,
        };
        Ok(Body { bytes, held, parsing })
    }
}

/// A JSON object. `context` is the model's.
pub fn parse(mut bytes: Vec<u8>, context: usize) -> Result<Value, ApiError> {
    replace_lone_surrogates(&mut bytes);
    // A file that curl sends may start with a byte order mark.
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    if count_values(json) > MAX_VALUES + context {
        return Err(too_many_values(json, context));
    }
    serde_json::from_slice(json).map(Value::Object).map_err(|cause| {
        let message = format!("the body must be a JSON object: {cause}");
        ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", message)
    })
}

/// The usual cause is a prompt of token ids, and clients act on the code for a context that is too short.
fn too_many_values(json: &[u8], context: usize) -> ApiError {
    #[derive(Deserialize)]
    struct Completion {
        prompt: Vec<u32>,
    }
    match serde_json::from_slice(json).map(|Completion { prompt }| prompt.len()) {
        Ok(tokens) if tokens > context => {
            let message =
                format!("the prompt ({tokens} tokens) exceeds the available context size ({context} tokens)");
            ApiError::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message)
        }
        _ => ApiError {
            message: format!("a request may have at most {} JSON values", MAX_VALUES + context),
            ..too_large()
        },
    }
}

/// An upper bound on the members of all lists and objects.
fn count_values(json: &[u8]) -> usize {
    let (mut bytes, mut count, mut is_in_string) = (json.iter(), 0, false);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_in_string = !is_in_string,
            b',' | b'[' | b'{' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
}

/// Turns the escape of half a surrogate pair into U+FFFD's. JSON's grammar allows one (RFC 8259, 8.2), and
/// JavaScript writes one where it has cut a string, but UTF-8 has no form for it.
pub fn replace_lone_surrogates(json: &mut [u8]) {
    fn code_unit(json: &[u8], at: usize) -> Option<u32> {
        let digits = json.get(at..at + 6)?.strip_prefix(br"\u")?;
        digits.iter().try_fold(0, |unit, &digit| Some(unit << 4 | char::from(digit).to_digit(16)?))
    }
    let mut at = 0;
    while let Some(distance) = json.get(at..).and_then(|rest| rest.iter().position(|&byte| byte == b'\\')) {
        at += distance;
        match code_unit(json, at) {
            Some(0xD800..0xDC00) if matches!(code_unit(json, at + 6), Some(0xDC00..0xE000)) => at += 6,
            Some(0xD800..0xE000) => json[at..at + 6].copy_from_slice(br"\ufffd"),
            _ => {}
        }
        at += 2;
    }
}
