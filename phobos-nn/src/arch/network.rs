//! A graph under construction, with the parts that every architecture has.

use std::sync::Arc;

use super::Source;
use super::basis::Basis;
use crate::Result;
use crate::graph::{DeltaShape, Graph, Matrix, NodeId, Rotation, SegmentKind, WeightId};

/// Tensors are named without their block, and without `.weight` unless a method says otherwise.
pub(super) struct Network<'a> {
    pub source: &'a Source<'a>,
    pub graph: Graph,
    /// Of the residual stream.
    pub width: usize,
    pub epsilon: f32,
    /// The block being built, if any.
    block: Option<usize>,
    basis: Basis<'a>,
    /// Each rotation of this block: its input, and the node that all the input's products share.
    rotations: Vec<(NodeId, Arc<Rotation>, NodeId)>,
}

/// A matrix, with what its file says to do before and after it.
pub(super) struct Linear {
    rotation: Option<Arc<Rotation>>,
    matrix: Matrix,
    /// One for each row of the matrix's tensor.
    bias: Option<Arc<[f32]>>,
}

impl Linear {
    /// See [`Matrix::split`].
    pub fn split<const N: usize>(self, runs: [usize; N]) -> [Linear; N] {
        let part = |matrix| Linear { rotation: self.rotation.clone(), matrix, bias: self.bias.clone() };
        self.matrix.split(runs).map(part)
    }
}

impl<'a> Network<'a> {
    /// The embedding, the layers and the head. `layer` takes the residual stream through one layer.
    pub fn build(
        source: &'a Source<'a>,
        layer: impl Fn(&mut Network, NodeId) -> Result<NodeId>,
    ) -> Result<Graph> {
        let mut net = Network {
            source,
            graph: Graph { trained_context: source.size("context_length")?, ..Graph::default() },
            width: source.size("embedding_length")?,
            epsilon: source.positive("attention.layer_norm_rms_epsilon")?,
            block: None,
            basis: Basis::read(source.file)?,
            rotations: Vec::new(),
        };
        let vocab_size = source.vocab_size()?;
        let table = net.matrix("token_embd", &[net.width, vocab_size])?;
        let table = net.graph.weight(table);
        let rotation = net.basis.of_embedding(net.width)?;
        let mut stream = net.graph.embed(table);
        if let Some(rotation) = &rotation {
            stream = net.graph.rotate(stream, rotation, true);
        }
        net.graph.end_segment(SegmentKind::Embedding);

        for index in 0..source.layers()? {
            net.block = Some(index);
            stream = layer(&mut net, stream)?;
            net.rotations.clear();
            net.graph.end_segment(SegmentKind::Layer(index));
        }

        net.block = None;
        let wanted = net.graph.select(stream);
        let normed = net.norm(wanted, "output_norm")?;
        if net.has("output") {
            net.project(normed, "output", vocab_size)?;
        } else {
            net.multiply(normed, rotation, table);
        }
        net.graph.end_segment(SegmentKind::Head);
        Ok(net.graph)
    }

    pub fn layer(&self) -> usize {
        self.block.unwrap_or_default()
    }

    pub fn norm(&mut self, input: NodeId, name: &str) -> Result<NodeId> {
        self.norm_runs(input, name, self.width)
    }

    /// Norms each run of `length` values by itself.
    pub fn norm_runs(&mut self, input: NodeId, name: &str, length: usize) -> Result<NodeId> {
        let gain = self.values(&format!("{name}.weight"), &[length])?;
        Ok(self.graph.rms_norm(input, gain, self.epsilon))
    }

    pub fn project(&mut self, input: NodeId, name: &str, outputs: usize) -> Result<NodeId> {
        let linear = self.linear(name, self.graph[input].width, outputs)?;
        Ok(self.apply(input, linear))
    }

    pub fn apply(&mut self, input: NodeId, Linear { rotation, matrix, bias }: Linear) -> NodeId {
        let bias = bias.map(|bias| (0..matrix.rows()).map(|row| bias[matrix.tensor_row(row)]).collect());
        let weight = self.graph.weight(matrix);
        let product = self.multiply(input, rotation, weight);
        bias.map_or(product, |bias| self.graph.bias(product, bias))
    }

    fn multiply(&mut self, input: NodeId, rotation: Option<Arc<Rotation>>, weight: WeightId) -> NodeId {
        let input = rotation.map_or(input, |rotation| {
            let known = self.rotations.iter().find(|known| known.0 == input && known.1 == rotation);
            known.map(|known| known.2).unwrap_or_else(|| {
                let rotated = self.graph.rotate(input, &rotation, false);
                self.rotations.push((input, rotation, rotated));
                rotated
            })
        });
        self.graph.matmul(input, weight)
    }
}

/// Reading tensors.
impl Network<'_> {
    pub fn has(&self, name: &str) -> bool {
        self.source.has(&self.in_block(&format!("{name}.weight")))
    }

    /// A small tensor, named with its suffix.
    pub fn values(&self, name: &str, shape: &[usize]) -> Result<Arc<[f32]>> {
        let tensor = self.source.tensor(&self.in_block(name), shape)?;
        // Decoding makes one copy, sharing another, and a bias gets a third.
        self.source.file.check_memory(3 * size_of::<f32>() * tensor.rows() * tensor.cols())?;
        Ok(tensor.to_f32().into())
    }

    /// A matrix that can have neither a bias nor a rotation of its input.
    pub fn matrix(&self, name: &str, shape: &[usize]) -> Result<Matrix> {
        let name = self.in_block(&format!("{name}.weight"));
        self.basis.refuse_if_rotated(&name)?;
        Ok(self.source.tensor(&name, shape)?.into())
    }

    pub fn linear(&self, name: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        self.read_linear(name, [inputs, outputs], None)
    }

    /// The matrix that takes a delta net's value heads back to the stream.
    pub fn linear_of_heads(&self, name: &str, shape: DeltaShape) -> Result<Linear> {
        self.read_linear(name, [shape.value_width(), self.width], Some(shape))
    }

    /// Matrices of one input, each with its name and outputs, which a file may hold as one named `fused`.
    pub fn fusable<const N: usize>(
        &self,
        input: NodeId,
        fused: &str,
        parts: [(&str, usize); N],
    ) -> Result<[Linear; N]> {
        let (inputs, runs) = (self.graph[input].width, parts.map(|(_, outputs)| outputs));
        if self.has(fused) {
            return Ok(self.linear(fused, inputs, runs.iter().sum())?.split(runs));
        }
        let linears = parts.iter().map(|&(name, outputs)| self.linear(name, inputs, outputs));
        let mut linears = linears.collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|_| linears.remove(0)))
    }

    fn read_linear(&self, name: &str, shape: [usize; 2], heads: Option<DeltaShape>) -> Result<Linear> {
        let (weight, bias) = (self.in_block(&format!("{name}.weight")), format!("{name}.bias"));
        let has_bias = self.source.has(&self.in_block(&bias));
        Ok(Linear {
            matrix: self.source.tensor(&weight, &shape)?.into(),
            rotation: self.basis.of_matrix(&weight, shape[0], heads)?,
            bias: has_bias.then(|| self.values(&bias, &shape[1..])).transpose()?,
        })
    }

    fn in_block(&self, name: &str) -> String {
        self.block.map_or_else(|| name.into(), |block| format!("blk.{block}.{name}"))
    }
}
