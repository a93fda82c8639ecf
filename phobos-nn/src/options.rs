//! How a model is loaded.

use std::fmt;
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use phobos_codegen::Compiler;
use phobos_gguf::Tensor;
use phobos_ir::env;
use phobos_ir::sim::Simulator;

use crate::backend::PAGE;
use crate::error::require;
use crate::gpu::Form;
use crate::graph::{Graph, KvType};
use crate::guest::Manners;
use crate::{Device, Error, Format, Result};

/// Many models are trained on a context whose KV cache would not fit the card.
const DEFAULT_CONTEXT: usize = 8192;
const DEFAULT_SNAPSHOT_BYTES: u64 = 512 << 20;
/// A context's pages are of no use to a later prompt without these: at its prompt's end, and at its reply's.
const SNAPSHOTS_PER_CONTEXT: u64 = 2;
const MAX_CONTEXT: usize = 1 << 24;
const MAX_SEQUENCES: usize = 4096;
const MAX_THREADS: usize = 1024;

pub(crate) type RouterWatch = Arc<dyn Fn(usize, f32) + Send + Sync>;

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
pub struct LoadCanceller(Arc<AtomicBool>);

impl LoadCanceller {
    /// One that has not cancelled, for [`LoadOptions::cancelled_by`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Ends every load that has this canceller, now or later, with [`Error::Cancelled`]. This returns at once. A
    /// load returns when it has finished its present kernels or weights, and has freed all that it took.
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Settings for [`Model::load_with`](crate::Model::load_with), which checks them.
#[derive(Clone, Default)]
#[must_use]
pub struct LoadOptions {
    pub(crate) device: Device,
    pub(crate) vram_limit: Option<u64>,
    pub(crate) forbids_offload: bool,
    pub(crate) cpu_layers: Option<usize>,
    pub(crate) expert_cache: Option<u64>,
    pub(crate) fixed_placement: bool,
    quantize: Option<Format>,
    kv_type: Option<Format>,
    pub(crate) cpu_oracle: bool,
    pub(crate) router_watch: Option<RouterWatch>,
    pub(crate) simulator: Option<Simulator>,
    pub(crate) form: Form,
    threads: Option<usize>,
    context: Option<usize>,
    sequences: Option<usize>,
    pub(crate) cache_share: Option<f32>,
    snapshot_limit: Option<u64>,
    pub(crate) shares_prefixes: bool,
    progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
    canceller: LoadCanceller,
    kernel_cache: Option<PathBuf>,
    keeps_cache_unchanged: bool,
    pub(crate) manners: Manners,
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

    /// The threads of the CPU, for all of a model or for what is offloaded, up to 1,024. The default is one per physical core.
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

    /// Sizes the KV cache by the memory that is free once the weights and the working buffers have theirs, within
    /// any [`vram_limit`](Self::vram_limit). It takes this share of that, above 0 and up to 1, but holds at least one
    /// context and at most [`sequences`](Self::sequences). A hybrid model's share also covers a recurrent state and
    /// two snapshots for each context, and a model that is [offloaded](Self::offload) gets one context. By default
    /// the cache holds exactly `sequences` contexts.
    pub fn cache_share(mut self, share: f32) -> Self {
        self.cache_share = Some(share);
        self
    }

    /// The most bytes to allocate on the card, apart from the driver's context. The default is what is free, less
    /// 512 MiB for the driver's graphs and for other programs.
    pub fn vram_limit(mut self, bytes: u64) -> Self {
        self.vram_limit = Some(bytes);
        self
    }

    /// The most bytes of the device's memory to spend on snapshots of recurrent state, from which a session
    /// goes on when an earlier turn changes. They are allocated as they are taken. The default is 512 MiB,
    /// or room for two for each context that the KV cache holds if that is more.
    pub fn snapshot_limit(mut self, bytes: u64) -> Self {
        self.snapshot_limit = Some(bytes);
        self
    }

    /// Has each new prompt start from the longest prefix that any of the model's sessions has read, and keeps
    /// what a dropped session has read until the room is needed. Off by default, since
    /// [`Usage::cached_tokens`](crate::Usage::cached_tokens) then tells one user how another's prompt began.
    pub fn share_prefixes(mut self, enabled: bool) -> Self {
        self.shares_prefixes = enabled;
        self
    }

