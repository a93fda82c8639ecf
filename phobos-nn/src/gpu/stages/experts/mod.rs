//! Routed experts, with their router and any shared expert.

mod offloaded;

use half::f16;
use phobos_gguf::Format;

pub(in crate::gpu) use self::offloaded::ExpertLayer;
use self::offloaded::Offloaded;
use super::Stage;
use super::input::Input;
use super::projection::{MIXED, NARROWED, Output, Projection, Stack, WIDE, decode_blocks, queues};
use super::tiling::{BAND, CHUNK};
use crate::Result;
use crate::backend::STEADY_ROWS;
use crate::gpu::calls::{Arguments, Buffer, Calls, Grid, Place};
use crate::gpu::kernels::Variant;
use crate::gpu::offload::SLABS;
use crate::gpu::parts::{Part, Piece, STRIP};
use crate::gpu::plan::{Fuser, unfusable};
use crate::graph::{Graph, NodeId, Op};

/// A block sorts with a thread for each expert, and decode keeps the picks of all its rows in shared memory.
const MOST_EXPERTS: usize = 512;
const MOST_USED: usize = 16;
/// As `kernels/experts/seats.ph` has it.
const SEAT_ALIGNMENT: usize = 8;
/// The most seats in a tile. One with fewer costs less.
const TILE_ROWS: usize = 64;

const SCORES: Buffer = Buffer("expert scores");
/// The shared expert's gate and up.
const SHARED_HIDDEN: Buffer = Buffer("shared expert");
// The large buffers are those that attention has finished with, which lets a pass have more rows.
/// The inputs of the first projection, and later the results of the second.
const SEATED: Buffer = WIDE;
/// The results of the first projection, and later those of the shared expert.
const HIDDEN: Buffer = MIXED;

/// The names that `kernels/experts/weights.ph` has for its parts.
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
            variant.set("COUNT", self.count),
            |variant, (&(_, format, rows), [format_name, rows_name, _])| {
                variant.format(format_name, format).set(rows_name, rows)
            },
        )
    }

    fn arguments(&self) -> Arguments {
        if self.cached.is_some() {
            return Arguments::new()
                .tensor("experts.slabs", SLABS)
                .tensor("experts.homes", offloaded::homes(self.count));
        }
        let named = self.parts.iter().zip(PART_NAMES);
        named.fold(Arguments::new(), |all, (&(part, ..), [.., name])| all.tensor(name, Place::Part(part)))
    }

    fn bands(&self) -> usize {
        self.parts.iter().map(|&(.., rows)| rows.div_ceil(BAND)).sum()
    }
}

struct SharedExpert {
    /// Its second projection, as many rows run it. The first rides on the router.
    down: Projection,
    part: usize,
    format: Format,
}

struct Experts {
    /// The normed residual.
    input: Input,
    /// What the first projection leaves for the second, by pick.
    hidden: Input,
    gate_up: Matrices,
    down: Matrices,
    shared: Option<SharedExpert>,
    count: usize,
    used: usize,
    offloaded: Option<Offloaded>,
}

/// The routed experts in an update of the residual, and what is added to them.
fn terms(graph: &Graph, update: NodeId) -> (NodeId, Option<NodeId>) {
    match graph[update].op {
        Op::Add { left, right } => (left, Some(right)),
        _ => (update, None),
    }
}

pub(in crate::gpu) fn matches(graph: &Graph, update: NodeId) -> bool {
    matches!(graph[terms(graph, update).0].op, Op::Experts { .. })
}

pub(in crate::gpu) fn fuse(fuser: &mut Fuser, update: NodeId) -> Result<()> {
    let graph = fuser.graph;
    let (routed, shared) = terms(graph, update);
    let Op::Experts { input: normed, scores, experts } = graph[routed].op else {
        return unfusable("this model's experts");
    };
    let (count, used) = (experts.count, experts.used);
    if count > MOST_EXPERTS || used > MOST_USED {
        return unfusable(format!(
            "{used} experts of {count}: they take up to {MOST_USED} of {MOST_EXPERTS}"
        ));
    }

    let shared = shared.map(|gated| shared_expert(fuser, gated)).transpose()?;
    let products = match shared {
        Some(([gate, up, scalar], _)) => vec![gate, up, scores, scalar],
        None => vec![scores],
    };
    let (source, pieces) = fuser.products(&products)?;
    let input = fuser.input(source)?;
    if source != normed || input.norm.is_none() || input.update.is_some() || input.basis.is_some() {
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
    let hidden = Input::plain(HIDDEN, graph[experts.down].cols());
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
        let (input, stack) = (Input::plain(SHARED_HIDDEN, graph[hidden].width), fuser.stack_of(&[part]));
        let output = Output::store(HIDDEN, &stack);
        let down = Projection { name: "shared", input: input.gated(), stack, output };
        return Ok(([gate, up, scalar], SharedExpert { down, part, format: graph[weight].format() }));
    }
    unfusable("this model's shared expert")
}

impl Stage for Experts {
    fn call(&self, calls: &mut Calls) {
        let rows = calls.shape.rows;
        match &self.offloaded {
            Some(offloaded) => self.hand_over(calls, offloaded),
            None if rows <= STEADY_ROWS => self.stream(calls, &self.input, true),
            None => {
                let choose = self.choosing("experts_choose").set("COUNT", self.count);
                calls.call("route", choose, rows, self.routing(), Grid::Declared);
                self.group(calls);
            }
        }
    }
}

