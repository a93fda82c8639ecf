//! A model as a list of operations on rows of activations, with no word of formats or devices.
//!
//! Every node yields an f32 matrix with one row per row of the batch and [`Node::width`] columns.
//! Nodes come after their inputs, and the last one yields the logits. The builder asserts that widths
//! agree, so a backend need not; files are checked earlier, by `models::Source`.

mod cut;
mod kv;
mod matrix;

use std::ops::{Index, Range};
use std::sync::Arc;

pub(crate) use self::kv::KvType;
pub(crate) use self::matrix::Matrix;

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
    Split,
}

/// Rotary position embedding: pair `i` of every head turns by `position * inverse_frequencies[i]`.
#[derive(Debug, PartialEq)]
pub(crate) struct Rope {
    pub head_size: usize,
    pub pairing: Pairing,
    /// One per pair, with any scaling already folded in.
    pub inverse_frequencies: Vec<f32>,
    /// Multiplies the values that turn. It is 1 but under YaRN.
    pub magnitude: f32,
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

/// The shape of one gated delta net. Value head `h` reads key head `h % key_heads`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DeltaShape {
    pub key_heads: usize,
    pub value_heads: usize,
    /// Of key heads and value heads alike.
    pub size: usize,
    /// The length of the convolution.
    pub taps: usize,
}

impl DeltaShape {
    pub fn value_width(self) -> usize {
        self.value_heads * self.size
    }

    /// The width of `[queries | keys | values]`.
    pub fn channels(self) -> usize {
        2 * self.key_heads * self.size + self.value_width()
    }

    /// The f32 values that a sequence carries: each head's matrix, and the convolution's earlier inputs.
    pub fn state_values(self) -> usize {
        self.value_width() * self.size + (self.taps - 1) * self.channels()
    }
}

/// The parameters of a gated delta net, but for its projections.
#[derive(Debug)]
pub(crate) struct DeltaNet {
    pub shape: DeltaShape,
    /// `[channels, taps]`, with the last tap on the newest token.
    pub convolution: Arc<[f32]>,
    /// By value head: the state decays by `exp(decay_rate * softplus(alpha + alpha_bias))`.
    pub decay_rate: Arc<[f32]>,
    pub alpha_bias: Arc<[f32]>,
    /// Of the norm of each head's result.
    pub gain: Arc<[f32]>,
    pub epsilon: f32,
}

/// SwiGLU networks of one shape. Each matrix holds every expert's rows, one expert after another.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Experts {
    pub gate: WeightId,
    pub up: WeightId,
    pub down: WeightId,
    pub count: usize,
    /// How many each row goes through.
    pub used: usize,
}

/// An orthogonal change of basis: values are reordered, multiplied by `signs`, and each run of `block`
/// goes through the normalised Walsh-Hadamard transform.
#[derive(Debug, PartialEq)]
pub(crate) struct Rotation {
    /// A power of two.
    pub block: usize,
    /// 1 or -1 for each value, in the new order.
    pub signs: Vec<f32>,
    /// Under this shape, value head `k + key_heads * r` moves to place `r + (value_heads / key_heads) * k`.
    pub regrouped: Option<DeltaShape>,
}