    /// Quantises the model's F32, F16 and BF16 matrices while loading. [`Format::Q8_0`] is supported.
    /// A matrix whose rows do not divide into blocks is left as it is.
    pub fn quantize(mut self, format: Format) -> Self {
        self.quantize = Some(format);
        self
    }

    /// How keys and values are cached: the default, [`Format::F16`], or [`Format::Q8_0`], which takes 53% of
    /// the memory and needs heads that are a multiple of 32. The CPU also has [`Format::F32`].
    pub fn kv_type(mut self, format: Format) -> Self {
        self.kv_type = Some(format);
        self
    }

    /// Makes the CPU the yardstick for other devices: it keeps activations in f32 and reads weights
    /// through the plain scalar decoders, at some cost in speed. Off by default.
    pub fn cpu_oracle(mut self, enabled: bool) -> Self {
        self.cpu_oracle = enabled;
        self
    }

    /// For each token that the CPU routes, in each layer, calls `callback` with its position and with how far
    /// the last chosen expert's score is above the next. Near a tie, two right answers can differ.
    #[doc(hidden)]
    pub fn watch_routers(mut self, callback: impl Fn(usize, f32) + Send + Sync + 'static) -> Self {
        self.router_watch = Some(Arc::new(callback));
        self
    }

    /// Runs on this simulator, which a test has set up or wants to watch.
    #[doc(hidden)]
    pub fn simulator(mut self, simulator: Simulator) -> Self {
        self.device =
            Device::Simulator { chip: phobos_ir::device::Device::info(&simulator).chip.to_string() };
        self.simulator = Some(simulator);
        self
    }

    /// Calls `callback` as loading advances, on the thread that loads.
    pub fn progress(mut self, callback: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.progress = Some(Arc::new(callback));
        self
    }

    /// Lets `canceller` stop the load.
    pub fn cancelled_by(mut self, canceller: &LoadCanceller) -> Self {
        self.canceller = canceller.clone();
        self
    }

    /// The one folder in which compiled kernels are looked for and kept. An empty path means none. By default
    /// they are looked for in the packs beside the program and the library, and kept in `~/.phobos/kernel-cache`.
    pub fn kernel_cache(mut self, folder: impl Into<PathBuf>) -> Self {
        self.kernel_cache = Some(folder.into());
        self
    }

    /// Whether kernels that had to be compiled are kept, as they are by default. If not, loading writes no file.
    /// NVIDIA's driver has a cache of its own, which the variable `CUDA_CACHE_DISABLE` turns off.
    pub fn kernel_cache_writes(mut self, enabled: bool) -> Self {
        self.keeps_cache_unchanged = !enabled;
        self
    }

    pub(crate) fn compiler(&self) -> Compiler {
        let compiler = Compiler::new().cancelled_by(self.canceller.0.clone());
        let compiler = self.kernel_cache.iter().fold(compiler, Compiler::cache_dir);
        if self.keeps_cache_unchanged { compiler.read_only() } else { compiler }
    }

    /// Without what was lent for the length of one load.
    pub(crate) fn lasting(&self) -> Self {
        Self { progress: None, canceller: LoadCanceller::new(), ..self.clone() }
    }

    pub(crate) fn form(self, form: Form) -> Self {
        Self { form, ..self }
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
        let share = self.cache_share.unwrap_or(1.0);
        require(share > 0.0 && share <= 1.0, || {
            format!("the cache's share must be above 0 and at most 1, not {share}")
        })?;
        let format = self.quantize.unwrap_or(Format::Q8_0);
        require(format == Format::Q8_0, || format!("cannot quantise to {format} while loading, only to Q8_0"))
    }

    /// Fails if the load is cancelled.
    pub(crate) fn report(&self, progress: Progress) -> Result<()> {
        if let Some(callback) = &self.progress {
            callback(progress);
        }
        self.go_on()
    }