impl Experts {
    fn shared_width(&self) -> usize {
        self.shared.as_ref().map_or(0, |shared| shared.down.input.width)
    }

    fn shared_hidden(&self) -> Place {
        SHARED_HIDDEN.rows(2 * self.shared_width())
    }

    fn scores(&self) -> Place {
        SCORES.rows(self.count.next_multiple_of(STRIP) + STRIP * usize::from(self.shared.is_some()))
    }

    /// The projection that gives the scores, and the shared expert's gate and up.
    fn router(&self, stack: Stack) -> Projection {
        let output = Output {
            file: Variant::of("split").set("SPLIT", 2 * self.shared_width()),
            arguments: (Arguments::new().tensor("output.values", self.shared_hidden()))
                .tensor("output.rest", self.scores()),
        };
        Projection { name: "router", input: self.input.clone(), stack, output }
    }

    fn hidden_is_gated(&self) -> bool {
        self.gate_up.parts.len() > 1
    }

    fn hidden_values(&self) -> usize {
        self.hidden.width * if self.hidden_is_gated() { 2 } else { 1 }
    }

    /// A kernel with the settings of `kernels/experts/choose.ph`, but for the count.
    fn choosing(&self, file: &'static str) -> Variant {
        Variant::of(file).set("USED", self.used).set("SHARED", self.shared_width())
    }

    fn routing(&self) -> Arguments {
        (Arguments::new().tensor("scores", self.scores()))
            .tensor("picks", Buffer("picks").rows(self.used))
            .tensor("weights", Buffer("pick weights").rows(self.used))
            .tensor("homes", offloaded::homes(self.count))
    }

    /// Few rows: each stage streams the experts that any of them picked.
    fn stream(&self, calls: &mut Calls, input: &Input, adds_shared: bool) {
        let rows = calls.shape.rows;
        let grid = Grid::Blocks([decode_blocks(calls), 1]);
        let kernel = |file| self.choosing(file).set("MAX_ROWS", if rows == 1 { 1 } else { STEADY_ROWS });
        let arguments = (input.arguments().tensor("scores", self.scores()))
            .tensor("hidden", self.hidden.buffer.rows(self.used * self.hidden_values()))
            .tensor("queues", queues(calls));
        let gate_up = self.gate_up.configure(input.configure(kernel("experts_gate_up")));
        calls.call("gate_up", gate_up, rows, self.gate_up.arguments().and(&arguments), grid);

        let mut down = self.down.configure(self.hidden.configure(kernel("experts_down")));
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
    fn group(&self, calls: &mut Calls) {
        let rows = calls.shape.rows;
        let picks = rows * self.used;
        // Whatever the rows pick, these are enough. The list of tiles has an empty one to end it.
        let visited = self.count.min(picks);
        let seats = picks + visited * (SEAT_ALIGNMENT - 1) + TILE_ROWS;
        let tiles = visited + picks / TILE_ROWS + 1;

        let by_seat = |buffer, bytes: usize| Place::Scratch(buffer, seats * bytes);
        let narrowed =
            |buffer, width: usize| by_seat(buffer, width.next_multiple_of(CHUNK) * size_of::<f16>());
        let hidden = by_seat(self.hidden.buffer, self.hidden_values() * size_of::<f32>());
        let arguments = (self.routing().extent("SEATS", seats))
            .tensor("seats", Buffer("seats").rows(self.used))
            .tensor("tiles", Place::Scratch(Buffer("tiles"), tiles * size_of::<[i32; 4]>()))
            .tensor("scales", by_seat(Buffer("seat scales"), size_of::<f32>()))
            .tensor("hidden", hidden.clone())
            .tensor("results", by_seat(SEATED, self.input.width * size_of::<f16>()))
            .tensor("shared_results", HIDDEN.rows(self.input.width))
            .tensor("residual", self.residual());

        let sort = Variant::of("experts_sort").set("TILE_ROWS", TILE_ROWS);
        calls.call("route", sort, rows, arguments.clone(), Grid::Declared);

        for first in [true, false] {
            let (name, input, matrices, buffer) = match first {
                true => ("gate_up", &self.input, &self.gate_up, SEATED),
                false => ("down", &self.hidden, &self.down, NARROWED),
            };
            // The second projection's input has a row for each seat.
            let own = match first {
                true => Arguments::new(),
                false => Arguments::new().extent("ROWS", seats).tensor("input.values", hidden.clone()),
            };
            let arguments = (own.and(&input.arguments()).and(&matrices.arguments()).and(&arguments))
                .tensor("narrowed", narrowed(buffer, input.width));
            let narrow = input.configure(Variant::of("experts_narrow")).set("SEATED", !first);
            let narrow = narrow.set("PICKS_A_ROW", if first { self.used } else { 1 });
            calls.call(name, narrow, rows, arguments.clone(), Grid::Declared);

            let gemm = Variant::of("experts_gemm").set("INPUTS", input.width).set("FIRST", first);
            let gemm = matrices.configure(gemm).set("TILE_ROWS", TILE_ROWS);
            calls.call(name, gemm, rows, arguments, Grid::Resident(tiles * matrices.bands()));
        }

        if let Some(shared) = &self.shared {
            shared.down.call_on(calls, rows);
        }
        let combine =
            self.choosing("experts_combine").set("COUNT", self.count).set("WIDTH", self.input.width);
        calls.call(
            "combine",
            combine.set("CACHED", self.offloaded.is_some()),
            rows,
            arguments,
            Grid::Declared,
        );
    }
}
