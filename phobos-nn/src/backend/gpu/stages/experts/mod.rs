//! Routed experts, with their router and any shared expert.

mod offloaded;

use half::f16;
use phobos_gguf::Format;

pub(in crate::backend::gpu) use self::offloaded::ExpertLayer;
use self::offloaded::Offloaded;
use super::Stage;
use super::projection::{
    ACTIVATIONS, Epilogue, MIXER_OUTPUT, Projection, Stack, WIDE, decode_blocks, queues,
};
use super::prologue::Prologue;
use crate::Result;
use crate::backend::STEADY_ROWS;
use crate::backend::gpu::calls::{Arguments, Buffer, Calls, Grid, Place};
use crate::backend::gpu::kernels::Variant;
use crate::backend::gpu::offload::SLABS;
use crate::backend::gpu::parts::{Part, Piece};
use crate::backend::gpu::plan::{Fuser, unfusable};
use crate::backend::kernel_constants::linear::{K_CHUNK, TILE_M};
use crate::backend::kernel_constants::moe::{MAX_EXPERTS, SORT_ALIGNMENT, TILE_WORDS, score_pitch};
use crate::graph::{Graph, NodeId, Op};

/// Decode keeps the picks of all its rows in shared memory.
const MAX_TOP_K: usize = 16;
/// The most sorted rows in a tile. One with fewer costs less.
const TILE_N: usize = 64;

const SCORES: Buffer = Buffer("expert scores");
/// The shared expert's gate and up.
const SHARED_HIDDEN: Buffer = Buffer("shared expert");
// The large buffers are those that attention has finished with, which lets a pass have more rows.
/// The inputs of the first projection, and later the results of the second.
const SORTED: Buffer = WIDE;
/// The results of the first projection, and later those of the shared expert.
const HIDDEN: Buffer = MIXER_OUTPUT;

/// The names that `kernels/moe/weights.ph` has for its parts.
const PART_NAMES: [[&str; 3]; 2] =
    [["FORMAT_A", "OUTPUTS_A", "experts.a"], ["FORMAT_B", "OUTPUTS_B", "experts.b"]];

/// One projection of every expert.
struct Matrices {
    /// Each part's index and format, and the rows that one expert has in it.
    parts: Vec<(usize, Format, usize)>,
    count: usize,
    /// If they are in slots of the cache, whether they are the second projection. The indices then mean nothing.
    cached: Option<bool>,
}

impl Matrices {
    fn new(fuser: &mut Fuser, pieces: Vec<Piece>, count: usize) -> Result<Matrices> {
        // Rows can alternate only within one format.
        let alike = pieces.chunk_by(|a, b| a.matrix.format() == b.matrix.format());
        let parts = alike.map(|pieces| {
            let part = Part { pieces: pieces.to_vec(), interleaved: true };
            let (format, rows) = (part.format(), part.rows() / count);
            Ok((fuser.part(part)?, format, rows))
        });
        Ok(Matrices { parts: parts.collect::<Result<_>>()?, count, cached: None })
    }

    fn configure(&self, variant: Variant) -> Variant {
        let variant = self
            .cached
            .iter()
            .fold(variant, |variant, is_down| variant.set("CACHED", true).set("IS_DOWN", is_down));
        self.parts.iter().zip(PART_NAMES).fold(
            variant.set("EXPERTS", self.count),
            |variant, (&(_, format, rows), [format_name, rows_name, _])| {
                variant.format(format_name, format).set(rows_name, rows)
            },
        )
    }

    fn arguments(&self) -> Arguments {
        if self.cached.is_some() {
            return Arguments::new()
                .tensor("experts.slabs", SLABS)
                .tensor("experts.expert_map", offloaded::expert_map(self.count));
        }
        let named = self.parts.iter().zip(PART_NAMES);
        named.fold(Arguments::new(), |all, (&(part, ..), [.., name])| all.tensor(name, Place::Part(part)))
    }

