//! Attention, with the projection that feeds it and the KV cache.

use std::f64::consts::TAU;

use super::Stage;
use super::projection::{Epilogue, MIXER_OUTPUT, Prologue, WIDE};
use crate::Result;
use crate::backend::gpu::calls::{Arguments, Buffer, Calls, Grid, Place};
use crate::backend::gpu::kernels::Variant;
use crate::backend::gpu::metadata::Shape;
use crate::backend::gpu::parts::Pairs;
use crate::backend::gpu::plan::{Fuser, unfusable};
use crate::backend::kernel_constants::attention::{MAX_PACKED_HEADS, MAX_SPLITS};
use crate::backend::kernel_constants::quant::STRIP;
use crate::backend::{PAGE, STEADY_ROWS};
use crate::graph::{Graph, Heads, KvType, NodeId, Op, Pairing, Rope};

const MAX_HEAD_SIZE: usize = 256;
/// Of a long context, in split-KV decode.
const MIN_SPLITS: usize = 2;
/// Among many rows, a split has at least this many rounds for each task that an SM gets without splitting.
const ROUNDS_PER_WAVE: usize = 8;

struct Attention {
    layer: usize,
    heads: Heads,
    /// The settings of `attention/layer.ph`, and its record `Qkv`.
    settings: Variant,
    qkv: Arguments,
}

/// A product, and what follows it on the way to attention.
struct Operand<'a> {
    product: NodeId,
    bias: Option<&'a [f32]>,
    /// The gain and epsilon of each head's norm.
    norm: Option<(&'a [f32], f32)>,
    rope: Option<&'a Rope>,
}

impl Operand<'_> {
    fn of(graph: &Graph, node: NodeId) -> Operand<'_> {
        let (node, rope) = match &graph[node].op {
            Op::Rope { input, rope } => (*input, Some(&**rope)),
            _ => (node, None),
        };
        let (node, norm) = match &graph[node].op {
            Op::RmsNorm { input, gain, epsilon } => (*input, Some((&**gain, *epsilon))),
            _ => (node, None),
        };
        let (product, bias) = match &graph[node].op {
            Op::Bias { input, bias } => (*input, Some(&**bias)),
            _ => (node, None),
        };
        Operand { product, bias, norm, rope }
    }
}

/// `node` is an attention, or one under a sigmoid gate.
pub(in crate::backend::gpu) fn fuse(fuser: &mut Fuser, node: NodeId) -> Result<Prologue> {
    let graph = fuser.graph;
    let (node, gate) = match graph[node].op {
        Op::SigmoidGate { input, gate } if graph[gate].width == graph[input].width => (input, Some(gate)),
        _ => (node, None),
    };
    let Op::Attention { query, key, value, layer, heads } = graph[node].op else {
        return unfusable("this model's attention");
    };
    if graph.kv_type == KvType::F32 {
        return unfusable("with an F32 KV cache");
    }
    if !heads.size.is_multiple_of(STRIP) || heads.size > MAX_HEAD_SIZE {
        return unfusable(format!(
            "heads of {}: they take multiples of {STRIP} up to {MAX_HEAD_SIZE}",
            heads.size
        ));
    }
    let [query, key, value] = [query, key, value].map(|node| Operand::of(graph, node));
    let Some(rope) = query.rope.filter(|_| query.rope == key.rope && value.rope.is_none()) else {
        return unfusable("this model's RoPE");
    };
    let norms = match (query.norm, key.norm, value.norm) {
        (None, None, None) => None,
        (Some((queries, epsilon)), Some((keys, other)), None)
            if epsilon == other && [queries.len(), keys.len()] == [heads.size; 2] =>
        {
            Some(([queries, keys].concat(), epsilon))
        }
        _ => return unfusable("this model's norms of heads"),
    };

    // The kernels' RoPE pairs neighbours. A score is the same in any order of dimensions that Q and K share.
    let pairs =
        (rope.pairing == Pairing::Split).then(|| Pairs { period: heads.size, count: rope.rotated() / 2 });
    let mut operands = vec![(query.product, query.bias, pairs)];
    operands.extend(gate.map(|gate| (gate, None, None)));
    operands.extend([(key.product, key.bias, pairs), (value.product, value.bias, None)]);
    let (input, mut pieces) =
        fuser.products(&operands.iter().map(|operand| operand.0).collect::<Vec<_>>())?;
    let mut biases = Vec::new();
    for (piece, &(product, bias, pairs)) in pieces.iter_mut().zip(&operands) {
        piece.pairs = pairs;
        biases.extend(bias.map_or_else(|| vec![0.0; graph[product].width], |bias| reordered(bias, pairs)));
    }
    let (input, stack) = (fuser.input(input)?, fuser.stack(pieces)?);

    let biased = operands.iter().any(|(_, bias, _)| bias.is_some());
    let settings = (Variant::of("").set("HEADS", heads.query).set("KV_HEADS", heads.kv))
        .set("HEAD_DIM", heads.size)
        .set_file("KV", &format!("attention/kv/{}", graph.kv_type.format().name().to_ascii_lowercase()))
        .set("ROTARY_DIM", rope.rotated())
        .set("BIASED", biased)
        .set("HEAD_NORMS", norms.is_some())
        .set("HEAD_GATES", gate.is_some());
    let mut qkv = (Arguments::new().tensor("qkv.vectors", WIDE.rows(stack.outputs())))
        .tensor("qkv.inv_freq", fuser.constant(&inv_freq(rope)))
        .scalar("qkv.magnitude", rope.magnitude)
        .scalar("qkv.epsilon", norms.as_ref().map_or(0.0, |norms| norms.1));
    if biased {
        qkv = qkv.tensor("qkv.biases", fuser.constant(&biases));
    }
    if let Some((gains, _)) = &norms {
        qkv = qkv.tensor("qkv.gains", fuser.constant(&reordered(gains, pairs)));
    }

    let epilogue = Epilogue::store(WIDE, &stack);
    fuser.project("qkv", input, stack, epilogue);
    fuser.push(Attention { layer, heads, settings, qkv });
    Ok(Prologue::plain(MIXER_OUTPUT, heads.query_width()))
}

