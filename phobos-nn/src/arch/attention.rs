//! The attention branch of a layer.

use std::sync::Arc;

use super::{Network, Source, rope};
use crate::Result;
use crate::graph::{Heads, NodeId, Pairing, Rope};

/// What all of a model's attention layers have in common.
pub(super) struct Attention {
    heads: Heads,
    rope: Arc<Rope>,
    normed: bool,
    gated: bool,
}

impl Attention {
    pub fn new(source: &Source, pairing: Pairing) -> Result<Attention> {
        let heads = source.heads()?;
        Ok(Attention { heads, rope: rope::read(source, heads.size, pairing)?, normed: false, gated: false })
    }

    /// Each query and key head is normed before it turns.
    pub fn normed(self) -> Attention {
        Attention { normed: true, ..self }
    }

    /// Each query head is followed by as many values that gate its result.
    pub fn gated(self) -> Attention {
        Attention { gated: true, ..self }
    }

    pub fn apply(&self, net: &mut Network, input: NodeId) -> Result<NodeId> {
        let Heads { size, .. } = self.heads;
        let queries = self.heads.query_width() * if self.gated { 2 } else { 1 };
        let kv = self.heads.kv_width();
        let [query, key, value] =
            net.fusable(input, "attn_qkv", [("attn_q", queries), ("attn_k", kv), ("attn_v", kv)])?;
        let (query, gate) = if self.gated {
            let [query, gate] = query.split([size, size]);
            (query, Some(gate))
        } else {
            (query, None)
        };

        let [mut query, mut key, value] = [query, key, value].map(|linear| net.apply(input, linear));
        let gate = gate.map(|linear| net.apply(input, linear));
        if self.normed {
            query = net.norm_runs(query, "attn_q_norm", size)?;
            key = net.norm_runs(key, "attn_k_norm", size)?;
        }
        let [query, key] = [query, key].map(|heads| net.graph.rope(heads, &self.rope));
        let attended = net.graph.attention(query, key, value, self.heads);
        let attended = gate.map_or(attended, |gate| net.graph.sigmoid_gate(attended, gate));
        net.project(attended, "attn_output", net.width)
    }
}
