//! When the device may work, under a pace. The backend cuts passes to fit.

use std::time::{Duration, Instant};

use crate::backend::Slice;

/// The GPU time that a model has taken under its present pace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Slices {
    /// How many slices have begun.
    pub count: u64,
    /// The time of the longest.
    pub longest: Duration,
    /// The time of them all.
    pub total: Duration,
}

#[derive(Clone, Copy)]
pub(crate) struct Limit {
    pub slice: Duration,
    /// How long the device is left alone after a slice.
    pub rest: Duration,
}

#[derive(Default)]
pub(super) struct Pacer {
    pub limit: Option<Limit>,
    /// Of the present slice.
    used: Duration,
    is_full: bool,
    /// When the device last stopped.
    idle_since: Option<Instant>,
    pub slices: Slices,
}

impl Pacer {
    /// How long the device must still rest, if at all.
    pub fn rest_left(&self) -> Option<Duration> {
        self.until_rested().filter(|_| self.is_full)
    }

    fn until_rested(&self) -> Option<Duration> {
        self.limit?.rest.checked_sub(self.idle_since?.elapsed()).filter(|left| !left.is_zero())
    }

    /// The slice to work in now. A rest starts a new one, whether or not the last was full.
    pub fn slice(&mut self) -> Option<Slice> {
        if self.until_rested().is_none() {
            (self.used, self.is_full) = (Duration::ZERO, false);
        }
        self.limit.map(|limit| Slice { length: limit.slice, used: self.used })
    }

    /// Takes back what [`Pacer::slice`] gave, after the work.
    pub fn account(&mut self, Slice { length, used }: Slice, has_work_left: bool) {
        if self.limit.is_some() && used > self.used {
            self.slices.count += u64::from(self.used.is_zero());
            self.slices.total += used - self.used;
            self.slices.longest = self.slices.longest.max(used);
            (self.used, self.idle_since) = (used, Some(Instant::now()));
        }
        self.is_full = has_work_left || used >= length;
    }
}
