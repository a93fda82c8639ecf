//! A team of threads that share the tasks of one job at a time.
//!
//! A pass is hundreds of short jobs, so an idle worker spins for a moment before it parks. The caller
//! works too, and waits only for tasks that someone has begun: a worker that the system has not
//! scheduled holds nothing up.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::ACTIVATIONS;
use crate::error::contain;
use crate::{Error, Result, host};

/// After this long a waiting thread offers its core to others, one of which may hold the task it waits for.
const SPIN: Duration = Duration::from_micros(20);

/// After this long it sleeps. A GPU's layers ask for experts more often, and a wake costs tens of microseconds.
const PATIENCE: Duration = Duration::from_micros(1000);

/// Takes the number of tasks after its own, and the thread's scratch space. It must not unwind.
type Job<'a> = &'a (dyn Fn(usize, &mut Scratch) + Sync);

/// A thread's own working space.
#[derive(Default)]
pub(super) struct Scratch {
    values: Vec<f32>,
    /// Why it could not grow, which fails the job.
    refusal: Option<Error>,
}

impl Scratch {
    /// Cuts it into parts of the given lengths, growing it if it must. A part starts at a cache line if those
    /// before it are whole lines. After `None` the task need only return.
    pub fn carve<const N: usize>(&mut self, lengths: [usize; N]) -> Option<[&mut [f32]; N]> {
        /// The values in a cache line. A vector that straddles two loads at half speed.
        const LINE: usize = 16;
        let length = lengths.iter().sum::<usize>() + LINE;
        if self.values.len() < length
            && let Err(error) = host::resize(&mut self.values, length, ACTIVATIONS)
        {
            self.refusal = Some(error);
            return None;
        }
        let padding = self.values.as_ptr().align_offset(LINE * size_of::<f32>()).min(LINE);
        let mut rest = &mut self.values[padding..];
        Some(lengths.map(|length| rest.split_off_mut(..length).expect("the space was sized for every part")))
    }
}

/// Keeps a value's cache line, and the one that is fetched with it, to itself.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

#[derive(Default)]
struct Board {
    /// Whoever lowers this from a positive number owns a task.
    unclaimed: AtomicIsize,
    /// Valid while any task is unfinished.
    job: AtomicPtr<Job<'static>>,
    closing: AtomicBool,
    unfinished: Apart<AtomicUsize>,
}

impl Board {
    fn has_work(&self) -> bool {
        self.unclaimed.load(Ordering::Relaxed) > 0
    }

    fn work(&self, scratch: &mut Scratch) {
        let mut done = 0;
        while self.has_work()
            && let Ok(later) = usize::try_from(self.unclaimed.fetch_sub(1, Ordering::Acquire) - 1)
        {
            // SAFETY: the job was posted before its tasks, and `Team::run` keeps it until this one is finished.
            unsafe { (*self.job.load(Ordering::Relaxed))(later, scratch) };
            done += 1;
        }
        if done > 0 {
            self.unfinished.0.fetch_sub(done, Ordering::Release);
        }
    }
}

pub(super) struct Team {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    scratch: Scratch,
}

/// Values that are lent to the whole team.
pub(super) struct Lent<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the values are reached only through parts, which do not overlap.
unsafe impl<T: Send> Sync for Lent<'_, T> {}

impl<'a, T> Lent<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Lent { start: values.as_mut_ptr(), length: values.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other part that is in use may overlap this one.
    #[inline]
    #[allow(clippy::mut_from_ref, reason = "the caller keeps parts apart")]
    pub unsafe fn part(&self, first: usize, count: usize) -> &mut [T] {
        assert!(first <= self.length && count <= self.length - first);
        // SAFETY: the part is inside the values, and the caller's alone.
        unsafe { &mut *std::ptr::slice_from_raw_parts_mut(self.start.add(first), count) }
    }
}

/// Cuts `items` into runs, one for each thread in each wave. A wave takes half of what is left, so that threads
/// stream through long runs at first and still end together.
#[derive(Clone, Copy)]
struct Runs {
    items: usize,
    grain: usize,
    threads: usize,
}

impl Runs {
    /// The first item of each wave, and the length of its runs.
    fn waves(self) -> impl Iterator<Item = (usize, usize)> {
        let wave = move |first: usize| {
            let share = self.items.checked_sub(first).filter(|&left| left > 0)?.div_ceil(self.threads);
            let is_last = self.threads == 1 || share < 2 * self.grain;
            Some((first, if is_last { share.max(self.grain) } else { share.div_ceil(2) }))
        };
        std::iter::successors(wave(0), move |&(first, length)| wave(first + length * self.threads))
    }

    fn count(self) -> usize {
        self.waves().map(|(first, length)| (self.items - first).div_ceil(length).min(self.threads)).sum()
    }

    fn nth(self, task: usize) -> Range<usize> {
        let (first, length) = self.waves().nth(task / self.threads).expect("the task was counted");
        let start = first + task % self.threads * length;
        start..self.items.min(start + length)
    }
}

