//! Waiting for a job apart from its session, so that threads which share one need not hold its lock meanwhile.

use std::fmt;
use std::sync::{Arc, Weak};
use std::thread;

use super::{Engine, Job, SequenceId, Shared, State};
use crate::{Error, Result};

/// Waits for the reply or the feed that a session had when [`Session::waiter`](crate::Session::waiter) was
/// called. It keeps neither session nor model alive.
#[derive(Clone)]
pub struct Waiter {
    shared: Weak<Shared>,
    sequence: SequenceId,
    serial: Option<u64>,
}

/// A reply's reader wants each token, and any other job's wants its end.
fn has_news(job: &mut Job) -> bool {
    job.end.is_some() || job.to_generate > 0 && !job.output.is_empty()
}

impl Waiter {
    /// Makes passes until the reply has another token, the feed is done, or either has ended or been replaced.
    /// It fails with [`Error::Paused`] if that needs a model which this thread has paused.
    pub fn wait(&self) -> Result<()> {
        let Some(shared) = self.shared.upgrade() else { return Ok(()) };
        let mut state = shared.lock();
        if !self.is_over(&mut state) {
            if state.paused_by.is_some_and(|thread| thread == thread::current().id()) {
                return Err(Error::Paused);
            }
            state.demand(self.sequence, true);
            drop(shared.drive_until(state, |state| self.is_over(state)));
        }
        Ok(())
    }

    /// Has the session's waiters look again. Call it after changing a session on which another thread may wait.
    pub fn wake(&self) {
        if let Some(shared) = self.shared.upgrade() {
            shared.announce(&shared.lock());
        }
    }

    fn job<'a>(&self, state: &'a mut State) -> Option<&'a mut Job> {
        state.scheduler.job(self.sequence).filter(|job| Some(job.serial) == self.serial)
    }

    fn is_over(&self, state: &mut State) -> bool {
        self.job(state).is_none_or(has_news)
    }
}

impl Engine {
    pub fn waiter(&self, sequence: SequenceId) -> Waiter {
        let serial = self.shared.lock().scheduler.job(sequence).map(|job| job.serial);
        Waiter { shared: Arc::downgrade(&self.shared), sequence, serial }
    }

    /// Whether [`Engine::next`] would return without a pass.
    pub fn has_news(&self, sequence: SequenceId) -> bool {
        self.shared.lock().scheduler.job(sequence).is_none_or(has_news)
    }

    /// Whether the waiter's job is still that of `sequence`.
    pub fn is_current(&self, sequence: SequenceId, waiter: &Waiter) -> bool {
        let is_its = waiter.sequence == sequence && waiter.shared.as_ptr() == Arc::as_ptr(&self.shared);
        is_its && waiter.job(&mut self.shared.lock()).is_some()
    }
}

impl fmt::Debug for Waiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Waiter").finish_non_exhaustive()
    }
}
