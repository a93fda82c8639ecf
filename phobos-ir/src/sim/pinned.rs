//! Host memory that the simulated device also reads and writes.
//!
//! The host holds plain slices of it while the device has a handle of its own, which safe Rust cannot
//! express. As with a card, the host must leave alone the bytes that queued work uses.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::Memory;
use crate::device::{self, Region};

pub(super) struct HostBytes(Box<[AtomicU8]>);

impl HostBytes {
    pub fn zeroed(bytes: usize) -> Self {
        Self((0..bytes).map(|_| AtomicU8::new(0)).collect())
    }

    pub fn load(&self, at: usize, to: &mut [u8]) {
        to.iter_mut().zip(&self.0[at..]).for_each(|(to, from)| *to = from.load(Relaxed));
    }

    pub fn store(&self, at: usize, from: &[u8]) {
        self.0[at..].iter().zip(from).for_each(|(to, &from)| to.store(from, Relaxed));
    }
}

/// The simulator's page-locked host memory.
pub struct Pinned {
    pub(super) memory: Memory,
    pub(super) host: Arc<HostBytes>,
}

impl device::Memory for Pinned {
    fn region(&self) -> Region {
        self.memory.region()
    }
}

impl Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `AtomicU8` has the layout of `u8`, and `self` keeps the bytes alive. The device writes
        // only the regions of queued work, which the host does not look at until it has waited.
        unsafe { std::slice::from_raw_parts(self.host.0.as_ptr().cast(), self.host.0.len()) }
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`. Atomics may be written through a shared pointer, and `&mut self` rules
        // out any other slice.
        unsafe { std::slice::from_raw_parts_mut(self.host.0.as_ptr().cast_mut().cast(), self.host.0.len()) }
    }
}
