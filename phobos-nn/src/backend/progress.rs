//! Following a load, and cancelling it.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// A part of loading that takes time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Counted in bytes of the file's weights.
    Quantizing,
    /// Counted in bytes.
    LoadingWeights,
    /// Counted in kernels.
    CompilingKernels,
    /// Counted in bytes of the experts that stay in the host's memory.
    PinningExperts,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Stage::Quantizing => "quantising",
            Stage::LoadingWeights => "loading weights",
            Stage::CompilingKernels => "compiling kernels",
            Stage::PinningExperts => "pinning experts",
        })
    }
}

/// How far a stage of loading has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// What is being done.
    pub stage: Stage,
    /// How much of it is done, in the stage's unit.
    pub done: u64,
    /// How much there is.
    pub total: u64,
}

/// Stops a load from another thread, or from its progress callback. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct LoadCanceller(pub(super) Arc<AtomicBool>);

impl LoadCanceller {
    /// One that has not cancelled, for [`LoadOptions::cancelled_by`](crate::LoadOptions::cancelled_by).
    pub fn new() -> Self {
        Self::default()
    }

    /// Ends every load that has this canceller, now or later, with [`Error::Cancelled`](crate::Error::Cancelled). This returns at once. A
    /// load returns when it has finished its present kernels or weights, and has freed all that it took.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
