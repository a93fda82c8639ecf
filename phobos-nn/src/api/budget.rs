//! A model that is larger than its share of the card, and a share that changes.

use crate::{ExpertCache, LoadOptions, Model, Result};

/// Models that do not fit the card.
impl LoadOptions {
    /// Whether a model that does not fit may leave its experts in the host's memory, and if that is not enough
    /// its last layers to the CPU, as it may by default. If not, it is refused.
    pub fn offload(mut self, allowed: bool) -> Self {
        self.backend.forbids_offload = !allowed;
        self
    }

    /// Runs exactly so many of the last layers on the CPU, with the head if there are any. At least one layer is
    /// on the card. By default there are as few as let the rest fit.
    pub fn cpu_layers(mut self, layers: usize) -> Self {
        self.backend.cpu_layers = Some(layers);
        self
    }

    /// Keeps a model's experts in the host's memory even if they would fit the card, with a cache there of at most
    /// this size. Only such a model can give memory back while it runs. By default the cache is for models that
    /// do not fit, and takes what is free.
    pub fn expert_cache(mut self, bytes: u64) -> Self {
        self.backend.expert_cache = Some(bytes);
        self
    }

    /// The CPU and the GPU round differently, so as experts move between them one seed may give different text.
    /// With this, the same calls give the same bits in any cache of the same size, at a lower rate. The cache then
    /// holds the same experts throughout, and does not yield to other programs. Off by default.
    pub fn fixed_placement(mut self, enabled: bool) -> Self {
        self.backend.fixed_placement = enabled;
        self
    }
}

/// Giving memory back.
impl Model {
    /// Replaces [`LoadOptions::vram_limit`], at any time and from any thread. When this returns, which is after the
    /// present pass, the cache of experts has shrunk or grown to suit. `u64::MAX` lifts the limit.
    ///
    /// Nothing else can shrink, short of [`Model::pause`]. If the rest needs more than `bytes`, the cache is
    /// emptied, the model goes on working, and the result is
    /// [`Error::OutOfDeviceMemory`](crate::Error::OutOfDeviceMemory).
    pub fn set_vram_budget(&self, bytes: u64) -> Result<()> {
        self.check_process()?;
        self.engine().set_budget(bytes)
    }

    /// The cache of experts as the last pass or change left it, if the model has one.
    pub fn expert_cache(&self) -> Option<ExpertCache> {
        self.engine().expert_cache()
    }
}