    pub(crate) fn go_on(&self) -> Result<()> {
        if self.canceller.0.load(Ordering::Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }

    pub(crate) fn context_for(&self, graph: &Graph) -> usize {
        self.context.unwrap_or(graph.trained_context.min(DEFAULT_CONTEXT))
    }

    pub(crate) fn kv_type_for(&self, graph: &Graph) -> Result<KvType> {
        KvType::new(self.kv_type.unwrap_or(Format::F16), &graph.kv_layers)
    }

    /// The pages that the KV cache must have, however little memory is free.
    pub(crate) fn pages_for(&self, graph: &Graph) -> usize {
        let contexts = if self.cache_share.is_some() { 1 } else { self.sequences.unwrap_or(1) };
        self.context_pages(graph) * contexts
    }

    /// The pages that it takes when `free_bytes` are left for it, and a recurrent state has `state_bytes`.
    pub(crate) fn pages_within(&self, graph: &Graph, free_bytes: u64, state_bytes: u64) -> usize {
        let Some(share) = self.cache_share else { return self.pages_for(graph) };
        let pages = self.context_pages(graph);
        let states = (1 + SNAPSHOTS_PER_CONTEXT) as f64 * state_bytes as f64;
        let contexts = f64::from(share) * free_bytes as f64 / (graph.kv_bytes(pages * PAGE) as f64 + states);
        ((contexts * pages as f64) as usize).clamp(pages, pages * self.sequences.unwrap_or(1))
    }

    fn context_pages(&self, graph: &Graph) -> usize {
        self.context_for(graph).div_ceil(PAGE)
    }

    /// For a KV cache of `pages`.
    pub(crate) fn snapshots_for(&self, graph: &Graph, pages: usize) -> usize {
        let wanted = SNAPSHOTS_PER_CONTEXT * pages.div_ceil(self.context_pages(graph)) as u64;
        let default = DEFAULT_SNAPSHOT_BYTES.max(wanted.saturating_mul(graph.state_bytes()));
        let limit = self.snapshot_limit.unwrap_or(default);
        limit.checked_div(graph.state_bytes()).unwrap_or(0) as usize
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
            .field("cache_share", &self.cache_share)
            .field("snapshot_limit", &self.snapshot_limit)
            .field("shares_prefixes", &self.shares_prefixes)
            .field("vram_limit", &self.vram_limit)
            .field("offload", &!self.forbids_offload)
            .field("cpu_layers", &self.cpu_layers)
            .field("expert_cache", &self.expert_cache)
            .field("fixed_placement", &self.fixed_placement)
            .field("quantize", &self.quantize)
            .field("kv_type", &self.kv_type)
            .field("cpu_oracle", &self.cpu_oracle)
            .field("kernel_cache", &self.kernel_cache)
            .field("manners", &self.manners)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use phobos_gguf::ModelFile;
    use phobos_testkit::tiny::Tiny;

    use super::*;
    use crate::models;

    #[test]
    fn kernels_are_kept_in_the_chosen_folder_or_nowhere() {
        let folder = |options: LoadOptions| options.compiler().cache_folder().map(PathBuf::from);
        let chosen = || LoadOptions::new().kernel_cache("kernels");
        assert_eq!(folder(chosen()), Some("kernels".into()));
        assert_eq!(folder(chosen().kernel_cache_writes(false)), None);
        assert_eq!(folder(LoadOptions::new().kernel_cache_writes(false)), None);
    }

    #[test]
    fn every_context_may_keep_its_snapshots_unless_a_limit_is_set() {
        let hybrid = Tiny { layers: 4, attention_interval: 4, ..Tiny::of("qwen35") };
        let graph = models::build(&ModelFile::open(hybrid.save()).unwrap(), &LoadOptions::new()).unwrap();
        let many = LoadOptions::new().sequences(MAX_SEQUENCES);
        let pages = many.pages_for(&graph);
        assert_eq!(many.snapshots_for(&graph, 1) as u64, (512 << 20) / graph.state_bytes());
        assert_eq!(many.snapshots_for(&graph, pages), 2 * MAX_SEQUENCES);
        assert_eq!(many.snapshot_limit(3 * graph.state_bytes()).snapshots_for(&graph, pages), 3);
    }
}
