//! A reply, pulled piece by piece.

use std::sync::LazyLock;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use crate::engine::News;
use crate::error::contain;
use crate::text::chat::Prompt;
use crate::text::events::EventStream;
use crate::{AnswerToken, Error, Event, GenerateOptions, Logprobs, Message, Result, Session};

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
    /// [`Reply::cancel`] or a [`Canceller`](crate::Canceller) ended it.
    Cancelled,
    /// The model ended its turn with calls to tools, and waits for their results.
    ToolCalls,
}

/// The tokens that a reply has taken so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The whole prompt.
    pub prompt_tokens: usize,
    /// The part of the prompt that the model did not have to read again.
    pub cached_tokens: usize,
    /// The model's output, with the token that ended its turn.
    pub generated_tokens: usize,
    /// The guesses that [`GenerateOptions::speculate`] made.
    pub drafted_tokens: usize,
    /// Those of them that were right, each of which saved a pass.
    pub accepted_tokens: usize,
    /// The messages that [`GenerateOptions::drop_oldest_turns`] left out of the prompt.
    pub dropped_messages: usize,
}

/// The model's answer, as an iterator over pieces of text. In a chat, its thinking and its calls to tools are
/// kept apart from those: see [`Reply::next_event`] and [`Reply::message`].
///
/// The model starts at the first pull or poll, and then runs at most a few dozen tokens ahead of them. No
/// piece is empty or ends within a character, and none holds a control token or any part of a stop string
/// that matched. An error ends the reply.
#[derive(Debug)]
#[must_use = "the model works only while the reply is pulled"]
pub struct Reply<'a> {
    session: &'a mut Session,
}

/// What to do when the engine has no token yet.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pull {
    /// Make passes on this thread.
    Wait,
    /// Have the engine's thread make them.
    Poll,
    /// Leave them to a [`Waiter`](crate::Waiter).
    Try,
}

impl<'a> Reply<'a> {
    pub(crate) fn new(session: &'a mut Session) -> Self {
        Reply { session }
    }

    /// Runs to the end, and returns all the text not yet pulled.
    pub fn text(&mut self) -> Result<String> {
        self.collect()
    }

    /// [`Iterator::next`] without the wait: `Pending` until the next piece is ready. From the first poll on,
    /// a thread of the model's own does the work.
    pub fn poll(&mut self) -> Poll<Option<Result<String>>> {
        self.advance_to_text(Pull::Poll)
    }

    /// [`Iterator::next`] for all parts of the reply: thinking, answer and calls to tools.
    pub fn next_event(&mut self) -> Option<Result<Event>> {
        if let Poll::Ready(event) = self.advance(Pull::Wait) { event } else { None }
    }

    /// [`Reply::next_event`] without the wait, as [`Reply::poll`] is.
    pub fn poll_event(&mut self) -> Poll<Option<Result<Event>>> {
        self.advance(Pull::Poll)
    }

    /// [`Reply::poll`] with no thread of the model's: after `Pending`, the work is done by a [`Session::waiter`].
    pub fn try_next(&mut self) -> Poll<Option<Result<String>>> {
        self.advance_to_text(Pull::Try)
    }

    /// [`Reply::try_next`] for all parts of the reply.
    pub fn try_next_event(&mut self) -> Poll<Option<Result<Event>>> {
        self.advance(Pull::Try)
    }

    /// The assistant's turn as far as it has been pulled, to add to the conversation.
    pub fn message(&self) -> &Message {
        static EMPTY: LazyLock<Message> = LazyLock::new(|| Message::assistant(""));
        self.session.generation.as_ref().map_or(&EMPTY, |generation| generation.events.message())
    }

    /// Ends the reply at once, in its prompt or later, without waiting for the device. What the model has
    /// read stays in the cache for the next prompt.
    pub fn cancel(&mut self) {
        let Some(mut generation) = self.session.generation.take() else { return };
        if generation.is_open() {
            generation.note_read(self.session, self.session.model.engine().stop(self.session.sequence));
            generation.finish = Some(FinishReason::Cancelled);
        }
        self.session.generation = Some(generation);
    }

    /// An entry for each token so far, if [`GenerateOptions::logprobs`] asked for them.
    pub fn logprobs(&self) -> &[Logprobs] {
        self.session.generation.as_ref().map_or(&[], |generation| &generation.logprobs)
    }

    /// Which of those entries spell the answer, and where. They leave out thinking, calls, control tokens and a
    /// stop string. A token is listed once all its part of the answer has been pulled, and then never changes.
    pub fn answer_tokens(&self) -> &[AnswerToken] {
        self.session.generation.as_ref().map_or(&[], |generation| generation.events.answer_tokens())
    }

