//! The cache's slots on the device, and the maps that tell its kernels which expert is where.
//!
//! Slots come in slabs, each an allocation of its own, and kernels find a slab through a table. So the cache
//! grows and shrinks with no virtual memory, and launches outlive both.

use phobos_ir::device::{Device, DeviceError, Memory as _, Region};

use super::directory::{Directory, Key};
use crate::Result;
use crate::backend::gpu::memory::RESERVE_BYTES;
use crate::backend::kernel_constants::moe::{DOWN, GATE_UP, IS_CACHED, LOCATION_WORDS, MAX_SLABS, SLAB};

const SLAB_BYTES: usize = 64 << 20;
/// A small model still has this many slabs, so that its cache can shrink by steps.
const MIN_SLABS: usize = 16;

/// A line of an expert map: whether the device holds the expert, its slab, and the words of that at which its two
/// projections start.
pub(in crate::backend::gpu) type Location = [u32; LOCATION_WORDS];

pub(super) struct Cache<D: Device> {
    pub directory: Directory,
    /// Only the last may have fewer than `slab_slots`.
    slabs: Vec<D::Memory>,
    table: Region,
    /// A location for each key.
    maps: D::Pinned,
    count: usize,
    /// By layer, the size of an expert's first projection.
    gate_up_bytes: Vec<usize>,
    /// Every slot fits the largest expert, so that any layer can take any.
    pub slot_bytes: usize,
    slab_slots: usize,
}

impl<D: Device> Cache<D> {
    /// `sizes` has, by layer, the bytes of an expert's two projections on the device. `table` is zero.
    pub fn new(device: &D, count: usize, sizes: &[[usize; 2]], table: Region) -> Result<Self> {
        let experts = sizes.len() * count;
        let slot_bytes =
            sizes.iter().map(|[first, second]| first + second).max().unwrap_or(1).next_multiple_of(256);
        Ok(Cache {
            directory: Directory::new(sizes.len(), count),
            slabs: Vec::new(),
            table,
            maps: device.allocate_pinned(experts * size_of::<Location>())?,
            count,
            gate_up_bytes: sizes.iter().map(|&[first, _]| first).collect(),
            slot_bytes,
            slab_slots: (SLAB_BYTES / slot_bytes).min(experts / MIN_SLABS).max(experts.div_ceil(MAX_SLABS)),
        })
    }

    pub fn bytes(&self) -> usize {
        self.slabs.iter().map(|slab| slab.region().bytes()).sum()
    }

    pub fn slots(&self) -> usize {
        self.slabs.last().map_or(0, |last| {
            (self.slabs.len() - 1) * self.slab_slots + last.region().bytes() / self.slot_bytes
        })
    }

    pub fn map_region(&self, layer: usize) -> Region {
        let bytes = self.count * size_of::<Location>();
        self.maps.region().part(layer * bytes, bytes)
    }

    pub fn map(&self, layer: usize) -> &[Location] {
        &bytemuck::cast_slice(&self.maps)[layer * self.count..][..self.count]
    }

    /// Of an expert of `layer`, if it were in `slot`.
    pub fn location(&self, slot: usize, layer: usize) -> Location {
        let start = slot % self.slab_slots * self.slot_bytes;
        let mut location = Location::default();
        (location[IS_CACHED], location[SLAB]) = (1, (slot / self.slab_slots) as u32);
        location[GATE_UP] = (start / 4) as u32;
        location[DOWN] = ((start + self.gate_up_bytes[layer]) / 4) as u32;
        location
    }

    /// Only notes the change. The device must not be about to read the maps.
    pub fn assign(&mut self, slot: usize, key: Option<Key>) {
        let located = key.map(|key| (key, self.location(slot, key / self.count)));
        let evicted = self.directory.assign(slot, key).map(|key| (key, Location::default()));
        let maps: &mut [Location] = bytemuck::cast_slice_mut(&mut self.maps);
        evicted.into_iter().chain(located).for_each(|(key, location)| maps[key] = location);
    }

    pub fn clear(&mut self) {
        (0..self.slots()).for_each(|slot| self.assign(slot, None));
    }

    /// Shrinks to at most `room` bytes, and until the card has its reserve and `wanted` bytes more. No pass is running.
    pub fn shrink(
        &mut self,
        device: &D,
        stream: &D::Stream,
        room: usize,
        wanted: Option<usize>,
    ) -> Result<()> {
        let is_short = || {
            wanted.map_or(Ok(false), |wanted| device.free_bytes().map(|free| free < RESERVE_BYTES + wanted))
        };
        while !self.slabs.is_empty() && (self.bytes() > room || is_short()?) {
            self.drop_slab(device, stream)?;
        }
        Ok(())
    }

    /// Grows to at most `room` bytes, while that leaves the card its reserve.
    pub fn grow(&mut self, device: &D, stream: &D::Stream, room: usize) -> Result<()> {
        let (most, slab_bytes) =
            ((room / self.slot_bytes).min(self.directory.experts()), self.slab_slots * self.slot_bytes);
        // The second slab's worth keeps the driver's rounding from making the cache shrink and grow by turns.
        while self.slots() < most && device.free_bytes()? >= RESERVE_BYTES + 2 * slab_bytes {
            if !self.slots().is_multiple_of(self.slab_slots) {
                self.drop_slab(device, stream)?;
            }
            let slab = match device.allocate((most - self.slots()).min(self.slab_slots) * self.slot_bytes) {
                // Another program was quicker.
                Err(DeviceError::OutOfMemory { .. }) => break,
                slab => slab?,
            };
            self.set_entry(device, stream, self.slabs.len(), slab.region().address())?;
            self.slabs.push(slab);
            self.directory.resize(self.slots());
        }
        Ok(())
    }

    fn drop_slab(&mut self, device: &D, stream: &D::Stream) -> Result<()> {
        let last = self.slabs.len() - 1;
        let end = last * self.slab_slots;
        for [from, to] in self.directory.rescues(end) {
            device.copy(stream, self.region(to), self.region(from))?;
            self.assign(to, self.directory.holder(from));
        }
        (end..self.slots()).for_each(|slot| self.assign(slot, None));
        self.set_entry(device, stream, last, 0)?;
        self.slabs.pop();
        self.directory.resize(end);
        Ok(())
    }

    fn region(&self, slot: usize) -> Region {
        self.slabs[slot / self.slab_slots]
            .region()
            .part(slot % self.slab_slots * self.slot_bytes, self.slot_bytes)
    }

    /// Returns once the stream has finished.
    fn set_entry(&self, device: &D, stream: &D::Stream, slab: usize, address: u64) -> Result<()> {
        Ok(device.write(stream, self.table.part(8 * slab, 8), &address.to_le_bytes())?)
    }
}
