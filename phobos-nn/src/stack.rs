//! Runs a library's recursive code on a stack that suits its input, since the host's own may be small.

use std::sync::{Condvar, Mutex, PoisonError};
use std::thread;

use crate::{Error, Result, host};

/// The address space that all such stacks may take at once. Work that would pass it waits for its turn.
const MAX_BYTES: usize = 256 << 20;

static TAKEN_BYTES: Mutex<usize> = Mutex::new(0);
static FREED: Condvar = Condvar::new();

/// Runs `work` on a stack of `bytes`, up to 256 MiB, and waits for it. Pages that it does not touch cost no memory.
pub(crate) fn run<T: Send>(
    bytes: usize,
    purpose: &'static str,
    work: impl FnOnce() -> T + Send,
) -> Result<T> {
    let bytes = bytes.min(MAX_BYTES);
    let lock = || TAKEN_BYTES.lock().unwrap_or_else(PoisonError::into_inner);
    *FREED.wait_while(lock(), |taken| *taken + bytes > MAX_BYTES).unwrap_or_else(PoisonError::into_inner) +=
        bytes;
    let result = thread::scope(|scope| {
        host::require_margin(bytes as u64, purpose)?;
        let thread =
            thread::Builder::new().name("phobos-parse".into()).stack_size(bytes).spawn_scoped(scope, work);
        let thread = thread.map_err(|_| Error::OutOfHostMemory { needed: bytes as u64, purpose })?;
        thread.join().map_err(Error::from_panic)
    });
    *lock() -= bytes;
    FREED.notify_all();
    result
}