    fn m_tiles(&self) -> usize {
        self.parts.iter().map(|&(.., rows)| rows.div_ceil(TILE_M)).sum()
    }
}

struct SharedExpert {
    /// Its down projection, as many rows run it. Its gate and up are stacked with the router.
    down: Projection,
    part: usize,
    format: Format,
}

struct Experts {
    /// The normed residual.
    input: Prologue,
    /// What the first projection leaves for the second, by pick.
    hidden: Prologue,
    gate_up: Matrices,
    down: Matrices,
    shared: Option<SharedExpert>,
    count: usize,
    used: usize,
    offloaded: Option<Offloaded>,
}

/// The routed experts in a branch of the residual, and what is added to them.
fn terms(graph: &Graph, branch: NodeId) -> (NodeId, Option<NodeId>) {
    match graph[branch].op {
        Op::Add { left, right } => (left, Some(right)),
        _ => (branch, None),
    }
}

pub(in crate::backend::gpu) fn matches(graph: &Graph, branch: NodeId) -> bool {
    matches!(graph[terms(graph, branch).0].op, Op::Experts { .. })
}

pub(in crate::backend::gpu) fn fuse(fuser: &mut Fuser, branch: NodeId) -> Result<()> {
    let graph = fuser.graph;
    let (routed, shared) = terms(graph, branch);
    let Op::Experts { input: normed, scores, experts } = graph[routed].op else {
        return unfusable("this model's experts");
    };
    let (count, used) = (experts.count, experts.used);
    if count > MAX_EXPERTS || used > MAX_TOP_K {
        return unfusable(format!("{used} experts of {count}: they take up to {MAX_TOP_K} of {MAX_EXPERTS}"));
    }

    let shared = shared.map(|gated| shared_expert(fuser, gated)).transpose()?;
    let products = match shared {
        Some(([gate, up, scalar], _)) => vec![gate, up, scores, scalar],
        None => vec![scores],
    };
    let (source, pieces) = fuser.products(&products)?;
    let input = fuser.input(source)?;
    if source != normed || input.norm.is_none() || input.branch.is_some() || input.hadamard.is_some() {
        return unfusable("experts of anything but the normed residual");
    }
    let first_part = fuser.parts.len();
    let mut gate_up = Matrices::new(fuser, vec![fuser.piece(experts.gate), fuser.piece(experts.up)], count)?;
    let mut down = Matrices::new(fuser, vec![fuser.piece(experts.down)], count)?;
    let offloaded = fuser.offloaded.as_mut().map(|layers| {
        (gate_up.cached, down.cached) = (Some(false), Some(true));
        let matrices = [experts.gate, experts.up, experts.down].map(|weight| graph[weight].clone());
        let layer = ExpertLayer { matrices, parts: fuser.parts.split_off(first_part), count, used };
        layers.push(layer.clone());
        (layers.len() - 1, layer)
    });
    let hidden = Prologue::plain(HIDDEN, graph[experts.down].cols());
    let hidden = if gate_up.parts.len() > 1 { hidden.gated() } else { hidden };
    let shared = shared.map(|(_, down)| down);
    let mut stage = Experts { input, hidden, gate_up, down, shared, count, used, offloaded: None };

    let router = fuser.stack(pieces)?;
    fuser.push(stage.router(router));
    stage.offloaded = offloaded.map(|(index, layer)| Offloaded { index, layer });
    fuser.push(stage);
    Ok(())
}

/// The products of the normed residual that a shared expert needs (gate, up, and the gate of its result), and the rest.
fn shared_expert(fuser: &mut Fuser, gated: NodeId) -> Result<([NodeId; 3], SharedExpert)> {
    let graph = fuser.graph;
    if let Op::SigmoidGate { input: result, gate: scalar } = graph[gated].op
        && graph[scalar].width == 1
        && let Op::MatMul { input: hidden, weight } = graph[result].op
        && let Op::SwiGlu { gate, up } = graph[hidden].op
    {
        let part = fuser.part(Part { pieces: vec![fuser.piece(weight)], interleaved: false })?;
        let (input, stack) = (Prologue::plain(SHARED_HIDDEN, graph[hidden].width), fuser.stack_of(&[part]));
        let epilogue = Epilogue::store(HIDDEN, &stack);
        let down = Projection { name: "shared", prologue: input.gated(), stack, epilogue };
        return Ok(([gate, up, scalar], SharedExpert { down, part, format: graph[weight].format() }));
    }
    unfusable("this model's shared expert")
}

