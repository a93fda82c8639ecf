//! Finds the bytes of the kernels' KV pages and state slots that a sequence does not need.

use std::sync::Arc;

use super::states::scrub_state;
use crate::backend::Held;
use crate::backend::layout::{Scrub, scrub_page};
use crate::graph::{Graph, KvType};

pub(super) fn scrubber(graph: &Graph) -> Scrub {
    // The files of `kernels/attention/kv/` are the other side. Q8_0 has all its codes, and then its scales.
    let arrays = |size: usize| match graph.kv_type {
        KvType::Q8_0 => vec![size, graph.kv_type.bytes(size) - size],
        plain => vec![plain.bytes(size)],
    };
    let pitches =
        Vec::from_iter(graph.kv_layers.iter().flat_map(|heads| arrays(heads.size).repeat(2 * heads.kv)));
    let shapes = graph.state_layers.clone();
    Arc::new(move |held, length, bytes| match held {
        Held::Page(_) => scrub_page(bytes, &pitches, length),
        Held::Slot(_) => scrub_state(bytes, &shapes, length),
    })
}
