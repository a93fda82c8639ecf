//! A product with a matrix, and what rides on it.

use phobos_gguf::Format;

use super::Stage;
pub(in crate::gpu) use super::input::Input;
use super::tiling::{BAND, CHUNK, TALLEST_SHARED, Tiling, blocks_per_sm, tile_sizes};
use super::transform::Transform;
use crate::Result;
use crate::backend::STEADY_ROWS;
use crate::gpu::calls::{Arguments, Buffer, Calls, Grid, Place};
use crate::gpu::kernels::Variant;
use crate::gpu::parts::{Part, Piece, STRIP};
use crate::gpu::plan::{Fuser, unfusable};

pub(in crate::gpu) const RESIDUAL: Buffer = Buffer("residual");
/// What a projection of the residual gives.
pub(in crate::gpu) const WIDE: Buffer = Buffer("wide");
/// What attention or a delta net gives.
pub(in crate::gpu) const MIXED: Buffer = Buffer("mixed");
pub(in crate::gpu) const NARROWED: Buffer = Buffer("narrowed");
const ROTATED: Buffer = Buffer("rotated");

/// The names that `weights/matrix.ph` has for its parts.
const PART_NAMES: [[&str; 4]; 4] = [
    ["FORMAT_A", "OUTPUTS_A", "matrix.a", "teams.a"],
    ["FORMAT_B", "OUTPUTS_B", "matrix.b", "teams.b"],
    ["FORMAT_C", "OUTPUTS_C", "matrix.c", "teams.c"],
    ["FORMAT_D", "OUTPUTS_D", "matrix.d", "teams.d"],
];

/// A file of `outputs/`, with its settings, and its arguments, whose names start with `output.`.
#[derive(Clone)]
pub(in crate::gpu) struct Output {
    pub file: Variant,
    pub arguments: Arguments,
}

impl Output {
    pub fn store(buffer: Buffer, stack: &Stack) -> Output {
        Output::values("store", buffer.rows(stack.outputs()))
    }

    pub fn add(buffer: Buffer, stack: &Stack) -> Output {
        Output::values("add", buffer.rows(stack.outputs()))
    }

    /// SwiGLU of interleaved rows.
    pub fn gate(buffer: Buffer, stack: &Stack) -> Output {
        Output::values("gate", buffer.rows(stack.outputs() / 2))
    }

    fn values(file: &'static str, place: Place) -> Output {
        Output { file: Variant::of(file), arguments: Arguments::new().tensor("output.values", place) }
    }
}

/// The matrix of a projection: parts of the plan, one below the other.
#[derive(Clone)]
pub(in crate::gpu) struct Stack {
    /// Each part's index, format and rows.
    parts: Vec<(usize, Format, usize)>,
    /// The first output of each piece. Pieces are padded to whole strips.
    pub offsets: Vec<usize>,
}

impl Stack {
    pub fn outputs(&self) -> usize {
        self.parts.iter().map(|&(.., rows)| rows).sum()
    }

    /// Shares `blocks` out between the parts, at least one to each, so that the busiest block has the least to do.
    fn teams(&self, blocks: usize) -> Vec<usize> {
        let mut teams = vec![1; self.parts.len()];
        for _ in teams.len()..blocks {
            let load = |&index: &usize| {
                let (_, format, rows) = self.parts[index];
                // Below 3 bits a weight, unpacking sets the pace. Above 16, the device holds f16.
                let bits = (64 * format.block_bytes() / format.block_weights()).clamp(8 * 3, 8 * 16);
                let strips = rows / STRIP;
                if strips > teams[index] { strips.div_ceil(teams[index]) * bits } else { 0 }
            };
            let busiest = (0..teams.len()).rev().max_by_key(load).unwrap_or(0);
            teams[busiest] += 1;
        }
        teams
    }
}

impl Fuser<'_> {
    /// Neighbours of one format share a part.
    pub fn stack(&mut self, pieces: Vec<Piece>) -> Result<Stack> {
        let alike = pieces.chunk_by(|a, b| a.matrix.format() == b.matrix.format());
        let parts = alike.map(|pieces| self.part(Part { pieces: pieces.to_vec(), interleaved: false }));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        if parts.len() > PART_NAMES.len() {
            return unfusable(format!("a projection in {} formats", parts.len()));
        }
        Ok(self.stack_of(&parts))
    }

    pub fn stack_of(&self, parts: &[usize]) -> Stack {
        let pieces = parts.iter().flat_map(|&part| &self.parts[part].pieces);
        Stack {
            offsets: pieces.scan(0, |end, piece| Some(std::mem::replace(end, *end + piece.rows()))).collect(),
            parts: parts
                .iter()
                .map(|&part| (part, self.parts[part].format(), self.parts[part].rows()))
                .collect(),
        }
    }

    pub fn project(&mut self, name: &'static str, input: Input, stack: Stack, output: Output) {
        self.push(Projection { name, input, stack, output });
    }
}

