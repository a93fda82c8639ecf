//! Many regions from a few allocations.

use phobos_ir::device::{Device, DeviceError, Memory, Region, Result};
use phobos_ir::env;

const ALIGNMENT: usize = 256;
/// The driver rounds a large allocation up to this, so the arena may as well have the use of the rest.
const PAGE: usize = 2 << 20;
const DEFAULT_SLAB_MIB: usize = 128;
/// A slab takes more regions until rounding adds less than one part in this many.
const WASTE_RATIO: usize = 256;

/// Hands out regions that start at multiples of 256 bytes, and frees them all when it is dropped.
///
/// Slabs are cut to fit what is asked for, so [`Arena::allocate_all`] wastes the least.
pub struct Arena<D: Device> {
    device: D,
    memory: Vec<D::Memory>,
    slabs: Vec<Slab>,
    /// `None` gives each region an allocation of its own.
    slab_bytes: Option<usize>,
    limit: usize,
}

#[derive(Clone, Copy)]
struct Slab {
    bytes: usize,
    used: usize,
}

/// The slabs once a list of regions has been placed, and each region's slab and offset.
struct Plan {
    slabs: Vec<Slab>,
    places: Vec<(usize, usize)>,
}

fn total(slabs: &[Slab]) -> usize {
    slabs.iter().fold(0, |sum, slab| sum.saturating_add(slab.bytes))
}

fn round_up(bytes: usize, to: usize) -> usize {
    bytes.max(1).checked_next_multiple_of(to).unwrap_or(usize::MAX)
}

impl<D: Device> Arena<D> {
    /// It allocates nothing until it is asked.
    pub fn new(device: &D) -> Self {
        let slab_mib = || env::SLAB_MIB.parse().unwrap_or(DEFAULT_SLAB_MIB);
        let slab_bytes = env::ARENA.flag(true).then(|| slab_mib().saturating_mul(1 << 20));
        Self { device: device.clone(), memory: Vec::new(), slabs: Vec::new(), slab_bytes, limit: usize::MAX }
    }

    /// Refuses to hold more than this many bytes, with [`DeviceError::OutOfMemory`].
    #[must_use]
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = bytes;
        self
    }

    /// Changes the [limit](Arena::limit). What the arena already holds stays.
    pub fn set_limit(&mut self, bytes: usize) {
        self.limit = bytes;
    }

    /// The device memory that the arena has taken, used or not.
    pub fn bytes_held(&self) -> usize {
        total(&self.slabs)
    }

    /// A region of undefined contents.
    pub fn allocate(&mut self, bytes: usize) -> Result<Region> {
        Ok(self.allocate_all(&[bytes])?[0])
    }

    /// A region of each size, in order. After an error the arena is as it was.
    pub fn allocate_all(&mut self, sizes: &[usize]) -> Result<Vec<Region>> {
        let padded: Vec<usize> = sizes.iter().map(|&bytes| round_up(bytes, ALIGNMENT)).collect();
        let mut plan = self.plan(&padded, if self.slab_bytes.is_some() { PAGE } else { ALIGNMENT });
        if total(&plan.slabs) > self.limit {
            plan = self.plan(&padded, ALIGNMENT);
        }
        let added = &plan.slabs[self.slabs.len()..];
        let (requested, free) = (total(added), self.limit.saturating_sub(self.bytes_held()));
        if requested > free {
            return Err(DeviceError::OutOfMemory { requested, free });
        }
        match added.iter().map(|slab| self.take(slab.bytes)).collect::<Result<Vec<_>>>() {
            Ok(memory) => self.memory.extend(memory),
            // The caller wants to know how far short the whole list falls.
            Err(DeviceError::OutOfMemory { .. }) => {
                return Err(DeviceError::OutOfMemory { requested, free: self.device.free_bytes()? });
            }
            Err(error) => return Err(error),
        }
        self.slabs = plan.slabs;
        let region =
            |(&(slab, offset), &bytes): (&(usize, usize), _)| self.memory[slab].region().part(offset, bytes);
        Ok(plan.places.iter().zip(sizes).map(region).collect())
    }

    fn plan(&self, sizes: &[usize], granule: usize) -> Plan {
        let mut slabs = self.slabs.clone();
        let mut places = Vec::with_capacity(sizes.len());
        for (index, &bytes) in sizes.iter().enumerate() {
            let slab = slabs.iter().position(|slab| slab.bytes - slab.used >= bytes).unwrap_or_else(|| {
                slabs.push(Slab { bytes: self.cut(&sizes[index..], granule), used: 0 });
                slabs.len() - 1
            });
            places.push((slab, slabs[slab].used));
            slabs[slab].used += bytes;
        }
        Plan { slabs, places }
    }

    /// The size of a slab for the first few of `sizes`.
    fn cut(&self, sizes: &[usize], granule: usize) -> usize {
        let mut sum: usize = 0;
        for &bytes in sizes {
            sum = sum.saturating_add(bytes);
            if sum >= self.slab_bytes.unwrap_or(0) && round_up(sum, granule) - sum <= sum / WASTE_RATIO {
                break;
            }
        }
        round_up(sum, granule)
    }

    fn take(&self, bytes: usize) -> Result<D::Memory> {
        let memory = self.device.allocate(bytes)?;
        if env::VRAM.flag(false) {
            let mib = |bytes: usize| bytes as f64 / f64::from(1 << 20);
            log::info!(
                "allocated {:.1} MiB of device memory; {:.1} MiB are free",
                mib(bytes),
                mib(self.device.free_bytes()?)
            );
        }
        Ok(memory)
    }
}
