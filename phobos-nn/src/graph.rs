//! A model as a list of operations on rows of activations, with no word of formats or devices.
//!
//! Every node yields an f32 matrix with one row per row of the batch and [`Node::width`] columns.
//! Nodes come after their inputs, and the last one yields the logits. The builder asserts that widths
//! agree, so a backend need not; files are checked earlier, by `models::Source`.

use std::ops::{Index, Range};
use std::sync::Arc;

use phobos_gguf::Tensor;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct NodeId(usize);

/// A matrix in [`Graph::weights`]. Two ops may share one, as a tied embedding and head do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WeightId(usize);

impl NodeId {
    pub fn index(self) -> usize {
        self.0
    }
}

impl WeightId {
    pub fn index(self) -> usize {
        self.0
    }
}

/// Which two values of a head a rotation mixes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pairing {
    /// `(2i, 2i + 1)`.
    Adjacent,
    /// `(i, i + rotated / 2)`.
    #[allow(dead_code, reason = "the llama architecture pairs adjacent values")]
    Split,
}

/// Rotary position embedding: pair `i` of every head turns by `position * inverse_frequencies[i]`.
#[derive(Debug, PartialEq)]
pub(crate) struct Rope {
    pub head_size: usize,
    pub pairing: Pairing,
    /// One per pair, with any scaling already folded in.
    pub inverse_frequencies: Vec<f32>,
}

impl Rope {
    /// How many leading values of a head turn. The others pass unchanged.
    pub fn rotated(&self) -> usize {
        2 * self.inverse_frequencies.len()
    }
}

/// The shape of one attention layer. Query head `h` reads KV head `h / group()`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Heads {
    pub query: usize,
    pub kv: usize,
    pub size: usize,
}

impl Heads {
    pub fn group(self) -> usize {
        self.query / self.kv
    }

    pub fn query_width(self) -> usize {
        self.query * self.size
    }

