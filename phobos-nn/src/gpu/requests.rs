//! The kernels of a model, for filling a cache ahead of time.

use std::collections::HashSet;
use std::path::Path;

use phobos_gguf::ModelFile;
use phobos_ir::{Chip, Request};

use super::plan::Plan;
use super::routes;
use crate::error::contain;
use crate::{LoadOptions, Result, models};

/// Every kernel that a model may need on each of `chips`, for `phobos_codegen::Compiler::warm`.
///
/// It touches no device. Of the options only `quantize` matters, and without that no weight is read.
pub fn kernel_requests(
    model: impl AsRef<Path>,
    options: &LoadOptions,
    chips: &[Chip],
) -> Result<Vec<(Request, Chip)>> {
    contain(|| {
        options.check()?;
        let mut graph = models::build(&ModelFile::open(model)?)?;
        models::quantize(&mut graph, options)?;
        let (plan, mut seen) = (Plan::new(&graph)?, HashSet::new());
        let all = chips
            .iter()
            .flat_map(|&chip| routes::variants(&plan, chip).into_iter().map(move |each| (each, chip)));
        Ok(all
            .filter(|job| seen.insert(job.clone()))
            .map(|(variant, chip)| (variant.request(), chip))
            .collect())
    })
}