impl Stage for Experts {
    fn call(&self, calls: &mut Calls) {
        let rows = calls.shape.rows;
        match &self.offloaded {
            Some(offloaded) => self.call_offloaded(calls, offloaded),
            None if rows <= STEADY_ROWS => self.matvec(calls, &self.input, true),
            None => {
                let route = self.with_top_k("moe/route").set("EXPERTS", self.count);
                calls.call("route", route, rows, self.routing(), Grid::Declared);
                self.grouped_gemm(calls);
            }
        }
    }
}

impl Experts {
    fn shared_width(&self) -> usize {
        self.shared.as_ref().map_or(0, |shared| shared.down.prologue.width)
    }

    fn shared_hidden(&self) -> Place {
        SHARED_HIDDEN.rows(2 * self.shared_width())
    }

    fn scores(&self) -> Place {
        SCORES.rows(score_pitch(self.count, self.shared.is_some()))
    }

    /// The projection that gives the scores, and the shared expert's gate and up.
    fn router(&self, stack: Stack) -> Projection {
        let epilogue = Epilogue {
            file: Variant::of("linear/epilogues/split").set("SPLIT", 2 * self.shared_width()),
            arguments: (Arguments::new().tensor("epilogue.values", self.shared_hidden()))
                .tensor("epilogue.rest", self.scores()),
        };
        Projection { name: "router", prologue: self.input.clone(), stack, epilogue }
    }

    fn hidden_is_gated(&self) -> bool {
        self.gate_up.parts.len() > 1
    }

    fn hidden_values(&self) -> usize {
        self.hidden.width * if self.hidden_is_gated() { 2 } else { 1 }
    }

    /// A kernel with the settings of `kernels/moe/top_k.ph`, but for the count.
    fn with_top_k(&self, file: &'static str) -> Variant {
        Variant::of(file).set("TOP_K", self.used).set("SHARED_WIDTH", self.shared_width())
    }

    fn topk_ids(&self) -> Place {
        Buffer("topk_ids").rows(self.used)
    }

    fn routing(&self) -> Arguments {
        (Arguments::new().tensor("scores", self.scores()).tensor("topk_ids", self.topk_ids()))
            .tensor("topk_weights", Buffer("topk_weights").rows(self.used))
    }

    /// Few rows: each kernel reads once the experts that any of them picked.
    fn matvec(&self, calls: &mut Calls, input: &Prologue, adds_shared: bool) {
        let rows = calls.shape.rows;
        let grid = Grid::Blocks([decode_blocks(calls), 1]);
        let kernel = |file| self.with_top_k(file).set("MAX_ROWS", if rows == 1 { 1 } else { STEADY_ROWS });
        let arguments = (Arguments::new().tensor("scores", self.scores()))
            .tensor("hidden", self.hidden.buffer.rows(self.used * self.hidden_values()))
            .tensor("queues", queues(calls));
        let gate_up = self.gate_up.configure(input.configure(kernel("moe/gate_up")));
        calls.call(
            "gate_up",
            gate_up,
            rows,
            self.gate_up.arguments().and(&input.arguments()).and(&arguments),
            grid,
        );

        let mut down = self.down.configure(self.hidden.configure(kernel("moe/down")));
        let mut arguments = self.down.arguments().and(&arguments);
        if let Some(shared) = &self.shared {
            down = down.format("SHARED_FORMAT", shared.format).set("ADDS_SHARED", adds_shared);
            arguments = (arguments.tensor("shared_expert.hidden", self.shared_hidden()))
                .tensor("shared_expert.weights", Place::Part(shared.part));
        }
        calls.call("down", down, rows, arguments.tensor("residual", self.residual()), grid);
    }