    pub fn kv_width(self) -> usize {
        self.kv * self.size
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Op {
    /// The row of `table` that each row's token names.
    Embed {
        table: WeightId,
    },
    /// `input / sqrt(mean(input^2) + epsilon) * gain`.
    RmsNorm {
        input: NodeId,
        gain: Arc<[f32]>,
        epsilon: f32,
    },
    /// The dot product of each input row with every row of `weight`.
    MatMul {
        input: NodeId,
        weight: WeightId,
    },
    Rope {
        input: NodeId,
        rope: Arc<Rope>,
    },
    /// Stores `key` and `value` in KV layer `layer` at each row's position, then attends to the sequence
    /// up to and including that position, with scores scaled by `1 / sqrt(heads.size)`.
    Attention {
        query: NodeId,
        key: NodeId,
        value: NodeId,
        layer: usize,
        heads: Heads,
    },
    /// `silu(gate) * up`.
    SwiGlu {
        gate: NodeId,
        up: NodeId,
    },
    Add {
        left: NodeId,
        right: NodeId,
    },
    /// Keeps the rows in `Batch::wanted`. Every later node has that many rows.
    Select {
        input: NodeId,
    },
}

impl Op {
    pub fn inputs(&self) -> impl Iterator<Item = NodeId> + use<> {
        let inputs = match *self {
            Op::Embed { .. } => [None; 3],
            Op::RmsNorm { input, .. }
            | Op::MatMul { input, .. }
            | Op::Rope { input, .. }
            | Op::Select { input } => [Some(input), None, None],
            Op::SwiGlu { gate: a, up: b } | Op::Add { left: a, right: b } => [Some(a), Some(b), None],
            Op::Attention { query, key, value, .. } => [Some(query), Some(key), Some(value)],
        };
        inputs.into_iter().flatten()
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub op: Op,
    pub width: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SegmentKind {
    Embedding,
    Layer(usize),
    /// From the `Select` to the logits. A pass that wants no output stops before it.
    Head,
}

/// A run of nodes that reads nothing from earlier ones but the last node before it: the residual.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub kind: SegmentKind,
    nodes: Range<usize>,
}

impl Segment {
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = NodeId> + use<> {
        self.nodes.clone().map(NodeId)
    }

    pub fn output(&self) -> NodeId {
        NodeId(self.nodes.end - 1)
    }
}

#[derive(Clone, Default)]
pub(crate) struct Graph {
    pub nodes: Vec<Node>,
    /// Matrices of `rows()` outputs by `cols()` inputs.
    pub weights: Vec<Tensor>,
    pub segments: Vec<Segment>,
    /// The shape of each layer of the KV cache.
    pub kv_layers: Vec<Heads>,
    /// The longest sequence that the model was trained on.
    pub trained_context: usize,
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }
}

impl Index<WeightId> for Graph {
    type Output = Tensor;

    fn index(&self, id: WeightId) -> &Tensor {
        &self.weights[id.index()]
    }
}

impl Graph {
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = NodeId> + use<> {
        (0..self.nodes.len()).map(NodeId)
    }

    pub fn logits(&self) -> NodeId {
        self.segments[self.segments.len() - 1].output()
    }

    pub fn vocab_size(&self) -> usize {
        self[self.logits()].width
    }

    /// The bytes of the matrices in their stored formats.
    pub fn weight_bytes(&self) -> u64 {
        self.weights.iter().map(|weight| weight.byte_len() as u64).sum()
    }

    /// The bytes of f16 keys and values that `positions` take, over all layers.
    pub fn kv_bytes(&self, positions: usize) -> u64 {
        let values: usize = self.kv_layers.iter().map(|heads| 2 * heads.kv_width()).sum();
        ((values * size_of::<half::f16>()) as u64).saturating_mul(positions as u64)
    }
}

/// Building.
impl Graph {
    pub fn weight(&mut self, weight: Tensor) -> WeightId {
        self.weights.push(weight);
        WeightId(self.weights.len() - 1)
    }

    /// Closes a segment that holds the nodes added since the last one.
    pub fn end_segment(&mut self, kind: SegmentKind) {
        let start = self.segments.last().map_or(0, |segment| segment.nodes.end);
        self.segments.push(Segment { kind, nodes: start..self.nodes.len() });
    }

    pub fn embed(&mut self, table: WeightId) -> NodeId {
        self.push(Op::Embed { table }, self[table].cols())
    }

    pub fn rms_norm(&mut self, input: NodeId, gain: Arc<[f32]>, epsilon: f32) -> NodeId {
        assert_eq!(self[input].width, gain.len());
        self.push(Op::RmsNorm { input, gain, epsilon }, self[input].width)
    }

    pub fn matmul(&mut self, input: NodeId, weight: WeightId) -> NodeId {
        assert_eq!(self[input].width, self[weight].cols());
        self.push(Op::MatMul { input, weight }, self[weight].rows())
    }

    pub fn rope(&mut self, input: NodeId, rope: &Arc<Rope>) -> NodeId {
        assert!(self[input].width.is_multiple_of(rope.head_size) && rope.rotated() <= rope.head_size);
        self.push(Op::Rope { input, rope: rope.clone() }, self[input].width)
    }

    pub fn attention(&mut self, query: NodeId, key: NodeId, value: NodeId, heads: Heads) -> NodeId {
        assert_eq!(self[query].width, heads.query_width());
        assert_eq!([self[key].width, self[value].width], [heads.kv_width(); 2]);
        let layer = self.kv_layers.len();
        self.kv_layers.push(heads);
        self.push(Op::Attention { query, key, value, layer, heads }, heads.query_width())
    }

    pub fn swiglu(&mut self, gate: NodeId, up: NodeId) -> NodeId {
        assert_eq!(self[gate].width, self[up].width);
        self.push(Op::SwiGlu { gate, up }, self[gate].width)
    }

    pub fn add(&mut self, left: NodeId, right: NodeId) -> NodeId {
        assert_eq!(self[left].width, self[right].width);
        self.push(Op::Add { left, right }, self[left].width)
    }

    pub fn select(&mut self, input: NodeId) -> NodeId {
        self.push(Op::Select { input }, self[input].width)
    }

    fn push(&mut self, op: Op, width: usize) -> NodeId {
        self.nodes.push(Node { op, width });
        NodeId(self.nodes.len() - 1)
    }
}
