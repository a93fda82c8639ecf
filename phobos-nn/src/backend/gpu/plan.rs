//! Fuses a model's graph into the stages that the kernels run.
//!
//! A stage is a projection with its prologue (a norm, a Hadamard rotation) and its epilogue (SwiGLU, the residual
//! sum), or the token mixer between two projections: attention or a delta net. Each file of `stages/` matches its
//! own pattern in the graph, and chooses its kernels by the shape of the pass.

use std::collections::HashSet;

use phobos_ir::Chip;

use super::calls::{Buffer, Calls, Place};
use super::kernels::Variant;
use super::metadata::Shape;
use super::parts::{Part, Piece};
use super::scrub::scrubber;
use super::stages::experts::ExpertLayer;
use super::stages::head::Head;
use super::stages::projection::{Epilogue, RESIDUAL, WIDE};
use super::stages::prologue::{Branch, Norm, Prologue};
use super::stages::transform::{Hadamard, Transform};
use super::stages::{Stage, attention, delta_net, embed, experts, feed_forward, transform};
use super::states::state_bytes;
use super::weights;
use crate::backend::kernel_constants::quant::STRIP;
use crate::backend::layout::Scrub;
use crate::graph::{Graph, NodeId, Op, SegmentKind, WeightId};
use crate::{Error, Result};

/// A branch's result, where that is normed before it joins the residual.
const BRANCH: Buffer = Buffer("branch");
const OTHER_RESIDUAL: Buffer = Buffer("other residual");

pub(super) struct Plan {
    /// Up to the last layer's output.
    pub body: Vec<Box<dyn Stage>>,
    pub head: Head,
    pub parts: Vec<Part>,
    /// The layers whose experts are not among the parts, but in the host's memory.
    pub offloaded: Vec<ExpertLayer>,
    /// Gains, biases and tables, as they go to the device.
    pub constants: Vec<Vec<u8>>,
    /// The size of a page in each layer of the KV cache.
    pub page_bytes: Vec<usize>,
    /// One sequence's recurrent state.
    pub state_bytes: usize,
    pub scrub: Scrub,
}

impl Plan {
    pub fn new(graph: &Graph, offloads_experts: bool) -> Result<Plan> {
        let mut fuser = Fuser {
            graph,
            body: Vec::new(),
            parts: Vec::new(),
            offloaded: offloads_experts.then(Vec::new),
            constants: Vec::new(),
            embedding: None,
            residual: None,
            residual_buffer: RESIDUAL,
            pending: None,
        };
        for segment in graph.segments.iter().filter(|segment| segment.kind != SegmentKind::Head) {
            fuser.update_residual(segment.output())?;
        }
        fuser.flush_branch();
        let head = Head::fuse(&mut fuser, graph.logits())?;
        let Fuser { body, parts, offloaded, constants, .. } = fuser;
        Ok(Plan {
            body,
            head,
            parts,
            offloaded: offloaded.unwrap_or_default(),
            constants,
            page_bytes: attention::page_bytes(graph),
            state_bytes: state_bytes(graph),
            scrub: scrubber(graph),
        })
    }

    /// Passes of up to `max_rows` that between them call every kernel, and use each buffer to its limit.
    pub fn samples(&self, chip: Chip, multiprocessors: usize, max_rows: usize) -> Vec<Calls> {
        let sample = |shape| {
            let mut calls = Calls::new(chip, multiprocessors, shape);
            self.body.iter().for_each(|stage| stage.call(&mut calls));
            self.head.sample(&mut calls);
            calls
        };
        Shape::samples(max_rows).map(sample).collect()
    }