#[derive(Clone)]
pub(in crate::gpu) struct Projection {
    /// What the pass report calls it.
    pub name: &'static str,
    pub input: Input,
    pub stack: Stack,
    pub output: Output,
}

impl Stage for Projection {
    fn call(&self, calls: &mut Calls) {
        self.call_on(calls, calls.shape.rows);
    }
}

/// The blocks of a decode stage. The persistent kernel has as many, and so runs them in one round.
pub(in crate::gpu) fn decode_blocks(calls: &Calls) -> usize {
    calls.multiprocessors
}

/// Where the loaders of `streams/bulk.ph` queue.
pub(in crate::gpu) fn queues(calls: &Calls) -> Place {
    Place::Scratch(Buffer("queues"), 128 * decode_blocks(calls).max(PART_NAMES.len()))
}

impl Projection {
    pub fn call_on(&self, calls: &mut Calls, rows: usize) {
        // Each block of decode rotates the input for itself, which is quicker than a stage for a few rows.
        if rows > STEADY_ROWS && self.input.basis.is_some() {
            Transform { input: self.input.clone(), inverse: false, to: ROTATED }.call_on(calls, rows);
            return Projection { input: Input::plain(ROTATED, self.input.width), ..self.clone() }
                .call_on(calls, rows);
        }
        let mut arguments = self.input.arguments().and(&self.output.arguments);
        for (&(part, ..), [_, _, name, _]) in self.stack.parts.iter().zip(PART_NAMES) {
            arguments = arguments.tensor(name, Place::Part(part));
        }
        if rows <= STEADY_ROWS {
            self.matvec(calls, rows, arguments)
        } else {
            self.gemm(calls, rows, arguments)
        }
    }

    fn matvec(&self, calls: &mut Calls, rows: usize, mut arguments: Arguments) {
        let teams = self.stack.teams(decode_blocks(calls));
        for (index, [.., name]) in PART_NAMES.into_iter().enumerate() {
            arguments = arguments.scalar(name, teams.get(index).map_or(0, |&blocks| blocks as i32));
        }
        let matvec = self.configure(self.input.configure(Variant::of("matvec")));
        let matvec = matvec.set("MAX_ROWS", if rows == 1 { 1 } else { STEADY_ROWS });
        let grid = Grid::Blocks([teams.iter().sum(), 1]);
        calls.call(self.name, matvec, rows, arguments.tensor("queues", queues(calls)), grid);
    }

    fn gemm(&self, calls: &mut Calls, rows: usize, arguments: Arguments) {
        let (chip, chunks) = (calls.chip, self.input.width.div_ceil(CHUNK));
        let bands = self.stack.parts.iter().map(|&(.., rows)| rows.div_ceil(BAND)).sum();
        let tiling = Tiling::choose(chip, calls.multiprocessors, rows, bands, chunks);
        let narrowed = |rows: usize| Place::Scratch(NARROWED, rows * chunks * CHUNK * size_of::<half::f16>());
        // Whichever tiling a pass has, the buffers must hold it.
        let resident = |size: usize| calls.multiprocessors * blocks_per_sm(chip, size);
        let shared_sizes = tile_sizes(chip).iter().filter(|&&size| size <= TALLEST_SHARED);
        let shared_rows = shared_sizes.map(|&size| 2 * resident(size) * size).max().unwrap_or(0);
        let arguments = (arguments.tensor("scales", Buffer("scales").rows(1)))
            .tensor("narrowed", narrowed(rows.next_multiple_of(tiling.tile_rows)))
            .tensor("sharing.sums", Place::Scratch(Buffer("shares"), shared_rows * BAND * size_of::<f32>()))
            .tensor(
                "sharing.arrived",
                Place::Scratch(Buffer("share arrivals"), resident(0) * BAND / STRIP * 4),
            )
            .scalar("sharing.tiles", tiling.shared as i32)
            .scalar("sharing.blocks", tiling.sharers as i32);
        let narrow = self.input.configure(Variant::of("narrow"));
        calls.call(self.name, narrow, rows, arguments.clone(), Grid::Declared);

        let gemm = |size: usize| {
            let gemm = self.configure(Variant::of("gemm").set("INPUTS", self.input.width));
            gemm.set("TILE_ROWS", size).set("SHARES", size <= TALLEST_SHARED)
        };
        calls.alternatives.extend(tile_sizes(chip).iter().map(|&size| gemm(size)));
        calls.call(self.name, gemm(tiling.tile_rows), rows, arguments, Grid::Blocks([tiling.blocks, 1]));
    }

    fn configure(&self, mut variant: Variant) -> Variant {
        for (&(_, format, rows), [format_name, rows_name, ..]) in self.stack.parts.iter().zip(PART_NAMES) {
            variant = variant.format(format_name, format).set(rows_name, rows);
        }
        variant.module("OUTPUT", "outputs", &self.output.file)
    }
}
