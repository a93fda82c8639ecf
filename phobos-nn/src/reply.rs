//! A reply, pulled piece by piece.

use crate::backend::Want;
use crate::error::contain;
use crate::sampling::Sampler;
use crate::text::TextStream;
use crate::{GenerateOptions, Result, Session};

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model ended its turn, or wrote a stop string.
    Stop,
    /// The reply reached [`GenerateOptions::max_tokens`].
    Length,
    /// The session's context is full.
    ContextFull,
}

/// The tokens that a reply has taken so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The whole prompt.
    pub prompt_tokens: usize,
    /// The part of the prompt that the session already held.
    pub cached_tokens: usize,
    /// The model's output, with the token that ended its turn.
    pub generated_tokens: usize,
}

/// The model's output, as an iterator over pieces of text.
///
/// The model works only inside [`Iterator::next`], so to cancel, stop pulling. No piece is empty or ends
/// within a character, and none holds a control token or any part of a stop string that matched. An error
/// ends the reply.
#[derive(Debug)]
#[must_use = "the model works only while the reply is pulled"]
pub struct Reply<'a> {
    session: &'a mut Session,
}

impl<'a> Reply<'a> {
    pub(crate) fn new(session: &'a mut Session) -> Self {
        Reply { session }
    }

    /// Runs to the end, and returns all the text not yet pulled.
    pub fn text(&mut self) -> Result<String> {
        self.collect()
    }

    /// Why the reply ended, once it has, unless by an error.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.session.generation.as_ref()?.finish
    }

    /// The token counts so far.
    pub fn usage(&self) -> Usage {
        self.session.generation.as_ref().map_or_else(Usage::default, |generation| generation.usage)
    }
}

impl Iterator for Reply<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        let mut generation = self.session.generation.take()?;
        let piece = contain(|| generation.next_piece(self.session));
        generation.failed |= piece.is_err();
        self.session.generation = Some(generation);
        piece.transpose()
    }
}

/// The state of a reply, which its session keeps.
pub(crate) struct Generation {
    /// What the model has yet to read: the new part of the prompt, and then each token that it chose.
    unread: Vec<u32>,
    sampler: Sampler,
    text: TextStream,
    max_tokens: usize,
    usage: Usage,
    finish: Option<FinishReason>,
    failed: bool,
}

impl Generation {
    pub fn new(prompt: &[u32], cached: usize, options: &GenerateOptions) -> Result<Generation> {
        options.check()?;
        Ok(Generation {
            unread: prompt[cached..].to_vec(),
            sampler: Sampler::new(options),
            text: TextStream::new(options.stops.clone()),
            max_tokens: options.max_tokens,
            usage: Usage { prompt_tokens: prompt.len(), cached_tokens: cached, generated_tokens: 0 },
            finish: None,
            failed: false,
        })
    }

    fn next_piece(&mut self, session: &mut Session) -> Result<Option<String>> {
        while self.finish.is_none() && !self.failed {
            self.finish = self.step(session)?;
            if self.finish.is_some() {
                self.text.end();
            }
            if self.text.stopped() {
                self.finish = Some(FinishReason::Stop);
            }
            if let Some(piece) = self.text.take() {
                return Ok(Some(piece));
            }
        }
        Ok(None)
    }

    /// Generates one token, and says whether it is the last.
    fn step(&mut self, session: &mut Session) -> Result<Option<FinishReason>> {
        if self.max_tokens == 0 {
            session.extend(&self.unread, Want::Greedy)?;
            return Ok(Some(FinishReason::Length));
        }
        let token = if self.sampler.is_plain_greedy() {
            session.extend(&self.unread, Want::Greedy)?;
            session.output.tokens[0]
        } else {
            session.extend(&self.unread, Want::Logits)?;
            self.sampler.sample(&session.output.logits, session.tokens())?
        };
        self.unread.clear();
        self.unread.push(token);
        self.usage.generated_tokens += 1;

        if session.model.ends_turn(token) {
            return Ok(Some(FinishReason::Stop));
        }
        self.text.push(session.model.visible_bytes(token));
        Ok(if self.usage.generated_tokens == self.max_tokens {
            Some(FinishReason::Length)
        } else if session.tokens().len() == session.model.info().context {
            Some(FinishReason::ContextFull)
        } else {
            None
        })
    }
}