    fn residual(&self) -> Place {
        self.input.buffer.rows(self.input.width)
    }

    /// Many rows, once they have chosen: their picks are sorted by expert, and multiplied in tiles.
    fn grouped_gemm(&self, calls: &mut Calls) {
        let rows = calls.shape.rows;
        let picks = rows * self.used;
        // Whatever the rows pick, these are enough. The list of tiles has an empty one to end it.
        let active = self.count.min(picks);
        let sorted_rows = picks + active * (SORT_ALIGNMENT - 1) + TILE_N;
        let tiles = active + picks / TILE_N + 1;

        let by_sorted_row = |buffer, bytes: usize| Place::Scratch(buffer, sorted_rows * bytes);
        let activations =
            |buffer, width: usize| by_sorted_row(buffer, width.next_multiple_of(K_CHUNK) * size_of::<f16>());
        let hidden = by_sorted_row(self.hidden.buffer, self.hidden_values() * size_of::<f32>());
        let results = by_sorted_row(SORTED, self.input.width * size_of::<f16>());
        let tile_list = Place::Scratch(Buffer("tiles"), tiles * size_of::<[i32; TILE_WORDS]>());
        let order = Arguments::new().tensor("sorted_rows", Buffer("sorted_rows").rows(self.used));
        let scales = (Arguments::new().extent("SORTED_ROWS", sorted_rows))
            .tensor("scales", by_sorted_row(Buffer("sorted scales"), size_of::<f32>()));

        let arguments = order.clone().tensor("topk_ids", self.topk_ids()).tensor("tiles", tile_list.clone());
        calls.call("route", Variant::of("moe/sort").set("TILE_N", TILE_N), rows, arguments, Grid::Declared);

        for is_gate_up in [true, false] {
            let (name, input, matrices, buffer) = match is_gate_up {
                true => ("gate_up", &self.input, &self.gate_up, SORTED),
                false => ("down", &self.hidden, &self.down, ACTIVATIONS),
            };
            let (prologue, output) = match is_gate_up {
                true => (input.arguments(), Arguments::new().tensor("hidden", hidden.clone())),
                // The down projection's input is in sorted order already.
                false => (
                    input.arguments_for(hidden.clone()).extent("ROWS", sorted_rows),
                    Arguments::new().tensor("results", results.clone()),
                ),
            };
            let converted = scales.clone().tensor("activations", activations(buffer, input.width));
            let permute = input.configure(Variant::of("moe/permute")).set("IS_SORTED", !is_gate_up);
            let permute = permute.set("PICKS_PER_ROW", if is_gate_up { self.used } else { 1 });
            calls.call(name, permute, rows, prologue.and(&order).and(&converted), Grid::Declared);

            let gemm = Variant::of("moe/gemm").set("INPUTS", input.width).set("IS_GATE_UP", is_gate_up);
            let gemm = matrices.configure(gemm).set("TILE_N", TILE_N);
            let arguments =
                converted.and(&matrices.arguments()).and(&output).tensor("tiles", tile_list.clone());
            calls.call(name, gemm, rows, arguments, Grid::Resident(tiles * matrices.m_tiles()));
        }

        let mut arguments = (self.routing().and(&order).and(&scales).tensor("results", results))
            .tensor("residual", self.residual());
        if let Some(shared) = &self.shared {
            shared.down.call_on(calls, rows);
            arguments = arguments.tensor("shared_results", HIDDEN.rows(self.input.width));
        }
        if self.offloaded.is_some() {
            arguments = arguments.tensor("expert_map", offloaded::expert_map(self.count));
        }
        let combine =
            self.with_top_k("moe/combine").set("EXPERTS", self.count).set("WIDTH", self.input.width);
        calls.call(
            "combine",
            combine.set("CACHED", self.offloaded.is_some()),
            rows,
            arguments,
            Grid::Declared,
        );
    }
}