/// The size of a page in each layer of the cache.
pub(in crate::backend::gpu) fn page_bytes(graph: &Graph) -> Vec<usize> {
    graph.kv_layers.iter().map(|heads| graph.kv_type.bytes(2 * PAGE * heads.kv_width())).collect()
}

fn reordered(values: &[f32], pairs: Option<Pairs>) -> Vec<f32> {
    (0..values.len()).map(|place| values[pairs.map_or(place, |pairs| pairs.source(place))]).collect()
}

/// RoPE's frequency of each pair of a head, in 2^-64 of a revolution per position.
fn inv_freq(rope: &Rope) -> Vec<u64> {
    let revolutions =
        rope.inverse_frequencies.iter().map(|&radians| (f64::from(radians) / TAU).rem_euclid(1.0));
    let inv_freq = revolutions.map(|revolutions| (revolutions * 2f64.powi(64)) as u64);
    inv_freq.chain(std::iter::repeat(0)).take(rope.head_size / 2).collect()
}

impl Attention {
    fn variant(&self, file: &'static str) -> Variant {
        let mut variant = self.settings.clone();
        variant.file = file;
        variant
    }

    fn arguments(&self) -> Arguments {
        self.qkv.clone().tensor("cache", Place::Cache(self.layer))
    }

    fn output(&self) -> Place {
        MIXER_OUTPUT.rows(self.heads.query_width())
    }

    fn decode(&self, calls: &mut Calls) {
        let (heads, rows, multiprocessors) = (self.heads, calls.shape.decode_rows, calls.multiprocessors);
        let head_packs = heads.kv * heads.group().div_ceil(MAX_PACKED_HEADS);
        // A row's bits depend on how it is split, so a few rows are each split as if alone. Many rows fill
        // the card between them, and split only a context that is long.
        let (max_splits, min_rounds) = match rows {
            ..=STEADY_ROWS => (MAX_SPLITS, 1),
            _ => (MAX_SPLITS / 4, (ROUNDS_PER_WAVE * rows * head_packs).div_ceil(multiprocessors)),
        };
        let splits = (multiprocessors / head_packs).clamp(MIN_SPLITS, max_splits);
        let result_bytes = heads.query_width() * size_of::<half::f16>();
        let arguments = (self.arguments().extent("SPLITS", splits).scalar("min_rounds", min_rounds as i32))
            .tensor("split_results", Place::Rows(Buffer("attention results"), splits * result_bytes))
            .tensor("split_lse", Buffer("attention lse").rows(splits * heads.query))
            .tensor("arrived", Buffer("attention arrivals").rows(heads.query))
            .tensor("output", self.output());
        // A single row leaves half of each SM to the stages beside it.
        let grid = Grid::Resident(multiprocessors * rows.min(2));
        calls.call("attend", self.variant("attention/decode"), rows, arguments, grid);
    }

    fn prefill(&self, calls: &mut Calls) {
        let Shape { rows, decode_rows, .. } = calls.shape;
        let queries = Place::Rows(Buffer("queries"), self.heads.query_width() * size_of::<half::f16>());
        let arguments = self.arguments().tensor("queries", queries).scalar("first_row", decode_rows as i32);
        let grid = Grid::Blocks([rows - decode_rows, 1]);
        calls.call("attend", self.variant("attention/prepare"), rows, arguments.clone(), grid);
        let arguments = arguments.tensor("output", self.output());
        // Blocks that get no Q tile leave at once.
        calls.call("attend", self.variant("attention/prefill"), rows, arguments, Grid::Resident(usize::MAX));
    }
}

impl Stage for Attention {
    fn call(&self, calls: &mut Calls) {
        if calls.shape.decode_rows > 0 {
            self.decode(calls);
        }
        if calls.shape.decode_rows < calls.shape.rows {
            self.prefill(calls);
        }
    }
}
