//! One session on several threads. A lock guards it, and is released before any wait for the model.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;
use std::thread;
use std::time::Duration;

use phobos_nn::{Error, Fed, Model, Reply, Session, Waiter};

use crate::boundary::Text;
use crate::error::Result;

pub(crate) struct Handle {
    pub session: Session,
    pub piece: Option<Text>,
    /// Each one's id, name and arguments.
    pub tool_calls: Vec<[Text; 3]>,
    /// The feed that a thread is waiting for.
    feed: Option<Waiter>,
    is_freed: bool,
}

impl Handle {
    pub fn cancel(&mut self) {
        if self.feed.is_some() {
            self.session.canceller().cancel();
        }
        self.session.reply().cancel();
    }
}

/// The session's C handle has one reference, and each thread that may be waiting has another.
#[derive(Clone)]
pub(crate) struct SharedSession {
    /// Dropped first, so that a thread which has let go of `handle` holds nothing.
    model: Model,
    handle: Arc<Mutex<Handle>>,
}

impl SharedSession {
    pub fn new(session: Session) -> SharedSession {
        let model = session.model().clone();
        let handle = Handle { session, piece: None, tool_calls: Vec::new(), feed: None, is_freed: false };
        SharedSession { model, handle: Arc::new(Mutex::new(handle)) }
    }

    pub fn lock(&self) -> MutexGuard<'_, Handle> {
        self.handle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// After a `fork()` the lock may be held by a thread that the child does not have.
    pub fn checked_lock(&self) -> Result<MutexGuard<'_, Handle>> {
        self.model.check_process()?;
        Ok(self.lock())
    }

    /// Runs the body of a call that changes the session, and does not wait.
    pub fn change<T>(&self, body: impl FnOnce(&mut Handle) -> Result<T>) -> Result<T> {
        self.change_among(1, body)
    }

    /// Any reference past so many `known` ones is another thread's, whose wait the change may end.
    fn change_among<T>(&self, known: usize, body: impl FnOnce(&mut Handle) -> Result<T>) -> Result<T> {
        let handle = &mut *self.checked_lock()?;
        if handle.is_freed {
            return Err(Error::Cancelled.into());
        }
        let result = body(handle);
        // The caller may hold the text of the earlier calls.
        let reply = handle.session.reply();
        let calls = &reply.message().tool_calls;
        handle.tool_calls.truncate(calls.len());
        let new = calls[handle.tool_calls.len()..].iter();
        handle.tool_calls.extend(new.map(|call| [&call.id, &call.name, &call.arguments].map(Text::new)));
        if Arc::strong_count(&self.handle) > known {
            handle.session.waiter().wake();
        }
        result
    }

    /// Gives `deliver` what `next` takes from the reply, which is never `Pending` if it `waits`. `self` is a
    /// clone, since the session may be freed meanwhile.
    pub fn pull<T>(
        self,
        waits: bool,
        next: fn(Reply<'_>) -> Poll<Option<phobos_nn::Result<T>>>,
        mut deliver: impl FnMut(&mut Handle, Poll<Option<T>>),
    ) -> Result<()> {
        let mut step = |handle: &mut Handle| match next(handle.session.reply())? {
            Poll::Pending if waits => Ok(Some(handle.session.waiter())),
            item => {
                deliver(handle, item);
                Ok(None)
            }
        };
        while let Some(waiter) = self.change_among(2, &mut step)? {
            waiter.wait()?;
        }
        Ok(())
    }

    /// Feeds take turns. One that another call replaces starts again, and so counts as the later of the two.
    /// `self` is a clone, as for [`SharedSession::pull`].
    pub fn feed(self, tokens: &[u32], wants_logits: bool) -> Result<Fed> {
        loop {
            let (waiter, own) = self.change_among(2, |handle| {
                if let Some(other) = &handle.feed {
                    return Ok((other.clone(), None));
                }
                let own = handle.session.start_feed(tokens, wants_logits)?;
                Ok((handle.feed.insert(handle.session.waiter()).clone(), Some(own)))
            })?;
            let waited = waiter.wait();
            let Some(own) = own else {
                // The other thread has yet to take its result.
                waited.map(|()| thread::yield_now())?;
                continue;
            };
            let finished = self.change_among(2, |handle| {
                handle.feed = None;
                let finished = handle.session.finish_feed(own);
                Ok(waited.and(finished)?)
            });
            if let Some(fed) = finished? {
                return Ok(fed);
            }
        }
    }

    /// Ends the waits of other threads, and frees the session once those have left. A child of `fork()` leaks it.
    pub fn free(self) {
        let end = |handle: &mut Handle| {
            handle.cancel();
            handle.is_freed = true;
            Ok(())
        };
        if self.change(end).is_err() {
            return std::mem::forget(self);
        }
        while Arc::strong_count(&self.handle) > 1 {
            thread::sleep(Duration::from_micros(100));
        }
    }
}
