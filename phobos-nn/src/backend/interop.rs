//! How a card is opened beside the host program.

use phobos_cuda::Cuda;
use phobos_ir::Chip;
use phobos_ir::sim::Simulator;

use crate::Result;

/// What the host asks of our work on its card.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct InteropOptions {
    /// The address of a `CUcontext`.
    pub context: Option<usize>,
    pub stream_priority: i32,
    pub shared_memory_limit: Option<u32>,
}

impl InteropOptions {
    pub fn card(self, index: usize) -> Result<Cuda> {
        let card = match self.context {
            // SAFETY: the promise made to `LoadOptions::cuda_context`.
            Some(context) => unsafe { Cuda::in_context(std::ptr::with_exposed_provenance_mut(context)) },
            None => Cuda::new(index),
        };
        Ok(card?.stream_priority(self.stream_priority).shared_memory_limit(self.most_shared_bytes()))
    }

    pub fn simulator(self, simulator: Simulator) -> Simulator {
        simulator.shared_memory_limit(self.most_shared_bytes())
    }

    pub fn chip(self, chip: Chip) -> Chip {
        chip.with_shared_limit(self.most_shared_bytes())
    }

    fn most_shared_bytes(self) -> u32 {
        self.shared_memory_limit.unwrap_or(u32::MAX)
    }
}
