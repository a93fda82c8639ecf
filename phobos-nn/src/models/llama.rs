//! The `llama` architecture: Llama 2 and 3, SmolLM2, MiniCPM5 and their kin.

use super::Source;
use crate::Result;
use crate::graph::{Graph, NodeId, Pairing, SegmentKind};

pub(super) fn build(source: &Source) -> Result<Graph> {
    source.refuse_unless_zero("expert_count")?;
    let width = source.size("embedding_length")?;
    let hidden = source.size("feed_forward_length")?;
    let epsilon = source.positive("attention.layer_norm_rms_epsilon")?;
    let heads = source.heads(width)?;
    // The converter has permuted the rows of Q and K so that pairs are adjacent.
    let rope = source.rope(heads.size, Pairing::Adjacent)?;

    let mut graph = Graph { trained_context: source.size("context_length")?, ..Graph::default() };
    let g = &mut graph;
    let vocab_size = source.vocab_size()?;
    let embedding = g.weight(source.matrix("token_embd", width, vocab_size)?);
    let mut stream = g.embed(embedding);
    g.end_segment(SegmentKind::Embedding);

    for layer in 0..source.layers()? {
        let norm = |g: &mut Graph, input: NodeId, name: &str| -> Result<NodeId> {
            Ok(g.rms_norm(input, source.vector(&format!("blk.{layer}.{name}"), width)?, epsilon))
        };
        let project = |g: &mut Graph, input: NodeId, name: &str, outputs: usize| -> Result<NodeId> {
            let weight = g.weight(source.matrix(&format!("blk.{layer}.{name}"), g[input].width, outputs)?);
            Ok(g.matmul(input, weight))
        };

        let normed = norm(g, stream, "attn_norm")?;
        let query = project(g, normed, "attn_q", heads.query_width())?;
        let key = project(g, normed, "attn_k", heads.kv_width())?;
        let value = project(g, normed, "attn_v", heads.kv_width())?;
        let (query, key) = (g.rope(query, &rope), g.rope(key, &rope));
        let attended = g.attention(query, key, value, heads);
        let update = project(g, attended, "attn_output", width)?;
        stream = g.add(stream, update);

        let normed = norm(g, stream, "ffn_norm")?;
        let gate = project(g, normed, "ffn_gate", hidden)?;
        let up = project(g, normed, "ffn_up", hidden)?;
        let activated = g.swiglu(gate, up);
        let update = project(g, activated, "ffn_down", width)?;
        stream = g.add(stream, update);
        g.end_segment(SegmentKind::Layer(layer));
    }

    let wanted = g.select(stream);
    let normed = g.rms_norm(wanted, source.vector("output_norm", width)?, epsilon);
    let head =
        if source.has("output") { g.weight(source.matrix("output", width, vocab_size)?) } else { embedding };
    g.matmul(normed, head);
    g.end_segment(SegmentKind::Head);
    Ok(graph)
}
