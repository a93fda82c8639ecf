//! `/v1/completions`.

use std::sync::Arc;

use axum::body::Body;
use phobos_nn::{Event, GenerateOptions, Model};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Dialect, Envelope, Events, Field, Result, Scope, Server, constraint, finish_reason, finite, sampling,
};
use crate::json::{self, Extended, Lazy};
use crate::with::With;
use crate::worker::{Job, Prompt, Scored, Tokens, Update};

const OBJECT: &str = "text_completion";
const MAX_PROMPTS: usize = 128;

pub struct Completion {
    envelope: Envelope,
    /// If log-probabilities are wanted, what spells their tokens.
    speller: Option<Model>,
    /// Kept only for an answer that is not streamed.
    ended: Vec<Choice>,
    present: Choice,
}

/// A choice, or the part of one that a chunk has.
#[derive(Default)]
struct Choice {
    index: usize,
    text: String,
    scored: Vec<Scored>,
    /// The characters of the choice before these tokens.
    offset: usize,
    finish: Option<&'static str>,
}

/// The characters that start in `token`.
fn characters(token: &Scored) -> usize {
    token.bytes.iter().filter(|&&byte| byte & 0xC0 != 0x80).count()
}

impl Choice {
    fn json<'a>(&'a self, speller: Option<&'a Model>) -> impl Serialize {
        let logprobs = speller.map(|model| {
            let mut end = self.offset;
            let offsets = self.scored.iter().map(|token| {
                // A token that starts inside a character has that character's offset.
                let is_inside = token.bytes.first().is_some_and(|byte| byte & 0xC0 == 0x80);
                let start = end.saturating_sub(is_inside.into());
                end += characters(token);
                start
            });
            let members = json!({
                "text_offset": Vec::from_iter(offsets),
                "tokens": Vec::from_iter(self.scored.iter().map(|token| String::from_utf8_lossy(&token.bytes))),
                "token_logprobs": Vec::from_iter(self.scored.iter().map(|token| finite(token.logprobs.logprob))),
            });
            let spell = |&(token, logprob)| (String::from_utf8_lossy(model.token_bytes(token)), finite(logprob));
            let top = move |token: &'a Scored| Value::from_iter(token.logprobs.alternatives.iter().map(spell));
            Extended(members, "top_logprobs", Lazy(self.scored.iter().map(top)))
        });
        Extended(
            json!({"index": self.index, "text": self.text, "finish_reason": self.finish}),
            "logprobs",
            logprobs,
        )
    }
}

fn read_prompt(prompt: Field, suffix: &Option<Arc<str>>) -> Result<Prompt> {
    match (prompt.value, suffix.clone()) {
        (Value::Array(_), None) => prompt.required().map(Prompt::Tokens),
        (_, None) => prompt.required().map(Prompt::Text),
        (_, Some(suffix)) => Ok(Prompt::Infill { prefix: prompt.required()?, suffix }),
    }
}

impl Completion {
    fn add(&mut self, text: &str, scored: Vec<Scored>, finish: Option<&'static str>, events: &mut Events) {
        let choice = &mut self.present;
        choice.text += text;
        choice.scored.extend(scored);
        choice.finish = finish;
        if events.is_streamed {
            self.envelope.chunk(OBJECT, choice.json(self.speller.as_ref()), events);
            choice.offset += choice.scored.drain(..).map(|token| characters(&token)).sum::<usize>();
            choice.text.clear();
        }
        if finish.is_some() {
            let next = Choice { index: choice.index + 1, ..Choice::default() };
            self.ended.extend(Some(std::mem::replace(choice, next)).filter(|_| !events.is_streamed));
        }
    }
}

impl Dialect for Completion {
    const ROUTE: &'static str = "/v1/completions";

    fn read(body: &mut Value, server: &Arc<Server>, scope: Scope) -> Result<(Job, Completion)> {
        let request = &Field::root(body);
        for of_other_routes in ["instructions", "previous_response_id", "tools"] {
            request.get(of_other_routes).forbid()?;
        }
        // The BOS token is added where the model expects one.
        if request.get("add_special_tokens").value == false {
            return Err(request.get("add_special_tokens").unsupported());
        }
        let prompt = request.get("prompt");
        let suffix =
            request.get("suffix").optional::<&str>()?.filter(|suffix| !suffix.is_empty()).map(Arc::from);
        let prompts = match prompt.value.as_array() {
            Some(items) if items.len() > MAX_PROMPTS && !items[0].is_number() => {
                return Err(prompt.invalid(format!("it may list at most {MAX_PROMPTS} prompts")));
            }
            Some(items) if items.first().is_some_and(|first| !first.is_number()) => {
                prompt.items()?.map(|prompt| read_prompt(prompt, &suffix)).collect::<Result<_>>()?
            }
            _ => vec![read_prompt(prompt, &suffix)?],
        };
        let mut job = sampling::job(request, server, scope, prompts)?;
        let constraint = constraint::read(request, request.get("response_format"))?;
        job.options = job.options.with(constraint, GenerateOptions::constraint);
        let envelope = Envelope::read(request, server, "cmpl-")?;
        let speller = sampling::alternatives(request)?.map(|_| server.model.clone());
        Ok((job, Completion { envelope, speller, ended: Vec::new(), present: Choice::default() }))
    }

    fn tell(&mut self, update: Update, events: &mut Events) {
        match update {
            Update::Piece(Event::Text(text), scored) => self.add(&text, scored, None, events),
            Update::Accepted | Update::Piece(..) => {}
            Update::ChoiceEnded(reason, scored) => self.add("", scored, Some(finish_reason(reason)), events),
            Update::Ended(tokens) => self.envelope.end(OBJECT, Ok(tokens), events),
            Update::Failed(error) => self.envelope.end(OBJECT, Err(error), events),
        }
    }

    fn whole(self, tokens: Tokens) -> Body {
        let Completion { envelope, speller, ended, .. } = self;
        envelope.whole(
            OBJECT,
            ended.into_iter().map(move |choice| json::text(choice.json(speller.as_ref()))),
            tokens,
        )
    }
}
