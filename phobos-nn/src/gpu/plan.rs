//! Fuses a model's graph into the stages that the kernels run.
//!
//! A stage is a projection with whatever can ride on it (the norm before it; the rotation, gating or
//! residual sum after it), or attention. Decode and prompts run the same stages through different kernels.

use std::sync::Arc;

use phobos_gguf::{Format, Tensor};

use crate::graph::{Graph, Heads, NodeId, Op, Pairing, Rope, SegmentKind, WeightId};
use crate::{Error, Result};

/// The rows of a strip of the resident layout. Every width must be a multiple of it.
pub(super) const STRIP: usize = 16;
const MAX_HEAD_SIZE: usize = 256;

/// A buffer of f32 activations, with a row for each row of the pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Buffer {
    Residual,
    Attended,
    Hidden,
    /// The rows of the residual whose logits are wanted.
    Selected,
    Logits,
}

/// Rows of one format in a [`Matrix`].
#[derive(Clone)]
pub(super) struct Part {
    pub tensors: Vec<Tensor>,
    /// The tensors take turns row by row, instead of following each other.
    pub interleaved: bool,
}

impl Part {
    pub fn format(&self) -> Format {
        self.tensors[0].format()
    }

    pub fn columns(&self) -> usize {
        self.tensors[0].cols()
    }

    /// With padding to whole strips, which only a vocabulary needs.
    pub fn rows(&self) -> usize {
        self.tensors.iter().map(Tensor::rows).sum::<usize>().next_multiple_of(STRIP)
    }

    /// A row as the model's file has it. A row of padding is empty.
    pub fn row(&self, mut index: usize) -> &[u8] {
        if self.interleaved {
            return self.tensors[index % self.tensors.len()].row(index / self.tensors.len());
        }
        for tensor in &self.tensors {
            match index.checked_sub(tensor.rows()) {
                Some(later) => index = later,
                None => return tensor.row(index),
            }
        }
        &[]
    }
}

/// One to three indices into [`Plan::parts`].
pub(super) type Matrix = Vec<usize>;

#[derive(Clone, Copy)]
pub(super) struct Input {
    pub buffer: Buffer,
    /// An index into [`Plan::gains`], and epsilon.
    pub norm: Option<(usize, f32)>,
    /// The buffer holds gate and up, which have yet to be combined.
    pub gated: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Output {
    Store(Buffer),
    AddToResidual,
    /// SwiGLU of interleaved rows, into [`Buffer::Hidden`].
    Gate,
    /// Queries, and keys and values into a layer of the cache. `rope` is an index into [`Plan::ropes`].
    Rotate {
        layer: usize,
        heads: Heads,
        rope: usize,
    },
}

#[derive(Clone)]
pub(super) struct Projection {
    /// What the pass report calls it.
    pub name: &'static str,
    pub input: Input,
    pub matrix: Matrix,
    pub output: Output,
}

pub(super) enum Stage {
    /// From this part.
    Embed(usize),
    Project(Projection),
    Attend {
        layer: usize,
        heads: Heads,
    },
}

pub(super) struct Plan {
    /// Up to the last layer's output.
    pub body: Vec<Stage>,
    pub head: Projection,
    pub parts: Vec<Part>,
    pub gains: Vec<Arc<[f32]>>,
    pub ropes: Vec<Arc<Rope>>,
    pub kv_layers: Vec<Heads>,
    pub width: usize,
    pub vocabulary: usize,
}

impl Plan {
    pub fn new(graph: &Graph) -> Result<Plan> {
        let mut fuser = Fuser {
            graph,
            body: Vec::new(),
            parts: Vec::new(),
            gains: Vec::new(),
            ropes: Vec::new(),
            residual: None,
        };
        let mut head = None;
        for segment in &graph.segments {
            match (segment.kind, &graph[segment.output()].op) {
                (SegmentKind::Head, &Op::MatMul { input, weight }) => {
                    head = Some(fuser.projection("head", input, &[weight], Output::Store(Buffer::Logits))?);
                }
                _ => fuser.update_residual(segment.output())?,
            }
        }
        let (Some(head), Some(residual)) = (head, fuser.residual) else {
            return unfusable("a model with no head");
        };
        let parts = fuser.parts.into_iter().map(|(_, part)| part).collect();
        Ok(Plan {
            body: fuser.body,
            head,
            parts,
            gains: fuser.gains,
            ropes: fuser.ropes,
            kv_layers: graph.kv_layers.clone(),
            width: graph[residual].width,
            vocabulary: graph.vocab_size(),
        })
    }

    pub fn inputs(&self, projection: &Projection) -> usize {
        self.parts[projection.matrix[0]].columns()
    }

    pub fn outputs(&self, projection: &Projection) -> usize {
        projection.matrix.iter().map(|&part| self.parts[part].rows()).sum()
    }

    /// The body's projections, and then the head.
    pub fn projections(&self) -> impl Iterator<Item = &Projection> {
        let body = self
            .body
            .iter()
            .filter_map(|stage| if let Stage::Project(projection) = stage { Some(projection) } else { None });
        body.chain([&self.head])
    }
}

/// The CPU can still run such a model, so this is the error that lets `Device::Auto` choose it.
fn unfusable<T>(what: impl std::fmt::Display) -> Result<T> {
    Err(Error::DeviceUnavailable(format!("the GPU's kernels cannot run {what}")))
}

/// Works back from each segment's output, emitting the stages that a node needs before the node's own.
struct Fuser<'a> {
    graph: &'a Graph,
    body: Vec<Stage>,
    parts: Vec<(Vec<WeightId>, Part)>,
    gains: Vec<Arc<[f32]>>,
    ropes: Vec<Arc<Rope>>,
    /// The node whose value the residual buffer holds after the stages so far.
    residual: Option<NodeId>,
}