    /// Every kernel that the plan may need, on any card with this chip.
    pub fn variants(&self, chip: Chip) -> Vec<Variant> {
        let called = self
            .samples(chip, 1, super::memory::MIN_ROWS)
            .into_iter()
            .flat_map(|calls| calls.made.into_iter().map(|call| call.variant).chain(calls.alternatives));
        let mut seen = HashSet::new();
        called
            // These also tell the size of an offloaded expert.
            .chain(
                self.parts
                    .iter()
                    .chain(self.offloaded.iter().flat_map(|layer| &layer.parts))
                    .map(weights::repack),
            )
            .chain(super::io::variants())
            .filter(|each| seen.insert(each.clone()))
            .collect()
    }
}

/// The CPU can still run such a model, so this is the error that lets `Device::Auto` choose it.
pub(super) fn unfusable<T>(what: impl std::fmt::Display) -> Result<T> {
    Err(Error::DeviceUnavailable(format!("the GPU's kernels cannot run {what}")))
}

/// Works back from each segment's output, emitting the stages that a node needs before the node's own.
pub(super) struct Fuser<'a> {
    pub graph: &'a Graph,
    body: Vec<Box<dyn Stage>>,
    pub parts: Vec<Part>,
    /// `None` if experts are parts like any other.
    pub offloaded: Option<Vec<ExpertLayer>>,
    constants: Vec<Vec<u8>>,
    /// The embedding's weight and its part, which a tied head shares.
    pub embedding: Option<(WeightId, usize)>,
    /// The node whose value the residual buffer holds after the stages so far.
    residual: Option<NodeId>,
    /// That buffer. It is [`RESIDUAL`] unless the model norms its branches' results.
    residual_buffer: Buffer,
    /// What the buffer still lacks, for the next projection to add.
    pending: Option<Branch>,
}

