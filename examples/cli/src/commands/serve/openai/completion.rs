//! `/v1/completions`.

use axum::response::sse;
use phobos_nn::{Event, GenerateOptions, Logprobs, Model};
use serde_json::{Value, json};

use super::settings::{self, MOST_ALTERNATIVES};
use super::{Dialect, Envelope, Field, Result, Server, finish_reason};
use crate::commands::serve::worker::{Job, Prompt, Tokens, Update};
use crate::options::With;

const OBJECT: &str = "text_completion";
const MOST_PROMPTS: usize = 128;

pub struct Completion {
    envelope: Envelope,
    /// If log-probabilities are wanted, what spells their tokens.
    speller: Option<Model>,
    ended: Vec<Value>,
    /// Of the present choice.
    text: String,
    logprobs: Vec<Logprobs>,
    /// The characters of those tokens.
    offset: usize,
}

fn read_prompt(prompt: Field, suffix: &Field) -> Result<Prompt> {
    match (prompt.value, suffix.optional::<String>()?.filter(|suffix| !suffix.is_empty())) {
        (Value::Array(_), None) => prompt.required().map(Prompt::Tokens),
        (_, None) => prompt.required().map(Prompt::Text),
        (_, Some(suffix)) => Ok(Prompt::Infill { prefix: prompt.required()?, suffix }),
    }
}

impl Completion {
    /// Its tokens start at character `offset`, which is moved past them.
    fn choice(&self, text: &str, logprobs: &[Logprobs], offset: &mut usize, finish: Option<&str>) -> Value {
        let logprobs = self.speller.as_ref().map(|model| {
            let spell = |token| String::from_utf8_lossy(model.token_bytes(token));
            let tokens = Vec::from_iter(logprobs.iter().map(|entry| spell(entry.token)));
            let offsets =
                tokens.iter().map(|token| std::mem::replace(offset, *offset + token.chars().count()));
            let top = |entry: &Logprobs| {
                Value::from_iter(entry.alternatives.iter().map(|&(token, logprob)| (spell(token), logprob)))
            };
            json!({
                "text_offset": Vec::from_iter(offsets), "tokens": tokens,
                "token_logprobs": Vec::from_iter(logprobs.iter().map(|entry| entry.logprob)),
                "top_logprobs": Vec::from_iter(logprobs.iter().map(top)),
            })
        });
        json!({"index": self.ended.len(), "text": text, "logprobs": logprobs, "finish_reason": finish})
    }

    fn send(&mut self, text: &str, logprobs: Vec<Logprobs>, finish: Option<&str>) -> sse::Event {
        let mut offset = self.offset;
        let choice = self.choice(text, &logprobs, &mut offset, finish);
        self.offset = offset;
        self.text += text;
        self.logprobs.extend(logprobs);
        self.envelope.chunk(OBJECT, choice)
    }
}

impl Dialect for Completion {
    const ROUTE: &'static str = "/v1/completions";

    fn read(request: &Field, server: &Server) -> Result<(Job, Completion)> {
        request.get("echo").only(json!(false))?;
        request.get("best_of").only(json!(1))?;
        let (prompt, suffix) = (request.get("prompt"), request.get("suffix"));
        let prompts = match prompt.value.as_array() {
            Some(items) if items.len() > MOST_PROMPTS && !items[0].is_number() => {
                return Err(prompt.invalid(format!("it may list at most {MOST_PROMPTS} prompts")));
            }
            Some(items) if items.first().is_some_and(|first| !first.is_number()) => {
                prompt.items()?.map(|prompt| read_prompt(prompt, &suffix)).collect::<Result<_>>()?
            }
            _ => vec![read_prompt(prompt, &suffix)?],
        };
        let mut job = settings::job(request, server, prompts, request.get("max_tokens"))?;
        let logprobs = request.get("logprobs").number_up_to(0, MOST_ALTERNATIVES)?;
        job.options = job.options.with(logprobs, GenerateOptions::logprobs);
        let (envelope, speller) =
            (Envelope::read(request, server, "cmpl-")?, logprobs.map(|_| server.model.clone()));
        Ok((
            job,
            Completion {
                envelope,
                speller,
                ended: Vec::new(),
                text: String::new(),
                logprobs: Vec::new(),
                offset: 0,
            },
        ))
    }

    fn tell(&mut self, update: Update, events: &mut Vec<sse::Event>) {
        match update {
            Update::Piece(Event::Text(text), logprobs) => events.push(self.send(&text, logprobs, None)),
            Update::Accepted | Update::Piece(..) => {}
            Update::ChoiceEnded(reason, logprobs) => {
                let finish = Some(finish_reason(reason));
                events.push(self.send("", logprobs, finish));
                self.ended.push(self.choice(&self.text, &self.logprobs, &mut 0, finish));
                (self.text, self.logprobs, self.offset) = Default::default();
            }
            Update::Ended(tokens) => self.envelope.end(OBJECT, Ok(tokens), events),
            Update::Failed(error) => self.envelope.end(OBJECT, Err(error), events),
        }
    }

    fn whole(self, tokens: Tokens) -> Value {
        self.envelope.around(OBJECT, self.ended, Some(tokens))
    }
}