impl Fuser<'_> {
    fn update_residual(&mut self, node: NodeId) -> Result<()> {
        if self.residual == Some(node) {
            return Ok(());
        }
        let stage = match self.graph[node].op {
            Op::Embed { table } => Stage::Embed(self.part(&[table], false)?),
            Op::Add { left, right } => {
                self.update_residual(left)?;
                let (input, weight) = self.product(right)?;
                let name = if matches!(self.graph[input].op, Op::Attention { .. }) { "out" } else { "down" };
                Stage::Project(self.projection(name, input, &[weight], Output::AddToResidual)?)
            }
            _ => return unfusable("this model's residual stream"),
        };
        self.body.push(stage);
        self.residual = Some(node);
        Ok(())
    }

    fn product(&self, node: NodeId) -> Result<(NodeId, WeightId)> {
        match self.graph[node].op {
            Op::MatMul { input, weight } => Ok((input, weight)),
            _ => unfusable("an operation that follows no projection"),
        }
    }

    /// Emits one projection for several products of one input.
    fn project_together(&mut self, name: &'static str, products: &[NodeId], output: Output) -> Result<()> {
        let (inputs, weights): (Vec<_>, Vec<_>) =
            products.iter().map(|&node| self.product(node)).collect::<Result<_>>()?;
        if inputs.iter().any(|&input| input != inputs[0]) {
            return unfusable(format!("`{name}` projections of different inputs"));
        }
        let projection = self.projection(name, inputs[0], &weights, output)?;
        self.body.push(Stage::Project(projection));
        Ok(())
    }

    fn projection(
        &mut self,
        name: &'static str,
        input: NodeId,
        weights: &[WeightId],
        output: Output,
    ) -> Result<Projection> {
        let (graph, input) = (self.graph, self.input(input)?);
        let alike = weights.chunk_by(|&a, &b| graph[a].format() == graph[b].format());
        let matrix =
            alike.map(|weights| self.part(weights, matches!(output, Output::Gate))).collect::<Result<_>>()?;
        Ok(Projection { name, input, matrix, output })
    }

    /// A tied embedding and head share their part.
    fn part(&mut self, weights: &[WeightId], interleaved: bool) -> Result<usize> {
        let tensors: Vec<Tensor> = weights.iter().map(|&weight| self.graph[weight].clone()).collect();
        if let Some(odd) = tensors.iter().find(|tensor| !tensor.cols().is_multiple_of(STRIP)) {
            return unfusable(format!(
                "{}, whose width of {} is no multiple of {STRIP}",
                odd.name(),
                odd.cols()
            ));
        }
        Ok(self.parts.iter().position(|(known, _)| known == weights).unwrap_or_else(|| {
            self.parts.push((weights.to_vec(), Part { tensors, interleaved }));
            self.parts.len() - 1
        }))
    }

    fn input(&mut self, node: NodeId) -> Result<Input> {
        let graph = self.graph;
        let plain = |buffer| Input { buffer, norm: None, gated: false };
        match graph[node].op {
            Op::RmsNorm { input, ref gain, epsilon } => {
                let source = if let Op::Select { input } = graph[input].op { input } else { input };
                if self.residual != Some(source) {
                    return unfusable("a norm of anything but the residual");
                }
                self.gains.push(gain.clone());
                Ok(Input { norm: Some((self.gains.len() - 1, epsilon)), ..plain(Buffer::Residual) })
            }
            Op::SwiGlu { gate, up } => {
                // Rows can alternate only within one format.
                let gated = graph[self.product(gate)?.1].format() != graph[self.product(up)?.1].format();
                self.project_together(
                    "gate_up",
                    &[gate, up],
                    if gated { Output::Store(Buffer::Hidden) } else { Output::Gate },
                )?;
                Ok(Input { gated, ..plain(Buffer::Hidden) })
            }
            Op::Attention { query, key, value, layer, heads } => {
                self.attention([query, key, value], layer, heads)?;
                Ok(plain(Buffer::Attended))
            }
            _ => unfusable("a projection of this model's kind of input"),
        }
    }

    fn attention(&mut self, [query, key, value]: [NodeId; 3], layer: usize, heads: Heads) -> Result<()> {
        if !heads.size.is_multiple_of(STRIP) || heads.size > MAX_HEAD_SIZE {
            return unfusable(format!(
                "heads of {}: they take multiples of {STRIP} up to {MAX_HEAD_SIZE}",
                heads.size
            ));
        }
        let (Op::Rope { input: query, rope }, Op::Rope { input: key, rope: key_rope }) =
            (&self.graph[query].op, &self.graph[key].op)
        else {
            return unfusable("attention with no rotation");
        };
        if rope != key_rope || rope.pairing != Pairing::Adjacent {
            return unfusable("this model's rotation");
        }
        let rope = self.ropes.iter().position(|known| known == rope).unwrap_or_else(|| {
            self.ropes.push(rope.clone());
            self.ropes.len() - 1
        });
        self.project_together("qkv", &[*query, *key, value], Output::Rotate { layer, heads, rope })?;
        self.body.push(Stage::Attend { layer, heads });
        Ok(())
    }
}
