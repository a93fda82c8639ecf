//! Quantising while loading.

use std::collections::BTreeMap;

use phobos_gguf::Tensor;

use crate::graph::Graph;
use crate::{Format, LoadOptions, Progress, Result, Stage};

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
        options.backend.report(Progress { stage: Stage::Quantizing, done, total })?;
    }
    Ok(())
}