impl Fuser<'_> {
    pub fn push(&mut self, stage: impl Stage + 'static) {
        self.body.push(Box::new(stage));
    }

    /// Read-only data on the device. A stage may load it before it waits.
    pub fn constant<T: bytemuck::Pod>(&mut self, values: &[T]) -> Place {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        Place::Constant(self.constants.iter().position(|known| known == bytes).unwrap_or_else(|| {
            self.constants.push(bytes.to_vec());
            self.constants.len() - 1
        }))
    }

    pub fn piece(&self, weight: WeightId) -> Piece {
        Piece { matrix: self.graph[weight].clone(), pairs: None }
    }

    /// Adds to [`Plan::parts`], and gives the index.
    pub fn part(&mut self, part: Part) -> Result<usize> {
        if !part.columns().is_multiple_of(STRIP) {
            let (name, width) = (part.pieces[0].matrix.tensor.name(), part.columns());
            return unfusable(format!("{name}, whose width of {width} is no multiple of {STRIP}"));
        }
        self.parts.push(part);
        Ok(self.parts.len() - 1)
    }

    /// The input and the weight of a product.
    pub fn product(&self, node: NodeId) -> Result<(NodeId, WeightId)> {
        match self.graph[node].op {
            Op::MatMul { input, weight } => Ok((input, weight)),
            _ => unfusable("an operation that follows no projection"),
        }
    }

    /// The one input of several products, and their matrices.
    ///
    /// If only some read it in a rotated basis, the others' matrices, which are small, are taken to that basis.
    pub fn products(&mut self, nodes: &[NodeId]) -> Result<(NodeId, Vec<Piece>)> {
        let products = nodes.iter().map(|&node| self.product(node)).collect::<Result<Vec<_>>>()?;
        // A rotation comes after the node that it rotates.
        let shared = products.iter().map(|&(input, _)| input).max().expect("a stage has a product");
        let piece = |&(input, weight): &(NodeId, WeightId)| match self.graph[shared].op {
            _ if input == shared => Ok(self.piece(weight)),
            Op::Rotate { ref rotation, .. } if self.unrotated(shared) == input => {
                Ok(Piece { matrix: transform::rotated(&self.graph[weight], rotation)?, pairs: None })
            }
            _ => unfusable("projections of different inputs in one stage"),
        };
        Ok((shared, products.iter().map(piece).collect::<Result<_>>()?))
    }

    fn update_residual(&mut self, node: NodeId) -> Result<()> {
        if self.residual == Some(node) {
            return Ok(());
        }
        match self.graph[node].op {
            Op::Embed { table } => embed::fuse(self, table, RESIDUAL)?,
            Op::Rotate { input, ref rotation, inverse } if let Op::Embed { table } = self.graph[input].op => {
                embed::fuse(self, table, WIDE)?;
                let mut input = Prologue::plain(WIDE, rotation.signs.len());
                input.hadamard = Some(Hadamard::new(self, rotation)?);
                self.push(Transform { prologue: input, inverse, to: RESIDUAL });
            }
            Op::Add { left, right } => {
                self.update_residual(left)?;
                self.add_to_residual(right)?;
            }
            _ => return unfusable("this model's residual stream"),
        }
        self.residual = Some(node);
        Ok(())
    }

    fn add_to_residual(&mut self, branch: NodeId) -> Result<()> {
        let graph = self.graph;
        if experts::matches(graph, branch) {
            return experts::fuse(self, branch);
        }
        let (product, norm) = match graph[branch].op {
            Op::RmsNorm { input, ref gain, epsilon } => {
                (input, Some(Norm { gain: self.constant(gain), epsilon }))
            }
            _ => (branch, None),
        };
        let (input, pieces) = self.products(&[product])?;
        let name = if matches!(graph[self.unrotated(input)].op, Op::SwiGlu { .. }) { "down" } else { "out" };
        let (input, stack) = (self.input(input)?, self.stack(pieces)?);
        let epilogue = if norm.is_some() {
            Epilogue::store(BRANCH, &stack)
        } else {
            Epilogue::residual_add(self.residual_buffer, &stack)
        };
        self.project(name, input, stack, epilogue);
        let residual = if self.residual_buffer == RESIDUAL { OTHER_RESIDUAL } else { RESIDUAL };
        self.pending = norm.map(|norm| Branch { values: BRANCH, norm, residual });
        Ok(())
    }

    /// The residual, for a stage whose prologue will add any pending branch to it.
    pub fn read_residual(&mut self) -> Prologue {
        let mut input =
            Prologue::plain(self.residual_buffer, self.residual.map_or(0, |node| self.graph[node].width));
        input.branch = self.pending.take();
        self.residual_buffer = input.branch.as_ref().map_or(self.residual_buffer, |branch| branch.residual);
        input
    }

    /// Adds a pending branch to the residual, in a stage of its own.
    fn flush_branch(&mut self) {
        if self.pending.is_some() {
            let input = self.read_residual();
            self.push(Transform { prologue: input, inverse: false, to: self.residual_buffer });
        }
    }

    fn unrotated(&self, node: NodeId) -> NodeId {
        if let Op::Rotate { input, inverse: false, .. } = self.graph[node].op { input } else { node }
    }

    /// Emits the stages that compute `node`, and says how a projection reads it.
    pub fn input(&mut self, node: NodeId) -> Result<Prologue> {
        let graph = self.graph;
        match graph[node].op {
            Op::RmsNorm { input, ref gain, epsilon } => {
                let source = if let Op::Select { input } = graph[input].op { input } else { input };
                if self.residual != Some(source) || gain.len() != graph[node].width {
                    return unfusable("a norm of anything but the residual");
                }
                let mut input = self.read_residual();
                input.norm = Some(Norm { gain: self.constant(gain), epsilon });
                Ok(input)
            }
            Op::Rotate { input, ref rotation, inverse: false } => {
                self.flush_branch();
                let mut input = self.input(input)?;
                input.hadamard = Some(Hadamard::new(self, rotation)?);
                Ok(input)
            }
            Op::SwiGlu { gate, up } => feed_forward::fuse(self, gate, up),
            Op::DeltaNet { .. } => delta_net::fuse(self, node),
            Op::Attention { .. } | Op::SigmoidGate { .. } => attention::fuse(self, node),
            _ => unfusable("a projection of this model's kind of input"),
        }
    }
}
