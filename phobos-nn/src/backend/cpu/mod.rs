//! The backend that runs a graph on the host's cores, node by node.
//!
//! Weights are read where they lie, in the file's layout. Activations are f32, and are rounded to bytes for a
//! product with quantised weights. A row's result does not depend on the rest of its batch or on the number
//! of threads.

mod attention;
mod delta;
mod experts;
mod floats;
mod int8;
mod kernels;
mod ops;
mod product;
mod simd;
mod team;

use std::sync::Arc;

use phobos_ir::env;

use self::attention::KvLayer;
use self::delta::{Inputs, State};
use self::experts::SortedPicks;
pub(crate) use self::experts::{Expert, Pick};
use self::kernels::Kernels;
pub(crate) use self::kernels::Rows;
use self::ops::Turns;
pub(crate) use self::ops::rotate;
use self::product::Rounding;
use self::team::Team;
use crate::backend::layout::{Layout, scrub_page};
use crate::backend::{
    Backend, BackendOptions, Batch, Held, Memory, Output, PAGE, PageId, RouterWatch, SlotId, Span, Want, cut,
};
use crate::graph::{Graph, NodeId, Op, SegmentKind};
use crate::{Error, Result, host};

/// Enough rows to make unpacking the weights a small part of a product.
const MAX_ROWS: usize = 128;

/// Names a pass's buffers in an error.
const ACTIVATIONS: &str = "a pass's activations";

/// The host's cores, ready to multiply.
pub(crate) struct Cores {
    team: Team,
    kernels: Kernels,
    /// Of the last product's input.
    rounding: Rounding,
    counting: Vec<u32>,
    sorted: SortedPicks,
}

impl Cores {
    pub fn new(options: &BackendOptions) -> Result<Cores> {
        Ok(Cores {
            team: Team::new(options.thread_count())?,
            kernels: Kernels::detect(options.cpu_oracle),
            rounding: Rounding::default(),
            counting: Vec::new(),
            sorted: SortedPicks::default(),
        })
    }
}

pub(crate) struct Cpu {
    graph: Graph,
    cores: Cores,
    kv_layers: Vec<KvLayer>,
    kv_bytes: u64,
    /// By slot, then by state layer.
    slots: Vec<Vec<State>>,
    /// Which buffer holds each node's value.
    buffer_of: Vec<usize>,
    buffers: Vec<Vec<f32>>,
    /// The node whose value the cores hold rounded.
    rounded: Option<NodeId>,
    turns: Turns,
    picks: Vec<Pick>,
    trace: bool,
    router_watch: Option<RouterWatch>,
}

impl Cpu {
    pub fn new(graph: &Graph, options: &BackendOptions, pages: usize) -> Result<Cpu> {
        let kv_bytes = graph.kv_bytes(pages * PAGE);
        host::require_margin(kv_bytes, "the KV cache")?;
        let kv_layers = graph
            .kv_layers
            .iter()
            .map(|&heads| KvLayer::new(heads, graph.kv_type, pages))
            .collect::<Option<_>>();
        let (buffer_of, buffer_count) = assign_buffers(graph);
        Ok(Cpu {
            graph: graph.clone(),
            cores: Cores::new(options)?,
            kv_layers: kv_layers
                .ok_or(Error::OutOfHostMemory { needed: kv_bytes, purpose: "the KV cache" })?,
            kv_bytes,
            slots: Vec::new(),
            buffer_of,
            buffers: vec![Vec::new(); buffer_count],
            rounded: None,
            turns: Turns::default(),
            picks: Vec::new(),
            trace: env::TRACE.flag(false),
            router_watch: options.router_watch.clone(),
        })
    }

    /// Gives the second half of a [cut](Graph::cut) the input of its next pass.
    pub fn set_residual(&mut self, rows: &[f32]) -> Result<()> {
        let buffer = &mut self.buffers[self.buffer_of[self.graph.given().index()]];
        host::resize(buffer, rows.len(), ACTIVATIONS).map(|()| buffer.copy_from_slice(rows))
    }

    fn parts_of(&mut self, held: Held) -> Vec<&mut [u8]> {
        match held {
            Held::Page(page) => self.kv_layers.iter_mut().flat_map(|layer| layer.page_bytes(page)).collect(),
            Held::Slot(slot) => self.slots[slot as usize].iter_mut().flat_map(State::bytes).collect(),
        }
    }

