//! The kernels of a model, for filling a cache ahead of time.

use std::path::Path;

use phobos_gguf::ModelFile;
use phobos_ir::{Chip, Request};

use super::persistent;
use super::plan::Plan;
use crate::error::contain;
use crate::{LoadOptions, Result, models};

/// Every kernel that a model may need on each of `chips`, for `phobos_codegen::Compiler::warm`.
///
/// It touches no device. Of the options only `kv_type`, `shared_memory_limit` and `quantize` matter, and
/// without the last no weight is read.
pub fn kernel_requests(
    model: impl AsRef<Path>,
    options: &LoadOptions,
    chips: &[Chip],
) -> Result<Vec<(Request, Chip)>> {
    contain(|| {
        options.check()?;
        let file = ModelFile::open(model)?;
        let _guard = file.watch().guard()?;
        let mut graph = models::build(&file, options)?;
        models::quantize(&mut graph, options)?;
        let plan = Plan::new(&graph, false)?;
        // Whether the experts will fit is known only on the card.
        let offloading = Plan::new(&graph, true)?;
        let requests = |&chip| {
            let chip = options.manners.chip(chip);
            let mut variants = plan.variants(chip);
            let more: Vec<_> =
                offloading.variants(chip).into_iter().filter(|it| !variants.contains(it)).collect();
            variants.extend(more);
            let alone = variants.into_iter().map(|variant| variant.request());
            persistent::requests(&plan, chip).into_iter().chain(alone).map(move |request| (request, chip))
        };
        Ok(chips.iter().flat_map(requests).collect())
    })
}
