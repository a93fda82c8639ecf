//! Spreads compiling over the cores.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;

use crate::{Error, WORKER_STACK_BYTES};

/// The result of `work` on each item, in order. The first failure stops the rest.
///
/// `progress` is called on this thread, with the number of items that are done and their total.
pub(crate) fn map<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R, Error> + Sync,
    mut progress: impl FnMut(usize, usize),
) -> Result<Vec<R>, Error> {
    let (next, work) = (&AtomicUsize::new(0), &work);
    let (sender, receiver) = mpsc::channel();
    let serve = move || {
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(index) else { return };
            // After a failure nobody listens, which stops the other workers.
            if sender.send((index, work(item))).is_err() {
                return;
            }
        }
    };
    thread::scope(|scope| {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        for serve in std::iter::repeat_n(serve, cores.min(items.len())) {
            let worker = thread::Builder::new().stack_size(WORKER_STACK_BYTES).spawn_scoped(scope, serve);
            worker.map_err(|error| Error::Internal(format!("cannot start a thread: {error}")))?;
        }
        let mut done = Vec::with_capacity(items.len());
        for (index, result) in receiver {
            done.push((index, result?));
            progress(done.len(), items.len());
        }
        done.sort_by_key(|&(index, _)| index);
        Ok(done.into_iter().map(|(_, result)| result).collect())
    })
}
