//! The backend that runs a graph on the host's cores, node by node, with f32 activations.
//!
//! Weights are read where they lie, in the file's layout. A row's result does not depend on the rest of
//! its batch or on the number of threads.

mod attention;
#[cfg(target_arch = "x86_64")]
mod avx2;
mod kernels;
mod ops;
mod team;

use phobos_ir::env;

use self::attention::KvLayer;
use self::kernels::Kernels;
use self::team::Team;
use crate::backend::{Backend, Batch, Output, PAGE, PageId, Want, greedy};
use crate::graph::{Graph, NodeId, Op, SegmentKind};
use crate::{Error, LoadOptions, Memory, Result};

/// Enough rows to make expanding the weights a small part of a product.
const MAX_ROWS: usize = 128;

pub(crate) struct Cpu {
    graph: Graph,
    team: Team,
    kernels: Kernels,
    kv_layers: Vec<KvLayer>,
    kv_bytes: u64,
    /// Which buffer holds each node's value.
    homes: Vec<usize>,
    buffers: Vec<Vec<f32>>,
    trace: bool,
}

impl Cpu {
    pub fn new(graph: &Graph, options: &LoadOptions, pages: usize) -> Result<Cpu> {
        let kv_bytes = graph.kv_bytes(pages * PAGE);
        let kv_layers =
            graph.kv_layers.iter().map(|&heads| KvLayer::new(heads, pages)).collect::<Option<_>>();
        let (homes, buffer_count) = assign_buffers(graph);
        Ok(Cpu {
            graph: graph.clone(),
            team: Team::new(options.thread_count())?,
            kernels: Kernels::detect(options.cpu_oracle),
            kv_layers: kv_layers
                .ok_or(Error::OutOfHostMemory { needed: kv_bytes, purpose: "the KV cache" })?,
            kv_bytes,
            homes,
            buffers: vec![Vec::new(); buffer_count],
            trace: env::TRACE.flag(false),
        })
    }

    fn value(&self, node: NodeId) -> &[f32] {
        &self.buffers[self.homes[node.index()]]
    }

    fn compute(&mut self, node: NodeId, batch: &Batch, output: &mut [f32]) -> Result<()> {
        let Cpu { graph, team, kernels, kv_layers, homes, buffers, .. } = self;
        let (kernels, width) = (*kernels, graph[node].width);
        let all = |node: NodeId| buffers[homes[node.index()]].as_slice();
        let row = |node: NodeId, row: usize| &all(node)[row * width..][..width];
        let mut by_row =
            |fill: &(dyn Fn(usize, &mut [f32]) + Sync)| ops::for_each_row(team, output, width, fill);
        match graph[node].op {
            Op::Embed { table } => by_row(&|r, out| ops::embed(kernels, &graph[table], batch.rows[r], out)),
            Op::RmsNorm { input, ref gain, epsilon } => {
                by_row(&|r, out| ops::rms_norm(row(input, r), gain, epsilon, out))
            }
            Op::Rope { input, ref rope } => {
                by_row(&|r, out| ops::rope(row(input, r), rope, batch.rows[r], out))
            }
            Op::SwiGlu { gate, up } => by_row(&|r, out| ops::swiglu(row(gate, r), row(up, r), out)),
            Op::Add { left, right } => by_row(&|r, out| ops::add(row(left, r), row(right, r), out)),
            Op::Select { input } => {
                by_row(&|r, out| out.copy_from_slice(row(input, batch.wanted[r] as usize)))
            }
            Op::MatMul { input, weight } => ops::matmul(team, kernels, all(input), &graph[weight], output),
            Op::Attention { query, key, value, layer, heads } => {
                kv_layers[layer].store(batch, all(key), all(value));
                kv_layers[layer].attend(team, kernels, batch, heads, all(query), output)
            }
        }
    }
}

impl Backend for Cpu {
    fn run(&mut self, batch: &Batch, want: Want, output: &mut Output) -> Result<()> {
        for index in 0..self.graph.segments.len() {
            let segment = self.graph.segments[index].clone();
            let rows = if segment.kind == SegmentKind::Head { batch.wanted.len() } else { batch.rows.len() };
            if rows == 0 {
                return Ok(());
            }
            for node in segment.nodes() {
                let home = self.homes[node.index()];
                let mut buffer = std::mem::take(&mut self.buffers[home]);
                buffer.resize(rows * self.graph[node].width, 0.0);
                self.compute(node, batch, &mut buffer)?;
                self.buffers[home] = buffer;
            }
            if self.trace {
                let rms = ops::mean_square(self.value(segment.output())).sqrt();
                log::info!("{:?}: RMS {rms:.4e} over {rows} rows", segment.kind);
            }
        }
        let logits = self.value(self.graph.logits());
        match want {
            Want::Logits => logits.clone_into(&mut output.logits),
            Want::Greedy => {
                output.tokens.clear();
                for row in logits.chunks(self.graph.vocab_size()) {
                    output.tokens.push(greedy(row)?);
                }
            }
            Want::Nothing => {}
        }
        Ok(())
    }

    fn max_rows(&self) -> usize {
        MAX_ROWS
    }

    fn copy_page(&mut self, from: PageId, to: PageId) -> Result<()> {
        self.kv_layers.iter_mut().for_each(|layer| layer.copy_page(from, to));
        Ok(())
    }

    fn memory(&self) -> Memory {
        let scratch = self.buffers.iter().map(|buffer| (buffer.capacity() * size_of::<f32>()) as u64).sum();
        Memory { weights: self.graph.weight_bytes(), kv_cache: self.kv_bytes, scratch }
    }

    fn describe(&self) -> String {
        let threads = self.team.threads();
        format!("CPU ({}, {threads} thread{})", self.kernels.name(), if threads == 1 { "" } else { "s" })
    }
}

/// Gives each node a buffer, reusing one of the same width that nothing will read again. Returns each
/// node's buffer and how many there are.
fn assign_buffers(graph: &Graph) -> (Vec<usize>, usize) {
    let mut last_reader: Vec<NodeId> = graph.ids().collect();
    for node in graph.ids() {
        graph[node].op.inputs().for_each(|input| last_reader[input.index()] = node);
    }
    let mut tenants: Vec<NodeId> = Vec::new();
    let homes = graph.ids().map(|node| {
        let is_free =
            |&tenant: &NodeId| last_reader[tenant.index()] < node && graph[tenant].width == graph[node].width;
        let home = tenants.iter().position(is_free).unwrap_or_else(|| {
            tenants.push(node);
            tenants.len() - 1
        });
        tenants[home] = node;
        home
    });
    (homes.collect(), tenants.len())
}

/// Cuts a thread's scratch space into parts of the given lengths, growing it if it must.
fn carve<const N: usize>(scratch: &mut Vec<f32>, lengths: [usize; N]) -> [&mut [f32]; N] {
    /// The values in a cache line. A vector that straddles two loads at half speed.
    const LINE: usize = 16;
    scratch.resize(scratch.len().max(lengths.iter().sum::<usize>() + LINE), 0.0);
    let padding = scratch.as_ptr().align_offset(LINE * size_of::<f32>()).min(LINE);
    let mut rest = &mut scratch[padding..];
    lengths.map(|length| rest.split_off_mut(..length).expect("the space was sized for every part"))
}
