//! Architectures. Each is a function from a file to a [`Graph`].

mod llama;
mod source;

use phobos_gguf::ModelFile;

use self::source::Source;
use crate::graph::Graph;
use crate::{LoadOptions, Progress, Result, Stage};

type Builder = fn(&Source) -> Result<Graph>;

const ARCHITECTURES: &[(&str, Builder)] = &[("llama", llama::build)];

/// Builds the file's graph. It checks every shape, and reads no matrix.
pub(crate) fn build(file: &ModelFile) -> Result<Graph> {
    let architecture = file.architecture()?;
    let Some((_, builder)) = ARCHITECTURES.iter().find(|(name, _)| *name == architecture) else {
        let supported = ARCHITECTURES.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
        let cause = format!("the architecture `{architecture}` is not supported (supported: {supported})");
        return Err(file.unsupported(cause).into());
    };
    let source = Source::new(file, architecture);
    let graph = builder(&source)?;
    source.refuse_unread()?;
    Ok(graph)
}

/// Quantises the graph's float matrices, if `options` ask for that.
pub(crate) fn quantize(graph: &mut Graph, options: &LoadOptions) -> Result<()> {
    let mut jobs: Vec<_> =
        graph.weights.iter_mut().filter_map(|weight| Some((options.new_format(weight)?, weight))).collect();
    let (mut done, total) = (0, jobs.iter().map(|(_, weight)| weight.byte_len() as u64).sum());
    for (format, weight) in &mut jobs {
        done += weight.byte_len() as u64;
        **weight = weight.quantize(*format)?;
        options.report(Progress { stage: Stage::Quantizing, done, total });
    }
    Ok(())
}