impl Team {
    /// A team of `threads`, the caller among them.
    pub fn new(threads: usize) -> Result<Team> {
        let mut team = Team { board: Arc::default(), workers: Vec::new(), scratch: Scratch::default() };
        for index in 1..threads {
            let board = team.board.clone();
            team.workers.push(host::spawn(format!("phobos-cpu-{index}"), move || serve(&board))?);
        }
        Ok(team)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Cuts `0..items` into runs, all but the last of at least `grain`, and calls `work` on each with the
    /// scratch space of the thread that took it. A panic in `work` becomes an error.
    pub fn for_each_run(
        &mut self,
        items: usize,
        grain: usize,
        work: impl Fn(Range<usize>, &mut Scratch) + Sync,
    ) -> Result<()> {
        self.share(Runs { items, grain: grain.max(1), threads: self.threads() }, &work)
    }

    /// Calls `fill` with the index and the values of every row of `matrix`, `grain` or more to a thread.
    pub fn for_each_row(
        &mut self,
        matrix: &mut [f32],
        width: usize,
        grain: usize,
        fill: impl Fn(usize, &mut [f32], &mut Scratch) + Sync,
    ) -> Result<()> {
        let (height, matrix) = (matrix.len() / width, Lent::new(matrix));
        self.for_each_run(height, grain, |rows, scratch| {
            // SAFETY: each row is in one run.
            rows.for_each(|row| fill(row, unsafe { matrix.part(row * width, width) }, scratch));
        })
    }

    fn share(&mut self, runs: Runs, work: &(dyn Fn(Range<usize>, &mut Scratch) + Sync)) -> Result<()> {
        let (tasks, failure) = (runs.count(), OnceLock::new());
        let job = |later: usize, scratch: &mut Scratch| {
            let task = || {
                work(runs.nth(tasks - 1 - later), scratch);
                scratch.refusal.take().map_or(Ok(()), Err)
            };
            if let Err(error) = contain(task) {
                failure.get_or_init(|| error);
            }
        };
        self.run(&job, tasks);
        failure.into_inner().map_or(Ok(()), Err)
    }

    /// Runs the tasks here, and on the workers that come in time.
    fn run(&mut self, job: Job, tasks: usize) {
        if tasks == 1 {
            return job(0, &mut self.scratch);
        }
        let board = &*self.board;
        board.unfinished.0.store(tasks, Ordering::Relaxed);
        board.job.store((&raw const job).cast_mut().cast(), Ordering::Relaxed);
        board.unclaimed.store(tasks as isize, Ordering::Release);
        self.workers.iter().take(tasks.saturating_sub(1)).for_each(|worker| worker.thread().unpark());
        board.work(&mut self.scratch);
        while !spin_until(|| board.unfinished.0.load(Ordering::Acquire) == 0) {
            // Yielding does not let a thread of lower priority run.
            thread::sleep(SPIN);
        }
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
    let (mut scratch, is_closing) = (Scratch::default(), || board.closing.load(Ordering::Acquire));
    while !is_closing() {
        if spin_until(|| board.has_work() || is_closing()) {
            board.work(&mut scratch);
        } else {
            // The last job's `unpark` may still be pending, and must not buy a second spin.
            thread::park_timeout(Duration::ZERO);
            if !board.has_work() && !is_closing() {
                thread::park();
            }
        }
    }
}

/// Polls for as long as sleeping would cost more, and says whether that was enough.
fn spin_until(is_ready: impl Fn() -> bool) -> bool {
    let mut start = None;
    loop {
        for _ in 0..32 {
            if is_ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        match start.get_or_insert_with(Instant::now).elapsed() {
            waited if waited > PATIENCE => return false,
            waited if waited > SPIN => thread::yield_now(),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn runs_cover_the_items_once() {
        for threads in [1, 2, 3, 8] {
            let mut team = Team::new(threads).unwrap();
            for (items, grain) in
                (0..70).chain([1000, 7761]).flat_map(|items| [1, 2, 9].map(|grain| (items, grain)))
            {
                let mut rows = vec![0.0; 3 * items];
                team.for_each_row(&mut rows, 3, grain, |index, row, _| row[1] += index as f32).unwrap();
                assert!(rows.chunks(3).enumerate().all(|(index, row)| row == [0.0, index as f32, 0.0]));
            }
        }
    }

    #[test]
    fn parked_workers_come_back() {
        let (mut team, all_working) = (Team::new(3).unwrap(), Barrier::new(3));
        for pause in [0, 1, 2, 5] {
            thread::sleep(PATIENCE * pause);
            team.for_each_run(3, 1, |_, _| _ = all_working.wait()).unwrap();
        }
    }

    #[test]
    fn a_workers_panic_is_an_error_and_the_team_goes_on() {
        let mut team = Team::new(2).unwrap();
        let (both_working, caller) = (Barrier::new(2), thread::current().id());
        let result = team.for_each_run(2, 1, |_, _| {
            both_working.wait();
            assert!(thread::current().id() == caller, "on purpose");
        });
        assert_eq!(result.unwrap_err().to_string(), "internal error: on purpose");
        team.for_each_run(2, 1, |_, _| _ = both_working.wait()).unwrap();
    }

    #[test]
    fn dropping_the_team_ends_its_threads() {
        let team = Team::new(3).unwrap();
        let board = Arc::downgrade(&team.board);
        drop(team);
        assert_eq!(board.strong_count(), 0);
    }
}
