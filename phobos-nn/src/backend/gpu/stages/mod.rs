//! The kinds of stage. Each file matches a pattern of the graph, and calls the kernels that run it.

pub(super) mod attention;
pub(super) mod delta_net;
pub(super) mod embed;
pub(super) mod experts;
pub(super) mod feed_forward;
pub(super) mod head;
pub(super) mod projection;
pub(super) mod prologue;
pub(super) mod tiling;
pub(super) mod transform;

use super::calls::Calls;

pub(super) trait Stage: Send {
    /// Adds the stage's calls for a pass of `calls.shape`.
    ///
    /// They may depend on nothing else about the pass, since they are recorded and replayed.
    fn call(&self, calls: &mut Calls);
}
