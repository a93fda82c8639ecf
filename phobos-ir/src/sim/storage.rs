//! Simulated memory: its bytes, which of them have been written, and its shadow.

use std::ops::Range;
use std::sync::Arc;

use super::pinned::HostBytes;
use super::shadow::{PIECE, Shadow};
use crate::device::Region;

pub(super) struct Storage {
    pub bytes: Vec<u8>,
    /// A bit for each byte, so that an aligned access lies within one entry.
    written: Vec<u16>,
    pub shadow: Shadow,
}

#[inline]
fn low_bits(count: usize) -> u16 {
    !(u32::MAX << count) as u16
}

impl Storage {
    pub fn new(bytes: usize, shared: bool) -> Self {
        let pieces = bytes.div_ceil(PIECE);
        Self { bytes: vec![0; pieces * PIECE], written: vec![0; pieces], shadow: Shadow::new(bytes, shared) }
    }

    /// A bit for each byte of a run within one piece.
    #[inline]
    pub fn written(&self, at: usize, bytes: usize) -> u16 {
        self.written[at / PIECE] >> (at % PIECE) & low_bits(bytes)
    }

    #[inline]
    pub fn is_written(&self, at: usize, bytes: usize) -> bool {
        self.written(at, bytes) == low_bits(bytes)
    }

    #[inline]
    pub fn set_written(&mut self, at: usize, bytes: usize, written: u16) {
        let (entry, mask) = (&mut self.written[at / PIECE], low_bits(bytes) << (at % PIECE));
        *entry = (*entry & !mask) | (written << (at % PIECE) & mask);
    }

    /// Marks any run of bytes as written, and returns it to be filled.
    pub fn overwrite(&mut self, range: Range<usize>) -> &mut [u8] {
        let mut at = range.start;
        while at < range.end {
            let bytes = (PIECE - at % PIECE).min(range.end - at);
            self.set_written(at, bytes, u16::MAX);
            at += bytes;
        }
        &mut self.bytes[range]
    }
}

pub(super) struct Allocation {
    pub region: Region,
    pub storage: Storage,
    /// What the host sees of pinned memory. `storage` mirrors it while work runs.
    pub host: Option<Arc<HostBytes>>,
}

impl Allocation {
    /// Memory that a launch brings with it, and that no address reaches. It sorts after all other.
    pub fn unaddressed(storage: Storage) -> Self {
        Self { region: Region::new(u64::MAX, 0), storage, host: None }
    }

    /// Brings in what the host has written.
    pub fn pull(&mut self, range: Range<usize>) {
        if let Some(host) = &self.host {
            host.load(range.start, self.storage.overwrite(range));
        }
    }

    /// Shows the host what the device has written.
    pub fn push(&self, range: Range<usize>) {
        if let Some(host) = &self.host {
            host.store(range.start, &self.storage.bytes[range]);
        }
    }
}

/// The allocation that holds all of `region`, among some in order of address, and the bytes within it.
pub(super) fn find(allocations: &[Allocation], region: Region) -> Option<(usize, Range<usize>)> {
    let index = allocations.partition_point(|a| a.region.address() <= region.address()).checked_sub(1)?;
    let whole = allocations[index].region;
    let start = usize::try_from(region.address() - whole.address()).ok()?;
    let end = start.checked_add(region.bytes()).filter(|&end| end <= whole.bytes())?;
    Some((index, start..end))
}
