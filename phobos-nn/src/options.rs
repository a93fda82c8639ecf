//! How a model is loaded.

use std::fmt;
use std::num::NonZero;
use std::sync::Arc;

use phobos_gguf::Tensor;
use phobos_ir::env;

use crate::backend::PAGE;
use crate::error::require;
use crate::graph::Graph;
use crate::{Device, Format, Result};

/// Many models are trained on a context whose KV cache would not fit the card.
const DEFAULT_CONTEXT: usize = 8192;
const MAX_CONTEXT: usize = 1 << 24;
const MAX_SEQUENCES: usize = 4096;
const MAX_THREADS: usize = 1024;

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
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Stage::Quantizing => "quantising",
            Stage::LoadingWeights => "loading weights",
            Stage::CompilingKernels => "compiling kernels",
        })
    }
}

/// How far a stage of loading has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    pub stage: Stage,
    pub done: u64,
    pub total: u64,
}

/// Settings for [`Model::load_with`](crate::Model::load_with), which checks them.
#[derive(Clone, Default)]
#[must_use]
pub struct LoadOptions {
    pub(crate) device: Device,
    pub(crate) vram_limit: Option<u64>,
    quantize: Option<Format>,
    pub(crate) cpu_oracle: bool,
    threads: Option<usize>,
    context: Option<usize>,
    sequences: Option<usize>,
    progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
}

impl LoadOptions {
    /// The defaults, which each setter names.
    pub fn new() -> Self {
        Self::default()
    }

    /// Where the model runs. The default is [`Device::Auto`].
    pub fn device(mut self, device: Device) -> Self {
        self.device = device;
        self
    }

    /// The threads of the CPU backend, up to 1,024. The default is one per physical core.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// The most tokens in one session. The default is the model's trained context, capped at 8,192.
    pub fn context(mut self, tokens: usize) -> Self {
        self.context = Some(tokens);
        self
    }

    /// How many full contexts the KV cache holds, up to 4,096. The default is 1. Any number of sessions
    /// may share the cache, each taking what its tokens need.
    pub fn sequences(mut self, sequences: usize) -> Self {
        self.sequences = Some(sequences);
        self
    }

    /// The most bytes to allocate on the card, apart from the driver's context. The default is what is free.
    pub fn vram_limit(mut self, bytes: u64) -> Self {
        self.vram_limit = Some(bytes);
        self
    }

    /// Quantises the model's F32, F16 and BF16 matrices while loading. [`Format::Q8_0`] is supported.
    /// A matrix whose rows do not divide into blocks is left as it is.
    pub fn quantize(mut self, format: Format) -> Self {
        self.quantize = Some(format);
        self
    }

    /// Makes the CPU the yardstick for other devices: it keeps activations in f32 and reads weights
    /// through the plain scalar decoders, at some cost in speed. Off by default.
    pub fn cpu_oracle(mut self, enabled: bool) -> Self {
        self.cpu_oracle = enabled;
        self
    }

    /// Calls `callback` as loading advances, on the thread that loads.
    pub fn progress(mut self, callback: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.progress = Some(Arc::new(callback));
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
        for (name, value, most) in [
            ("the context", self.context, MAX_CONTEXT),
            ("the number of sequences", self.sequences, MAX_SEQUENCES),
            ("the number of threads", self.threads, MAX_THREADS),
        ] {
            let value = value.unwrap_or(1);
            require((1..=most).contains(&value), || format!("{name} must be from 1 to {most}, not {value}"))?;
        }
        let format = self.quantize.unwrap_or(Format::Q8_0);
        require(format == Format::Q8_0, || format!("cannot quantise to {format} while loading, only to Q8_0"))
    }

    pub(crate) fn report(&self, progress: Progress) {
        if let Some(callback) = &self.progress {
            callback(progress);
        }
    }

    pub(crate) fn context_for(&self, graph: &Graph) -> usize {
        self.context.unwrap_or(graph.trained_context.min(DEFAULT_CONTEXT))
    }

    pub(crate) fn pages_for(&self, graph: &Graph) -> usize {
        self.context_for(graph).div_ceil(PAGE) * self.sequences.unwrap_or(1)
    }

    /// The format to quantise `weight` to, if it holds floats and its rows divide into blocks.
    pub(crate) fn new_format(&self, weight: &Tensor) -> Option<Format> {
        let fits = |format: &Format| weight.cols().is_multiple_of(format.block_weights());
        self.quantize.filter(|format| !weight.format().is_quantized() && fits(format))
    }

    pub(crate) fn thread_count(&self) -> usize {
        let from_environment =
            || env::HOST_THREADS.parse::<NonZero<usize>>().map(|count| count.get().min(MAX_THREADS));
        // The second count honours the affinity mask and a container's quota.
        self.threads
            .or_else(from_environment)
            .unwrap_or_else(|| num_cpus::get_physical().min(num_cpus::get()))
    }
}

impl fmt::Debug for LoadOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadOptions")
            .field("device", &self.device)
            .field("threads", &self.threads)
            .field("context", &self.context)
            .field("sequences", &self.sequences)
            .field("vram_limit", &self.vram_limit)
            .field("quantize", &self.quantize)
            .field("cpu_oracle", &self.cpu_oracle)
            .finish_non_exhaustive()
    }
}