    fn value(&self, node: NodeId) -> &[f32] {
        &self.buffers[self.buffer_of[node.index()]]
    }

    fn compute(&mut self, node: NodeId, batch: &Batch, output: &mut [f32]) -> Result<()> {
        let Cpu {
            graph,
            cores,
            kv_layers,
            slots,
            buffer_of,
            buffers,
            rounded,
            turns,
            picks,
            router_watch,
            ..
        } = self;
        let (team, kernels, width) = (&mut cores.team, cores.kernels, graph[node].width);
        let all = |node: NodeId| buffers[buffer_of[node.index()]].as_slice();
        let row = |node: NodeId, row: usize| &all(node)[row * graph[node].width..][..graph[node].width];
        let mut by_row =
            |fill: &(dyn Fn(usize, &mut [f32]) + Sync)| ops::for_each_row(team, output, width, fill);
        match graph[node].op {
            Op::Embed { table } => by_row(&|r, out| ops::embed(&graph[table], batch.rows[r], out)),
            Op::RmsNorm { input, ref gain, epsilon } => {
                by_row(&|r, out| kernels.rms_norm(row(input, r), gain, epsilon, out))
            }
            Op::Rope { input, ref rope } => {
                turns.prepare(rope, &batch.rows);
                by_row(&|r, out| turns.apply(row(input, r), rope, r, out))
            }
            Op::SwiGlu { gate, up } => by_row(&|r, out| kernels.swiglu(row(gate, r), row(up, r), out)),
            Op::Add { left, right } => by_row(&|r, out| kernels.add(row(left, r), row(right, r), out)),
            Op::Bias { input, ref bias } => by_row(&|r, out| kernels.add(row(input, r), bias, out)),
            Op::SigmoidGate { input, gate } => {
                by_row(&|r, out| kernels.sigmoid_gate(row(input, r), row(gate, r), out))
            }
            Op::Rotate { input, ref rotation, inverse } => {
                by_row(&|r, out| ops::rotate(row(input, r), rotation, inverse, out))
            }
            Op::Select { input } => {
                by_row(&|r, out| out.copy_from_slice(row(input, batch.wanted[r] as usize)))
            }
            Op::MatMul { input, weight } => {
                let mut is_rounded = *rounded == Some(input);
                cores.matmul(all(input), &mut is_rounded, &graph[weight], output)?;
                *rounded = is_rounded.then_some(input);
                Ok(())
            }
            Op::Attention { query, key, value, layer, heads } => {
                kv_layers[layer].store(kernels, batch, all(key), all(value));
                kv_layers[layer].attend(team, kernels, batch, heads, all(query), output)
            }
            Op::DeltaNet { mixed, gate, beta, alpha, layer, ref net } => {
                let inputs = Inputs { mixed: all(mixed), beta: all(beta), alpha: all(alpha) };
                for Span { rows, slot, drafts, .. } in &batch.spans {
                    let state = &mut slots[*slot as usize][layer];
                    if batch.rows[rows.start].position == 0 {
                        state.clear();
                    }
                    let results = &mut output[rows.start * width..rows.end * width];
                    state.run(team, kernels, inputs.rows(net.shape, rows.clone()), *drafts, results)?;
                }
                ops::for_each_row(team, output, net.shape.size, |head, result| {
                    kernels.gated_norm(result, &net.gain, net.epsilon, &all(gate)[head * net.shape.size..])
                })
            }
            Op::Experts { input, scores, experts } => {
                if let Some(watch) = router_watch {
                    for (index, place) in batch.rows.iter().enumerate() {
                        watch(place.position as usize, experts::margin(row(scores, index), experts.used));
                    }
                }
                *rounded = None;
                experts::run(cores, graph, experts, [all(input), all(scores)], picks, output)
            }
        }
    }
}

impl Backend for Cpu {
    fn run(&mut self, batch: &Batch, want: Want, output: &mut Output) -> Result<()> {
        self.rounded = None;
        self.turns.forget();
        for index in 0..self.graph.segments.len() {
            let segment = self.graph.segments[index].clone();
            let rows = if segment.kind == SegmentKind::Head { batch.wanted.len() } else { batch.rows.len() };
            if rows == 0 {
                return Ok(());
            }
            for node in segment.nodes() {
                let buffer_index = self.buffer_of[node.index()];
                let mut buffer = std::mem::take(&mut self.buffers[buffer_index]);
                host::resize(&mut buffer, rows * self.graph[node].width, ACTIVATIONS)?;
                self.compute(node, batch, &mut buffer)?;
                self.buffers[buffer_index] = buffer;
            }
            if self.trace {
                let rms = ops::mean_square(self.value(segment.output())).sqrt();
                log::info!("{:?}: RMS {rms:.4e} over {rows} rows", segment.kind);
            }
        }
        output.clear();
        host::reserve(
            &mut output.logits,
            batch.logit_rows(want).count() * self.graph.vocab_size(),
            "the logits",
        )?;
        output.answer(batch, want, self.value(self.graph.logits()));
        Ok(())
    }

