//! Gated delta nets between layers of gated attention: `qwen35` (Qwen3.5, Qwen3.8, Ternary Bonsai 2) and
//! `qwen35moe` (Qwen3.6).

use super::attention::Attention;
use super::feed_forward::{self, FeedForward};
use super::{Network, Source, delta};
use crate::Result;
use crate::graph::{Graph, Pairing};

pub(super) fn qwen35(source: &Source) -> Result<Graph> {
    build(source, feed_forward::dense)
}

pub(super) fn qwen35moe(source: &Source) -> Result<Graph> {
    build(source, feed_forward::routed_and_shared)
}

fn build(source: &Source, feed_forward: FeedForward) -> Result<Graph> {
    let attention = Attention::new(source, Pairing::Split)?.normed().gated();
    let interval = source.size_or("full_attention_interval", 4)?;
    let recurrent = source.layer_flags("attention.recurrent_layers")?;
    Network::build(source, |net, stream| {
        let layer = net.layer();
        let is_recurrent = recurrent.as_ref().map_or((layer + 1) % interval != 0, |flags| flags[layer]);
        let normed = net.norm(stream, "attn_norm")?;
        let update = if is_recurrent { delta::apply(net, normed)? } else { attention.apply(net, normed)? };
        let stream = net.graph.add(stream, update);

        let normed = net.norm(stream, "post_attention_norm")?;
        let update = feed_forward(net, normed)?;
        Ok(net.graph.add(stream, update))
    })
}
