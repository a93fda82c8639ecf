//! Runs a library's recursive code on a stack that suits its input, since the host's own may be small.

use std::sync::{Condvar, Mutex, PoisonError};
use std::thread;

use crate::{Error, Result, host};

/// The address space that all such stacks may take at once. Work that would pass it waits for its turn.
const MAX_BYTES: usize = 256 << 20;

/// A process, and the bytes that its stacks take now.
static TAKEN: Mutex<(u32, usize)> = Mutex::new((0, 0));
static FREED: Condvar = Condvar::new();

/// Runs `work` on a stack of `bytes`, up to 256 MiB, and waits for it. Pages that it does not touch cost no memory.
pub(crate) fn run<T: Send>(
    bytes: usize,
    purpose: &'static str,
    work: impl FnOnce() -> T + Send,
) -> Result<T> {
    let bytes = bytes.min(MAX_BYTES);
    let (lock, process) = (|| TAKEN.lock().unwrap_or_else(PoisonError::into_inner), std::process::id());
    let is_full = |taken: &mut (u32, usize)| {
        // The threads of a parent do not follow it through `fork`.
        *taken = if taken.0 == process { *taken } else { (process, 0) };
        taken.1 + bytes > MAX_BYTES
    };
    FREED.wait_while(lock(), is_full).unwrap_or_else(PoisonError::into_inner).1 += bytes;
    let result = thread::scope(|scope| {
        host::require_margin(bytes as u64, purpose)?;
        let thread =
            thread::Builder::new().name("phobos-parse".into()).stack_size(bytes).spawn_scoped(scope, work);
        let thread = thread.map_err(|_| Error::OutOfHostMemory { needed: bytes as u64, purpose })?;
        thread.join().map_err(Error::from_panic)
    });
    lock().1 -= bytes;
    FREED.notify_all();
    result
}
