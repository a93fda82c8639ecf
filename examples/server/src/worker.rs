//! Runs one request on a thread of its own.

use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::Stream;
use phobos_nn::{Canceller, Event, FinishReason, GenerateOptions, Logprobs, Message, Reply, Session};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::Server;
use super::activity::Entry;
use super::error::ApiError;
use super::guard::Scope;
use crate::with::With;

pub enum Prompt {
    Chat(Vec<Message>),
    Text(String),
    Tokens(Vec<u32>),
    Infill { prefix: String, suffix: Arc<str> },
}

/// What a request asks for, in any dialect.
pub struct Job {
    pub prompts: Vec<Prompt>,
    /// For each prompt.
    pub choices: usize,
    pub options: GenerateOptions,
    pub seed: Option<u64>,
    /// Where its prefixes are shared.
    pub scope: Scope,
    pub shows_reasoning: bool,
}

impl Job {
    fn session(&self, server: &Server) -> Session {
        let mut session = server.model.session();
        session.set_cache_salt(self.scope.salt());
        session
    }
}

/// A token of the answer, with its log-probability.
pub struct Scored {
    /// Its part of the answer, which may cut a character.
    pub bytes: Box<[u8]>,
    pub logprobs: Logprobs,
}

#[derive(Clone, Copy, Default)]
pub struct Tokens {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
    /// Of those.
    pub reasoning: usize,
    /// From each choice's first token to its last. A client cannot time an answer that comes in one piece.
    pub writing: Duration,
}

/// A request's choices come one after another.
pub enum Update {
    /// The request is valid. This comes first, unless it fails.
    Accepted,
    /// With the answer's tokens since the last update, if log-probabilities are wanted.
    Piece(Event, Vec<Scored>),
    ChoiceEnded(FinishReason, Vec<Scored>),
    Ended(Tokens),
    Failed(ApiError),
}

/// The client's end. Dropping it stops the work.
pub struct Listener {
    /// Unbounded, so that a client that stalls holds its answer's text and not the KV cache.
    updates: mpsc::UnboundedReceiver<Update>,
    canceller: Arc<Mutex<Option<Canceller>>>,
}

impl Stream for Listener {
    type Item = Update;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Update>> {
        self.updates.poll_recv(context)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // A worker that has yet to start its reply sees this once it has.
        self.updates.close();
        self.canceller.lock().unwrap_or_else(PoisonError::into_inner).iter().for_each(Canceller::cancel);
    }
}

pub struct Worker {
    updates: mpsc::UnboundedSender<Update>,
    canceller: Arc<Mutex<Option<Canceller>>>,
}

/// Why a request ends early.
pub enum Stop {
    ClientLeft,
    Failed(ApiError),
}

impl From<phobos_nn::Error> for Stop {
    fn from(error: phobos_nn::Error) -> Stop {
        Stop::Failed(error.into())
    }
}

pub fn channel() -> (Worker, Listener) {
    let ((sender, updates), canceller) = (mpsc::unbounded_channel(), Arc::default());
    (Worker { updates: sender, canceller: Arc::clone(&canceller) }, Listener { updates, canceller })
}

impl Prompt {
    fn start<'a>(&self, session: &'a mut Session, options: &GenerateOptions) -> phobos_nn::Result<Reply<'a>> {
        match self {
            Prompt::Chat(messages) => session.chat(messages, options),
            Prompt::Text(text) => session.complete(text, options),
            Prompt::Tokens(tokens) => session.generate(tokens, options),
            Prompt::Infill { prefix, suffix } => session.infill(prefix, suffix, options),
        }
    }
}

impl Worker {
    pub fn send(&self, update: Update) -> Result<(), Stop> {
        self.updates.send(update).map_err(|_| Stop::ClientLeft)
    }

    /// Sends every update but the last. It keeps the `parsing` permit until it has checked the prompts.
    pub fn run(
        &self,
        server: &Server,
        job: &Job,
        entry: &Entry,
        parsing: OwnedSemaphorePermit,
    ) -> Result<Tokens, Stop> {
        let mut parsing = Some(parsing);
        let mut accept = || parsing.take().map_or(Ok(()), |_| self.send(Update::Accepted));
        let turn = server.turns.try_acquire().ok();
        // A refusal must come before the stream does. What has to wait holds no part of the cache meanwhile.
        if turn.is_none() || job.prompts.len() > 1 {
            let mut trial = job.session(server);
            let checked =
                job.prompts.iter().try_for_each(|prompt| prompt.start(&mut trial, &job.options).map(drop));
            trial.clear();
            checked?;
            accept()?;
        }
        let wait = async {
            tokio::select! {
                turn = server.turns.acquire() => turn.ok(),
                () = self.updates.closed() => None,
            }
        };
        let _turn = turn.or_else(|| Handle::current().block_on(wait)).ok_or(Stop::ClientLeft)?;

        let mut total = Tokens::default();
        for (prompt, choice) in
            job.prompts.iter().flat_map(|it| (0..job.choices).map(move |choice| (it, choice)))
        {
            let mut session = job.session(server);
            *self.canceller.lock().unwrap_or_else(PoisonError::into_inner) = Some(session.canceller());
            let seed = job.seed.map(|seed| seed.wrapping_add(choice as u64));
            let mut reply =
                prompt.start(&mut session, &job.options.clone().with(seed, GenerateOptions::seed))?;
            accept()?;
            if self.updates.is_closed() {
                return Err(Stop::ClientLeft);
            }
            if choice == 0 {
                total.prompt += reply.usage().prompt_tokens;
                total.cached += reply.usage().cached_tokens;
            }
            entry.update(total);
            self.pull(&mut reply, job, &mut total, entry)?;
        }
        Ok(total)
    }

    fn pull(&self, reply: &mut Reply, job: &Job, total: &mut Tokens, entry: &Entry) -> Result<(), Stop> {
        let (before, mut told) = (*total, 0);
        loop {
            let event = reply.next_event().transpose()?;
            total.generated = before.generated + reply.usage().generated_tokens;
            total.writing = before.writing + reply.writing_time();
            entry.update(*total);
            if let Some(Event::Reasoning(_)) = event {
                total.reasoning = before.reasoning + reply.usage().generated_tokens;
                if !job.shows_reasoning {
                    continue;
                }
            }
            let scored = Vec::from_iter(reply.answer_tokens()[told..].iter().map(|token| Scored {
                bytes: reply.message().content.as_bytes()[token.bytes.clone()].into(),
                logprobs: reply.logprobs()[token.index].clone(),
            }));
            told += scored.len();
            match (event, reply.finish_reason()) {
                (Some(event), _) => self.send(Update::Piece(event, scored))?,
                (None, None | Some(FinishReason::Cancelled)) => return Err(Stop::ClientLeft),
                (None, Some(reason)) => return self.send(Update::ChoiceEnded(reason, scored)),
            }
        }
    }
}