    fn max_rows(&self) -> usize {
        MAX_ROWS
    }

    fn copy_page(&mut self, from: PageId, to: PageId) -> Result<()> {
        self.kv_layers.iter_mut().for_each(|layer| layer.copy_page(from, to));
        Ok(())
    }

    fn add_slot(&mut self) -> Result<SlotId> {
        host::require_margin(self.graph.state_bytes(), "a recurrent state")?;
        let states = self.graph.nodes.iter().filter_map(|node| match &node.op {
            Op::DeltaNet { net, .. } => Some(State::new(net)),
            _ => None,
        });
        let refusal =
            Error::OutOfHostMemory { needed: self.graph.state_bytes(), purpose: "a recurrent state" };
        self.slots.push(states.collect::<Option<_>>().ok_or(refusal)?);
        Ok(self.slots.len() as SlotId - 1)
    }

    fn copy_slot(&mut self, from: SlotId, to: SlotId) -> Result<()> {
        if let Ok([to, from]) = self.slots.get_disjoint_mut([to as usize, from as usize]) {
            to.iter_mut().zip(from).for_each(|(to, from)| to.copy_from(from));
        }
        Ok(())
    }

    fn keep_drafts(&mut self, slot: SlotId, count: usize) -> Result<()> {
        let mut states = self.slots[slot as usize].iter_mut();
        states.try_for_each(|state| state.keep_drafts(&mut self.cores.team, self.cores.kernels, count))
    }

    fn read(&mut self, held: Held) -> Result<Vec<u8>> {
        host::concat(&self.parts_of(held))
    }

    fn write(&mut self, held: Held, bytes: &[u8]) -> Result<()> {
        let places = self.parts_of(held);
        let parts = cut(bytes, places.iter().map(|place| place.len()))?;
        places.into_iter().zip(parts).for_each(|(place, part)| place.copy_from_slice(part));
        Ok(())
    }

    /// The number in its name rises with each change to [`KvLayer`] or [`State`].
    fn layout(&self) -> Layout {
        let Graph { kv_layers, kv_type, .. } = &self.graph;
        let arrays = kv_layers.iter().flat_map(|heads| [kv_type.bytes(heads.size)].repeat(2 * heads.kv));
        let pitches = Vec::from_iter(arrays);
        // A state is cleared at its first position, and takes in only its own sequence's rows.
        let scrub = move |held, length, bytes: &mut [u8]| {
            if let Held::Page(_) = held {
                scrub_page(bytes, &pitches, length);
            }
        };
        Layout { name: "CPU 2".into(), scrub: Arc::new(scrub) }
    }

    fn reads_file(&self) -> bool {
        true
    }

    fn memory(&self) -> Memory {
        let states = self.slots.len() as u64 * self.graph.state_bytes();
        let scratch: u64 =
            self.buffers.iter().map(|buffer| (buffer.capacity() * size_of::<f32>()) as u64).sum();
        Memory {
            weights: self.graph.weight_bytes(),
            kv_cache: self.kv_bytes,
            expert_cache: 0,
            scratch: scratch + states,
        }
    }

    fn describe(&self) -> String {
        let threads = self.cores.team.threads();
        format!(
            "CPU ({}, {threads} thread{})",
            self.cores.kernels.instructions.name(),
            if threads == 1 { "" } else { "s" }
        )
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
    let buffer_of = graph.ids().map(|node| {
        let is_free =
            |&tenant: &NodeId| last_reader[tenant.index()] < node && graph[tenant].width == graph[node].width;
        let buffer_index = tenants.iter().position(is_free).unwrap_or_else(|| {
            tenants.push(node);
            tenants.len() - 1
        });
        tenants[buffer_index] = node;
        buffer_index
    });
    (buffer_of.collect(), tenants.len())
}