    /// Why the reply ended, once it has, unless by an error.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.session.generation.as_ref()?.finish
    }

    /// The token counts so far.
    pub fn usage(&self) -> Usage {
        self.session.generation.as_ref().map_or_else(Usage::default, |generation| generation.usage)
    }

    /// The time from its first token to its latest, as they were pulled. Calls and stop strings hold text back, so
    /// the times of its pieces do not tell this.
    pub fn writing_time(&self) -> Duration {
        let span = self.session.generation.as_ref().and_then(|generation| generation.written);
        span.map_or(Duration::ZERO, |[first, latest]| latest - first)
    }

    fn advance_to_text(&mut self, pull: Pull) -> Poll<Option<Result<String>>> {
        loop {
            match ready!(self.advance(pull)?) {
                Some(Event::Text(piece)) => return Poll::Ready(Some(Ok(piece))),
                Some(_) => {}
                None => return Poll::Ready(None),
            }
        }
    }

    fn advance(&mut self, pull: Pull) -> Poll<Option<Result<Event>>> {
        let Some(mut generation) = self.session.generation.take() else { return Poll::Ready(None) };
        let piece = contain(|| generation.next_event(self.session, pull));
        generation.failed |= piece.is_err();
        let is_open = generation.is_open();
        self.session.generation = Some(generation);
        match piece.transpose() {
            None if is_open => Poll::Pending,
            piece => Poll::Ready(piece),
        }
    }
}

impl Iterator for Reply<'_> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        if let Poll::Ready(piece) = self.advance_to_text(Pull::Wait) { piece } else { None }
    }
}

/// The reader's side of a reply, which its session keeps. The engine's side deals in tokens alone.
pub(crate) struct Generation {
    /// What the session's tokens lack: the new part of the prompt, and then the latest token chosen.
    unread: Vec<u32>,
    events: EventStream,
    /// The reply's most tokens, and why that is.
    limit: (usize, FinishReason),
    ignores_eos: bool,
    logprobs: Vec<Logprobs>,
    usage: Usage,
    /// When the first token and the latest were taken.
    written: Option<[Instant; 2]>,
    finish: Option<FinishReason>,
    failed: bool,
}

impl Generation {
    pub fn new(
        Prompt { tokens: prompt, parser, dropped }: Prompt,
        cached: usize,
        max_tokens: usize,
        options: &GenerateOptions,
    ) -> Generation {
        let why =
            if max_tokens == options.max_tokens { FinishReason::Length } else { FinishReason::ContextFull };
        Generation {
            unread: prompt[cached..].to_vec(),
            events: EventStream::new(parser, &options.text),
            limit: (max_tokens, why),
            ignores_eos: options.sampling.ignores_eos,
            logprobs: Vec::new(),
            usage: Usage {
                prompt_tokens: prompt.len(),
                cached_tokens: cached,
                dropped_messages: dropped,
                ..Usage::default()
            },
            written: None,
            finish: None,
            failed: false,
        }
    }

    fn is_open(&self) -> bool {
        self.finish.is_none() && !self.failed
    }

    /// `None` at the end, or if it would have to wait and may not.
    fn next_event(&mut self, session: &mut Session, pull: Pull) -> Result<Option<Event>> {
        while self.is_open() && self.events.is_empty() {
            session.model.check_process()?;
            if pull == Pull::Try && !session.model.engine().has_news(session.sequence) {
                break;
            }
            match session.model.engine().next(session.sequence, pull != Pull::Poll) {
                News::NotYet => break,
                News::Token(token, logprobs, draft_counts) => {
                    self.logprobs.extend(logprobs);
                    (self.usage.drafted_tokens, self.usage.accepted_tokens) =
                        (draft_counts.drafted, draft_counts.accepted);
                    self.finish = self.take_token(session, token);
                }
                News::End(result, computed) => {
                    self.note_read(session, computed);
                    if let Err(Error::Cancelled) = result {
                        self.finish = Some(FinishReason::Cancelled);
                        break;
                    }
                    self.finish = Some(result.map(|()| self.limit.1)?);
                }
            }
            if let Some(reason) = self.finish {
                self.events.end(reason == FinishReason::Stop);
            }
            if self.events.stopped() || self.finish == Some(FinishReason::Stop) {
                self.finish =
                    Some(if self.events.has_calls() { FinishReason::ToolCalls } else { FinishReason::Stop });
            }
            if self.finish.is_some() {
                session.model.engine().stop(session.sequence);
            }
        }
        Ok(self.events.take())
    }

    /// Says whether the token is the last.
    fn take_token(&mut self, session: &mut Session, token: u32) -> Option<FinishReason> {
        session.tokens.append(&mut self.unread);
        self.unread.push(token);
        self.usage.generated_tokens += 1;
        let now = Instant::now();
        self.written.get_or_insert([now; 2])[1] = now;
        let (tokenizer, previous) = (session.model.tokenizer(), session.tokens.last().copied());
        let is_end = session.model.ends_turn(token);
        self.events.push(tokenizer.token_bytes_after(previous, token), is_end || tokenizer.is_control(token));
        if is_end && !self.ignores_eos {
            return Some(FinishReason::Stop);
        }
        (self.usage.generated_tokens == self.limit.0).then_some(self.limit.1)
    }

    /// Shows in the session how much of the prompt was read, when the reply ends with no token.
    fn note_read(&mut self, session: &mut Session, computed: usize) {
        if self.usage.generated_tokens == 0 {
            let read = computed.saturating_sub(session.tokens.len()).min(self.unread.len());
            session.tokens.extend(self.unread.drain(..read));
        }
    }
}
