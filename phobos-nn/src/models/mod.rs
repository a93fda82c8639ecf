//! Architectures. Each is a function from a file to a [`Graph`].

mod attention;
mod basis;
mod delta;
mod feed_forward;
mod glm4;
mod llama;
mod network;
mod neutral;
mod qwen35;
mod rope;
mod source;

use std::collections::BTreeMap;

use phobos_gguf::{ModelFile, Tensor};

use self::network::Network;
use self::source::Source;
use crate::graph::Graph;
use crate::{Format, LoadOptions, Progress, Result, Stage};

type Builder = fn(&Source) -> Result<Graph>;

const ARCHITECTURES: &[(&str, Builder)] = &[
    ("llama", llama::llama),
    ("qwen2", llama::qwen2),
    ("qwen3", llama::qwen3),
    ("qwen3moe", llama::qwen3moe),
    ("qwen35", qwen35::qwen35),
    ("qwen35moe", qwen35::qwen35moe),
    ("glm4", glm4::glm4),
];

/// More than a tensor's nodes and names take.
const BYTES_PER_TENSOR: usize = 2048;

/// The values of `general.architecture` that Phobos runs.
pub fn architectures() -> impl Iterator<Item = &'static str> {
    ARCHITECTURES.iter().map(|(name, _)| *name)
}

/// Builds the file's graph. It checks every shape, and reads no matrix.
pub(crate) fn build(file: &ModelFile, options: &LoadOptions) -> Result<Graph> {
    let architecture = file.architecture()?;
    let Some((_, builder)) = ARCHITECTURES.iter().find(|(name, _)| *name == architecture) else {
        let supported = Vec::from_iter(architectures()).join(", ");
        let cause = format!("the architecture `{architecture}` is not supported (supported: {supported})");
        return Err(file.unsupported(cause).into());
    };
    let _guard = file.watch().guard()?;
    file.check_memory(file.tensors().len() * BYTES_PER_TENSOR)?;
    let source = Source::new(file, architecture);
    let mut graph = builder(&source)?;
    source.refuse_unread()?;
    neutral::check_network(&source)?;
    graph.kv_type = options.kv_type_for(&graph)?;
    Ok(graph)
}

/// Quantises the graph's float matrices, if `options` ask for that.
pub(crate) fn quantize(graph: &mut Graph, options: &LoadOptions) -> Result<()> {
    // The parts of a fused tensor share it, and so share its conversion.
    let mut jobs: BTreeMap<String, (Format, Vec<&mut Tensor>)> = BTreeMap::new();
    for tensor in graph.weights.iter_mut().map(|weight| &mut weight.tensor) {
        if let Some(format) = options.new_format(tensor) {
            jobs.entry(tensor.name().into()).or_insert((format, Vec::new())).1.push(tensor);
        }
    }
    let (mut done, total) = (0, jobs.values().map(|(_, uses)| uses[0].byte_len() as u64).sum());
    for (format, uses) in jobs.into_values() {
        done += uses[0].byte_len() as u64;
        let quantized = uses[0].quantize(format)?;
        uses.into_iter().for_each(|tensor| *tensor = quantized.clone());
        options.report(Progress { stage: Stage::Quantizing, done, total })?;
    }
    Ok(())
}
