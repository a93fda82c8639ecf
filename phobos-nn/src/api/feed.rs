//! [`Session::feed`] and [`Session::score`] in two halves, for bindings whose threads share a session behind a lock.

use crate::engine::Job;
use crate::{Error, Result, Session, Waiter};

/// Tokens that a session has begun to read, from [`Session::start_feed`].
#[derive(Debug)]
pub struct PendingFeed<'a> {
    tokens: &'a [u32],
    waiter: Waiter,
}

/// What a feed has found.
#[derive(Debug)]
#[non_exhaustive]
pub struct Fed {
    /// The likeliest next token, unless logits were asked for.
    pub likeliest: u32,
    /// The logits after each token, if they were asked for.
    pub logits: Vec<f32>,
}

/// Waiting without the session.
impl Session {
    /// A handle that waits for the present reply or feed while this session's lock is released. After its
    /// [`wait`](Waiter::wait), call [`Reply::try_next`](crate::Reply::try_next) or [`Session::finish_feed`].
    pub fn waiter(&self) -> Waiter {
        self.model.engine().waiter(self.sequence)
    }

    /// Starts [`Session::score`] if it `wants_logits`, and otherwise [`Session::feed`]. The model does the work
    /// in [`Waiter::wait`].
    pub fn start_feed<'a>(&mut self, tokens: &'a [u32], wants_logits: bool) -> Result<PendingFeed<'a>> {
        let held = self.tokens.len();
        self.check(held, tokens)?;
        let job = if wants_logits {
            Job::logits(held, usize::MAX, self.room_for_logits(tokens.len())?)
        } else {
            Job::likeliest(held + tokens.len() - 1)
        };
        self.start(tokens, job);
        Ok(PendingFeed { tokens, waiter: self.waiter() })
    }

    /// Appends the feed's tokens, and never waits: a feed that is not done is given up, with [`Error::Cancelled`].
    /// The result is `None` if another change to the session has replaced the feed.
    pub fn finish_feed(&mut self, feed: PendingFeed<'_>) -> Result<Option<Fed>> {
        let engine = self.model.engine();
        if !engine.is_current(self.sequence, &feed.waiter) {
            return Ok(None);
        }
        if !engine.has_news(self.sequence) {
            engine.stop(self.sequence);
            return Err(Error::Cancelled);
        }
        let job = engine.finish(&[self.sequence])?.remove(0);
        self.tokens.extend_from_slice(feed.tokens);
        Ok(Some(Fed { likeliest: job.tokens()[0], logits: job.into_logits() }))
    }
}
