//! The backend that runs a graph as Phobos kernels, on a card or in the simulator.

use crate::backend::Backend;
use crate::graph::Graph;
use crate::{Error, LoadOptions, Progress, Result};

/// Readies `graph`, with `pages` KV pages, on `options.device`: a card or the simulator, never `Auto`.
///
/// [`Error::DeviceUnavailable`] is the one error after which `Auto` goes on to the CPU.
pub(crate) fn open(
    _graph: &Graph,
    _options: &LoadOptions,
    _pages: usize,
    _progress: &dyn Fn(Progress),
) -> Result<Box<dyn Backend>> {
    Err(Error::DeviceUnavailable("this build has no GPU backend".into()))
}
