//! A team of threads that share the blocks of one matrix at a time.
//!
//! A pass is hundreds of short jobs, so an idle worker spins for a moment before it parks. The caller
//! works too, and waits only for blocks that someone has begun: a worker that the system has not
//! scheduled holds nothing up.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::error::contain;
use crate::{Error, Result};

const SPIN: Duration = Duration::from_micros(100);

/// Takes the thread's scratch space, and must not unwind.
type Job<'a> = &'a (dyn Fn(&mut Vec<f32>) + Sync);

#[derive(Default)]
struct Board {
    /// Workers hold the read lock while they run the job, so taking it down waits for them.
    job: RwLock<Option<Job<'static>>>,
    /// Counts the jobs posted.
    round: AtomicUsize,
    closing: AtomicBool,
}

pub(super) struct Team {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    scratch: Vec<f32>,
}

/// A row-major matrix, lent to the whole team.
struct Lent<'a> {
    start: *mut f32,
    width: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: the values are reached only through blocks, which do not overlap.
unsafe impl Sync for Lent<'_> {}

/// A rectangle of a matrix that one thread alone may write.
pub(super) struct Block<'a> {
    matrix: &'a Lent<'a>,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Block<'_> {
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    pub fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    /// The block's part of the matrix's row `row`.
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(self.rows.contains(&row));
        let offset = row * self.matrix.width + self.columns.start;
        // SAFETY: `for_each_block` makes each block once, inside the matrix and apart from the others.
        unsafe { std::slice::from_raw_parts_mut(self.matrix.start.add(offset), self.columns.len()) }
    }
}

impl Team {
    /// A team of `threads`, the caller among them.
    pub fn new(threads: usize) -> Result<Team> {
        let mut team = Team { board: Arc::default(), workers: Vec::new(), scratch: Vec::new() };
        for index in 1..threads {
            let board = team.board.clone();
            let worker =
                thread::Builder::new().name(format!("phobos-cpu-{index}")).spawn(move || serve(&board));
            team.workers
                .push(worker.map_err(|error| Error::Device(format!("cannot start a thread: {error}")))?);
        }
        Ok(team)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Cuts `matrix` into blocks of at most `[rows, columns]`, and calls `fill` on each with the scratch
    /// space of the thread that took it. A panic in `fill` becomes an error.
    pub fn for_each_block(
        &mut self,
        matrix: &mut [f32],
        width: usize,
        [rows, columns]: [usize; 2],
        fill: impl Fn(Block, &mut Vec<f32>) + Sync,
    ) -> Result<()> {
        let height = matrix.len() / width;
        let (down, across) = (height.div_ceil(rows), width.div_ceil(columns));
        let matrix = &Lent { start: matrix.as_mut_ptr(), width, borrow: PhantomData };
        let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
        let job = |scratch: &mut Vec<f32>| {
            let result = contain(|| {
                loop {
                    let index = next.fetch_add(1, Ordering::Relaxed);
                    if index >= down * across {
                        return Ok(());
                    }
                    let (top, left) = (index / across * rows, index % across * columns);
                    let (rows, columns) = (top..height.min(top + rows), left..width.min(left + columns));
                    fill(Block { matrix, rows, columns }, scratch);
                }
            });
            if let Err(error) = result {
                failure.get_or_init(|| error);
            }
        };
        self.run(&job, (down * across).saturating_sub(1));
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Runs `job` here, and on the workers that come in time. At most `helpers` are woken for it.
    fn run(&mut self, job: Job, helpers: usize) {
        if helpers == 0 || self.workers.is_empty() {
            return job(&mut self.scratch);
        }
        // SAFETY: the job is taken down before this function returns, which waits for every worker that
        // holds it, and nothing in between unwinds.
        let posted = unsafe { std::mem::transmute::<Job<'_>, Job<'static>>(job) };
        self.post(Some(posted));
        self.board.round.fetch_add(1, Ordering::Release);
        self.workers.iter().take(helpers).for_each(|worker| worker.thread().unpark());
        job(&mut self.scratch);
        self.post(None);
    }

    fn post(&self, job: Option<Job<'static>>) {
        let slot = spin_for(|| self.board.job.try_write().ok());
        *slot.unwrap_or_else(|| self.board.job.write().unwrap_or_else(PoisonError::into_inner)) = job;
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.board.closing.store(true, Ordering::Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Jobs contain their own panics, so a worker has nothing to report.
            let _ = worker.join();
        }
    }
}

fn serve(board: &Board) {
    let (mut served, mut scratch) = (0, Vec::new());
    while !board.closing.load(Ordering::Acquire) {
        let Some(round) =
            spin_for(|| Some(board.round.load(Ordering::Acquire)).filter(|&round| round != served))
        else {
            thread::park();
            continue;
        };
        served = round;
        // The lock is busy only when this round is already over.
        if let Ok(slot) = board.job.try_read()
            && let Some(job) = *slot
        {
            job(&mut scratch);
        }
    }
}

/// Polls for as long as sleeping would cost more.
fn spin_for<T>(mut poll: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let result = poll();
        if result.is_some() || start.elapsed() > SPIN {
            return result;
        }
        std::hint::spin_loop();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn blocks_cover_the_matrix_once() {
        let mut team = Team::new(4).unwrap();
        for shape in [[1, 1], [2, 5], [7, 13], [100, 100]] {
            let mut matrix = vec![0.0; 7 * 13];
            let fill = |mut block: Block, _: &mut Vec<f32>| {
                for row in block.rows() {
                    for (column, cell) in block.columns().zip(block.row(row)) {
                        *cell += (row * 13 + column) as f32;
                    }
                }
            };
            team.for_each_block(&mut matrix, 13, shape, fill).unwrap();
            assert!(matrix.iter().enumerate().all(|(index, &cell)| cell == index as f32));
        }
    }

    #[test]
    fn a_workers_panic_is_an_error_and_the_team_goes_on() {
        let mut team = Team::new(2).unwrap();
        let (both_working, caller) = (Barrier::new(2), thread::current().id());
        let result = team.for_each_block(&mut [0.0; 2], 2, [1, 1], |_, _| {
            both_working.wait();
            assert!(thread::current().id() == caller, "on purpose");
        });
        assert_eq!(result.unwrap_err().to_string(), "internal error: on purpose");
        team.for_each_block(&mut [0.0; 2], 2, [1, 1], |_, _| _ = both_working.wait()).unwrap();
    }

    #[test]
    fn dropping_the_team_ends_its_threads() {
        let team = Team::new(3).unwrap();
        let board = Arc::downgrade(&team.board);
        drop(team);
        assert_eq!(board.strong_count(), 0);
    }
}