#[derive(Clone, Debug)]
pub(crate) enum Op {
    /// The row of `table` that each row's token names.
    Embed {
        table: WeightId,
    },
    /// `x / sqrt(mean(x^2) + epsilon) * gain` for each run `x` of `gain.len()` values: a row, or a head.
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
    Bias {
        input: NodeId,
        bias: Arc<[f32]>,
    },
    Rope {
        input: NodeId,
        rope: Arc<Rope>,
    },
    /// Takes each row to the basis of `rotation`, or back from it.
    Rotate {
        input: NodeId,
        rotation: Arc<Rotation>,
        inverse: bool,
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
    /// Runs each sequence's rows in order through state layer `layer`, and gives
    /// `rms_norm(result) * silu(gate)`. `mixed` is `[queries | keys | values]` before the convolution, and
    /// `beta` and `alpha` have a value for each value head, before their sigmoid and softplus.
    DeltaNet {
        mixed: NodeId,
        gate: NodeId,
        beta: NodeId,
        alpha: NodeId,
        layer: usize,
        net: Arc<DeltaNet>,
    },
    /// The results of the experts with the largest `scores` (the lower index among equals), weighted by
    /// the softmax of those scores alone.
    Experts {
        input: NodeId,
        scores: NodeId,
        experts: Experts,
    },
    /// `input * sigmoid(gate)`. `gate` is as wide as `input`, or has one value for the whole row.
    SigmoidGate {
        input: NodeId,
        gate: NodeId,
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
        match *self {
            Op::Embed { .. } => vec![],
            Op::RmsNorm { input, .. }
            | Op::MatMul { input, .. }
            | Op::Bias { input, .. }
            | Op::Rope { input, .. }
            | Op::Rotate { input, .. }
            | Op::Select { input } => vec![input],
            Op::SwiGlu { gate: a, up: b }
            | Op::Add { left: a, right: b }
            | Op::SigmoidGate { input: a, gate: b }
            | Op::Experts { input: a, scores: b, .. } => vec![a, b],
            Op::Attention { query, key, value, .. } => vec![query, key, value],
            Op::DeltaNet { mixed, gate, beta, alpha, .. } => vec![mixed, gate, beta, alpha],
        }
        .into_iter()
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
    pub weights: Vec<Matrix>,
    pub segments: Vec<Segment>,
    /// The shape of each layer of the KV cache.
    pub kv_layers: Vec<Heads>,
    pub kv_type: KvType,
    /// The shape of each layer of recurrent state.
    pub state_layers: Vec<DeltaShape>,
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
    type Output = Matrix;

    fn index(&self, id: WeightId) -> &Matrix {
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

    pub fn has_experts(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.op, Op::Experts { .. }))
    }

    /// The bytes of the matrices in their stored formats.
    pub fn weight_bytes(&self) -> u64 {
        self.weights.iter().map(|weight| weight.byte_len() as u64).sum()
    }

    /// The total `size` of the matrices that one token is multiplied by.
    pub fn weights_per_token(&self, size: impl Fn(&Matrix) -> usize) -> usize {
        let read = |node: &Node| match node.op {
            Op::MatMul { weight, .. } => size(&self[weight]),
            Op::Experts { experts: Experts { gate, up, down, count, used }, .. } => {
                (size(&self[gate]) + size(&self[up]) + size(&self[down])) / count * used
            }
            _ => 0,
        };
        self.nodes.iter().map(read).sum()
    }

    /// The bytes of the keys and values that `positions` take, over all layers.
    pub fn kv_bytes(&self, positions: usize) -> u64 {
        let values: usize = self.kv_layers.iter().map(|heads| 2 * heads.kv_width()).sum();
        (self.kv_type.bytes(values) as u64).saturating_mul(positions as u64)
    }

    /// The bytes of one sequence's recurrent state, over all layers.
    pub fn state_bytes(&self) -> u64 {
        self.state_layers.iter().map(|shape| (shape.state_values() * size_of::<f32>()) as u64).sum()
    }
}

/// Building.
impl Graph {
    pub fn weight(&mut self, weight: impl Into<Matrix>) -> WeightId {
        self.weights.push(weight.into());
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
        assert!(self[input].width.is_multiple_of(gain.len()));
        self.push(Op::RmsNorm { input, gain, epsilon }, self[input].width)
    }

    pub fn matmul(&mut self, input: NodeId, weight: WeightId) -> NodeId {
        assert_eq!(self[input].width, self[weight].cols());
        self.push(Op::MatMul { input, weight }, self[weight].rows())
    }

    pub fn bias(&mut self, input: NodeId, bias: Arc<[f32]>) -> NodeId {
        assert_eq!(self[input].width, bias.len());
        self.push(Op::Bias { input, bias }, self[input].width)
    }

    pub fn rotate(&mut self, input: NodeId, rotation: &Arc<Rotation>, inverse: bool) -> NodeId {
        let width = self[input].width;
        assert!(width == rotation.signs.len() && width.is_multiple_of(rotation.block));
        self.push(Op::Rotate { input, rotation: rotation.clone(), inverse }, width)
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

    pub fn delta_net(&mut self, [mixed, gate, beta, alpha]: [NodeId; 4], net: DeltaNet) -> NodeId {
        let shape = net.shape;
        let widths = [shape.channels(), shape.value_width(), shape.value_heads, shape.value_heads];
        assert_eq!([mixed, gate, beta, alpha].map(|input| self[input].width), widths);
        let layer = self.state_layers.len();
        self.state_layers.push(shape);
        self.push(Op::DeltaNet { mixed, gate, beta, alpha, layer, net: Arc::new(net) }, shape.value_width())
    }

    pub fn experts(&mut self, input: NodeId, scores: NodeId, experts: Experts) -> NodeId {
        let (width, hidden) = (self[input].width, self[experts.down].cols());
        let shapes = [experts.gate, experts.up, experts.down].map(|id| [self[id].cols(), self[id].rows()]);
        let [inward, outward] = [[width, experts.count * hidden], [hidden, experts.count * width]];
        assert!(shapes == [inward, inward, outward] && self[scores].width == experts.count);
        assert!((1..=experts.count).contains(&experts.used));
        self.push(Op::Experts { input, scores, experts }, width)
    }

    pub fn sigmoid_gate(&mut self, input: NodeId, gate: NodeId) -> NodeId {
        assert!([1, self[input].width].contains(&self[gate].width));
        self.push(Op::SigmoidGate { input, gate }, self[input].width)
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
