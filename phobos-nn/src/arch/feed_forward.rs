//! The feed-forward branch of a layer. Every kind is made of SwiGLU networks.

use super::network::Linear;
use super::{Network, neutral};
use crate::Result;
use crate::graph::{Experts, NodeId};

/// Takes the normed stream to the branch's update.
pub(super) type FeedForward = fn(&mut Network, NodeId) -> Result<NodeId>;

const MAX_EXPERTS: usize = 1 << 16;

pub(super) fn dense(net: &mut Network, input: NodeId) -> Result<NodeId> {
    separate(net, input, "", net.source.size("feed_forward_length")?)
}

/// `ffn_up` holds `[gate | up]`.
pub(super) fn fused(net: &mut Network, input: NodeId) -> Result<NodeId> {
    let hidden = net.source.size("feed_forward_length")?;
    let inward = net.linear("ffn_up", net.width, 2 * hidden)?.split([hidden; 2]);
    swiglu(net, input, inward, "ffn_down")
}

pub(super) fn routed(net: &mut Network, input: NodeId) -> Result<NodeId> {
    let (source, width) = (net.source, net.width);
    neutral::check(source, neutral::ROUTING)?;
    let count = source.size_up_to("expert_count", MAX_EXPERTS)?;
    let used = source.size_up_to("expert_used_count", count)?;
    let hidden = source.size("expert_feed_forward_length")?;
    let [gate, up] = if net.has("ffn_gate_up_exps") {
        net.matrix("ffn_gate_up_exps", &[width, 2 * hidden, count])?.split([hidden; 2])
    } else {
        let shape = [width, hidden, count];
        [net.matrix("ffn_gate_exps", &shape)?, net.matrix("ffn_up_exps", &shape)?]
    };
    let down = net.matrix("ffn_down_exps", &[hidden, width, count])?;
    let scores = net.project(input, "ffn_gate_inp", count)?;
    let [gate, up, down] = [gate, up, down].map(|matrix| net.graph.weight(matrix));
    Ok(net.graph.experts(input, scores, Experts { gate, up, down, count, used }))
}

/// Adds an expert that every token goes through, with a gate of its own.
pub(super) fn routed_and_shared(net: &mut Network, input: NodeId) -> Result<NodeId> {
    let routed = routed(net, input)?;
    let shared = separate(net, input, "_shexp", net.source.size("expert_shared_feed_forward_length")?)?;
    let gate = net.project(input, "ffn_gate_inp_shexp", 1)?;
    let shared = net.graph.sigmoid_gate(shared, gate);
    Ok(net.graph.add(routed, shared))
}

fn separate(net: &mut Network, input: NodeId, suffix: &str, hidden: usize) -> Result<NodeId> {
    let inward = |role: &str| net.linear(&format!("ffn_{role}{suffix}"), net.width, hidden);
    let inward = [inward("gate")?, inward("up")?];
    swiglu(net, input, inward, &format!("ffn_down{suffix}"))
}

fn swiglu(net: &mut Network, input: NodeId, inward: [Linear; 2], down: &str) -> Result<NodeId> {
    let [gate, up] = inward.map(|linear| net.apply(input, linear));
    let activated = net.graph.swiglu(gate, up);
    net.project(activated, down, net.width)
}
