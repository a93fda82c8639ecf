//! The seam between whatever launches kernels and whatever runs them: a card, or the simulator.
//!
//! Work on a stream is asynchronous and runs in order. Memory, functions and graphs free themselves
//! when dropped, and must outlive the work that uses them.

use std::ops::DerefMut;
use std::sync::Arc;

use crate::{Argument, Chip, Contract, ContractError, ir};

#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// There is no driver, no card, or one of them is too old.
    #[error("{0}")]
    Unavailable(String),
    #[error("out of device memory: {requested} bytes are needed and {free} are free")]
    OutOfMemory { requested: usize, free: usize },
    #[error(transparent)]
    Contract(#[from] ContractError),
    /// The driver refused a call, or the simulator caught a kernel at fault.
    #[error("{0}")]
    Failed(String),
}

pub type Result<T> = std::result::Result<T, DeviceError>;

/// A run of device memory, which it does not own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Region {
    address: u64,
    bytes: usize,
}

impl Region {
    pub fn new(address: u64, bytes: usize) -> Self {
        Self { address, bytes }
    }

    pub fn address(self) -> u64 {
        self.address
    }

    pub fn bytes(self) -> usize {
        self.bytes
    }

    /// The part that starts `offset` bytes in and is `bytes` long, cut short at this region's end.
    pub fn part(self, offset: usize, bytes: usize) -> Region {
        let offset = offset.min(self.bytes);
        Region::new(self.address + offset as u64, bytes.min(self.bytes - offset))
    }

    pub(crate) fn overlaps(self, other: Region) -> bool {
        let end = |region: Region| region.address.saturating_add(region.bytes as u64);
        self.address.max(other.address) < end(self).min(end(other))
    }
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    pub name: String,
    /// What to compile for.
    pub chip: Chip,
    pub multiprocessors: u32,
    /// Whether the device runs [`Code::Ir`] rather than [`Code::Ptx`].
    pub simulated: bool,
}

impl DeviceInfo {
    #[doc(hidden)]
    pub fn card(name: String, chip: Chip, multiprocessors: u32) -> Self {
        Self { name, chip, multiprocessors, simulated: false }
    }
}

/// A compiled kernel, in the form that one kind of device runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Code {
    /// PTX with a single entry.
    Ptx { text: String, contract: Contract },
    /// Final thread IR.
    Ir(Arc<ir::Kernel>),
}

impl Code {
    pub fn contract(&self) -> &Contract {
        match self {
            Code::Ptx { contract, .. } => contract,
            Code::Ir(kernel) => &kernel.contract,
        }
    }
}

/// What a loaded kernel takes of an SM.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Resources {
    /// Per thread; 0 in the simulator.
    pub registers: u32,
    /// Local memory per thread, which is where registers spill.
    pub local_bytes: u32,
    pub blocks_per_sm: u32,
    /// The blocks that the whole device holds at once.
    pub resident_blocks: u32,
}

/// A kernel that a device has loaded. Clones share it.
pub trait Function: Clone + Send + Sync + 'static {
    fn contract(&self) -> &Contract;
    fn resources(&self) -> Resources;
}

/// Memory that kernels can address.
pub trait Memory: Send + Sync + 'static {
    fn region(&self) -> Region;
}

/// A launch that has passed the check against its kernel's contract.
#[derive(Clone, Debug)]
pub struct Launch<F> {
    function: F,
    grid: [u32; 3],
    words: Vec<u64>,
}

impl<F: Function> Launch<F> {
    /// `grid` may be `None` if the kernel states its own. A grid with no blocks runs nothing.
    pub fn new(function: &F, arguments: &[Argument], grid: Option<[u32; 3]>) -> Result<Self> {
        let (grid, words) =
            function.contract().bind(arguments, grid, function.resources().resident_blocks)?;
        Ok(Self { function: function.clone(), grid, words })
    }

    pub fn function(&self) -> &F {
        &self.function
    }

    pub fn grid(&self) -> [u32; 3] {
        self.grid
    }

    /// Each machine-level parameter, in the low bits of a word.
    #[doc(hidden)]
    pub fn words(&self) -> &[u64] {
        &self.words
    }
}

/// A handle on a device. Clones share it, and any thread may use it.
///
/// Only Phobos implements this trait, so it may gain methods.
pub trait Device: Clone + Send + Sync + 'static {
    type Memory: Memory;
    /// Page-locked host memory. Its region is its address on the device, for kernels and [`Device::copy`].
    type Pinned: Memory + DerefMut<Target = [u8]>;
    type Function: Function;
    type Stream: Send + Sync;
    type Event: Send + Sync;
    type Graph: Send;

    fn info(&self) -> &DeviceInfo;
    fn free_bytes(&self) -> Result<usize>;

    /// The contents are undefined. The address is a multiple of 256.
    fn allocate(&self, bytes: usize) -> Result<Self::Memory>;
    /// The contents are zero.
    fn allocate_pinned(&self, bytes: usize) -> Result<Self::Pinned>;
    fn load(&self, code: &Code) -> Result<Self::Function>;

    fn stream(&self) -> Result<Self::Stream>;
    /// Copies between device or pinned regions of one size.
    fn copy(&self, stream: &Self::Stream, to: Region, from: Region) -> Result<()>;
    fn fill(&self, stream: &Self::Stream, to: Region, byte: u8) -> Result<()>;
    /// Copies to the start of `to`, and returns once the stream has finished.
    fn write(&self, stream: &Self::Stream, to: Region, from: &[u8]) -> Result<()>;
    /// Copies from the start of `from`, and returns once the stream has finished.
    fn read(&self, stream: &Self::Stream, to: &mut [u8], from: Region) -> Result<()>;
    /// A kernel whose contract is `dependent` may start while the launch before it still runs.
    fn launch(&self, stream: &Self::Stream, launch: &Launch<Self::Function>) -> Result<()>;
    /// Waits for the stream, and returns the first failure of its work.
    fn synchronize(&self, stream: &Self::Stream) -> Result<()>;
    /// What simulated kernels have written with `print` since the last call, up to 1 MiB. A card's driver
    /// writes that to standard output itself, and gives nothing here.
    fn take_printed(&self) -> String {
        String::new()
    }

    /// Records launches, to be replayed in order at little cost to the host.
    fn record(&self, launches: &[Launch<Self::Function>]) -> Result<Self::Graph>;
    fn replay(&self, stream: &Self::Stream, graph: &Self::Graph) -> Result<()>;

    /// Marks the present end of the stream's work.
    fn mark(&self, stream: &Self::Stream) -> Result<Self::Event>;
    /// Blocks until the work before the mark is done.
    fn wait(&self, event: &Self::Event) -> Result<()>;
    /// Device time between two marks that have been reached.
    fn elapsed(&self, from: &Self::Event, to: &Self::Event) -> Result<std::time::Duration>;
}
