//! Attention, with the projection that feeds it and the KV cache.

use std::f64::consts::TAU;

use super::Stage;
use super::projection::{Input, MIXED, Output, WIDE};
use crate::Result;
use crate::backend::{PAGE, STEADY_ROWS};
use crate::gpu::brief::Shape;
use crate::gpu::calls::{Arguments, Buffer, Calls, Grid, Place};
use crate::gpu::kernels::Variant;
use crate::gpu::parts::{Pairs, STRIP};
use crate::gpu::plan::{Fuser, unfusable};
use crate::graph::{Graph, Heads, KvType, NodeId, Op, Pairing, Rope};

const MAX_HEAD_SIZE: usize = 256;
/// The most query heads in a task of `attend_decode.ph`.
const DECODE_CREW: usize = 8;
/// The limits on the number of tasks that a long context is split into.
const FEWEST_SPLITS: usize = 2;
const MOST_SPLITS: usize = 32;
/// Among many rows, a split has at least this many rounds for each task that an SM gets without splitting.
const ROUNDS_PER_WAVE: usize = 8;

struct Attention {
    layer: usize,
    heads: Heads,
    /// The settings of `attention/heads.ph`, and its record `Projection`.
    settings: Variant,
    projection: Arguments,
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
pub(in crate::gpu) fn fuse(fuser: &mut Fuser, node: NodeId) -> Result<Input> {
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
        return unfusable("this model's rotation");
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

    // The kernels turn neighbours. A score is the same in any order of dimensions that both sides share.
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
        .set("HEAD", heads.size)
        .set("KV", format!("attention/kv/{}.ph", graph.kv_type.format().name().to_ascii_lowercase()))
        .set("ROTATED", rope.rotated())
        .set("BIASED", biased)
        .set("HEAD_NORMS", norms.is_some())
        .set("HEAD_GATES", gate.is_some());
    let mut projection = (Arguments::new().tensor("projection.vectors", WIDE.rows(stack.outputs())))
        .tensor("projection.rates", fuser.constant(&rates(rope)))
        .scalar("projection.magnitude", rope.magnitude)
        .scalar("projection.epsilon", norms.as_ref().map_or(0.0, |norms| norms.1));
    if biased {
        projection = projection.tensor("projection.biases", fuser.constant(&biases));
    }
    if let Some((gains, _)) = &norms {
        projection = projection.tensor("projection.gains", fuser.constant(&reordered(gains, pairs)));
    }

    let output = Output::store(WIDE, &stack);
    fuser.project("qkv", input, stack, output);
    fuser.push(Attention { layer, heads, settings, projection });
    Ok(Input::plain(MIXED, heads.query_width()))
}

/// The size of a page in each layer of the cache.
pub(in crate::gpu) fn page_bytes(graph: &Graph) -> Vec<usize> {
    graph.kv_layers.iter().map(|heads| graph.kv_type.bytes(2 * PAGE * heads.kv_width())).collect()
}

fn reordered(values: &[f32], pairs: Option<Pairs>) -> Vec<f32> {
    (0..values.len()).map(|place| values[pairs.map_or(place, |pairs| pairs.source(place))]).collect()
}

/// How far each pair of a head turns with each position, in 2^-64 of a turn.
fn rates(rope: &Rope) -> Vec<u64> {
    let turns = rope.inverse_frequencies.iter().map(|&radians| (f64::from(radians) / TAU).rem_euclid(1.0));
    let rates = turns.map(|turns| (turns * 2f64.powi(64)) as u64);
    rates.chain(std::iter::repeat(0)).take(rope.head_size / 2).collect()
}

impl Attention {
    fn variant(&self, file: &'static str) -> Variant {
        let mut variant = self.settings.clone();
        variant.file = file;
        variant
    }

    fn arguments(&self) -> Arguments {
        (self.projection.clone().tensor("cache", Place::Cache(self.layer)))
            .tensor("attended", MIXED.rows(self.heads.query_width()))
    }

    fn step(&self, calls: &mut Calls) {
        let (heads, rows, multiprocessors) = (self.heads, calls.shape.stepped, calls.multiprocessors);
        let crews = heads.kv * heads.group().div_ceil(DECODE_CREW);
        // A row's bits depend on how it is split, so a few rows are each split as if alone. Many rows fill
        // the card between them, and split only a context that is long.
        let (most_splits, least_rounds) = match rows {
            ..=STEADY_ROWS => (MOST_SPLITS, 1),
            _ => (MOST_SPLITS / 4, (ROUNDS_PER_WAVE * rows * crews).div_ceil(multiprocessors)),
        };
        let splits = (multiprocessors / crews).clamp(FEWEST_SPLITS, most_splits);
        let result_bytes = heads.query_width() * size_of::<half::f16>();
        let arguments =
            (self.arguments().extent("SPLITS", splits).scalar("least_rounds", least_rounds as i32))
                .tensor("split_results", Place::Rows(Buffer("attention results"), splits * result_bytes))
                .tensor("split_levels", Buffer("attention levels").rows(splits * heads.query))
                .tensor("arrived", Buffer("attention arrivals").rows(heads.query));
        // A single row leaves half of each SM to the stages beside it.
        let grid = Grid::Resident(multiprocessors * rows.min(2));
        calls.call("attend", self.variant("attend_decode"), rows, arguments, grid);
    }

    fn prompt(&self, calls: &mut Calls) {
        let Shape { rows, stepped, .. } = calls.shape;
        let queries = Place::Rows(Buffer("queries"), self.heads.query_width() * size_of::<half::f16>());
        let arguments = self.arguments().tensor("queries", queries).scalar("first_row", stepped as i32);
        let grid = Grid::Blocks([rows - stepped, 1]);
        calls.call("attend", self.variant("attend_prepare"), rows, arguments.clone(), grid);
        // Blocks that get no band leave at once.
        calls.call("attend", self.variant("attend_prompt"), rows, arguments, Grid::Resident(usize::MAX));
    }
}

impl Stage for Attention {
    fn call(&self, calls: &mut Calls) {
        if calls.shape.stepped > 0 {
            self.step(calls);
        }
        if calls.shape.stepped < calls.shape.rows {
            self.prompt(calls);
        }
    }
}
