//! Turns a plan's stages into launches, for a given number of rows.

use std::ops::Range;

use phobos_ir::device::{Device, DeviceInfo, Function, Launch, Region};

use super::brief::Brief;
use super::kernels::{Arguments, Kernels, Variant};
use super::memory::{ATTENTION_SPLITS, Resident, narrowed_bytes};
use super::plan::{Buffer, Input, Output, Plan, Projection, Stage};
use super::routes::{self, DECODE_ROWS};
use crate::Result;
use crate::graph::Heads;

/// Launches in order, with the stage that each belongs to.
pub(super) struct Launches<F> {
    pub all: Vec<Launch<F>>,
    pub stages: Vec<&'static str>,
}

pub(super) struct Launcher<'a, D: Device> {
    plan: &'a Plan,
    kernels: &'a Kernels<D>,
    resident: &'a Resident<D>,
    device: &'a DeviceInfo,
    brief: &'a Brief,
    launches: Launches<D::Function>,
}

impl<'a, D: Device> Launcher<'a, D> {
    pub fn new(
        plan: &'a Plan,
        kernels: &'a Kernels<D>,
        resident: &'a Resident<D>,
        device: &'a DeviceInfo,
        brief: &'a Brief,
    ) -> Self {
        Self {
            plan,
            kernels,
            resident,
            device,
            brief,
            launches: Launches { all: Vec::new(), stages: Vec::new() },
        }
    }

    pub fn finish(self) -> Launches<D::Function> {
        self.launches
    }

    fn section(&self, words: Range<usize>) -> Region {
        Brief::region(self.resident.scratch.brief, words)
    }

    /// What any kernel may ask for.
    fn common(&self, rows: usize) -> Arguments {
        Arguments::default()
            .extent("ROWS", rows)
            .tensor("failed", self.section(self.brief.failed.clone()))
            .tensor("places", self.section(self.brief.places.clone()))
    }

    fn push(
        &mut self,
        stage: &'static str,
        variant: &Variant,
        arguments: &Arguments,
        blocks: Option<[usize; 2]>,
    ) -> Result<()> {
        let grid = blocks.map(|[x, y]| [x as u32, y as u32, 1]);
        self.launches.all.push(arguments.launch(self.kernels.get(variant)?, grid)?);
        self.launches.stages.push(stage);
        Ok(())
    }

    /// Every layer, for `rows` rows that make up so many `runs`.
    pub fn body(&mut self, rows: usize, runs: usize) -> Result<()> {
        let (plan, resident) = (self.plan, self.resident);
        plan.body.iter().try_for_each(|stage| match *stage {
            Stage::Embed(part) => {
                let arguments = (self.common(rows).tensor("table", resident.weights.parts[part]))
                    .tensor("residual", resident.scratch.rows(Buffer::Residual, rows, plan.width));
                self.push("embed", &routes::embed(&plan.parts[part]), &arguments, None)
            }
            Stage::Project(ref projection) => self.project(projection, rows),
            Stage::Attend { layer, heads } => self.attend(layer, heads, rows, runs),
        })
    }

    /// The logits of the first `rows` rows of `source`.
    pub fn head(&mut self, source: Buffer, rows: usize) -> Result<()> {
        let head = &self.plan.head;
        self.project(&Projection { input: Input { buffer: source, ..head.input }, ..head.clone() }, rows)
    }

    /// Gathers some of the wanted rows from a residual of `rows`.
    pub fn select(&mut self, rows: usize, wanted: Range<usize>) -> Result<()> {
        let (scratch, start) = (&self.resident.scratch, self.brief.wanted.start);
        let arguments = Arguments::default()
            .extent("WIDTH", self.plan.width)
            .tensor("residual", scratch.rows(Buffer::Residual, rows, self.plan.width))
            .tensor("wanted", self.section(start + wanted.start..start + wanted.end))
            .tensor("selected", scratch.rows(Buffer::Selected, wanted.len(), self.plan.width));
        self.push("head", &routes::select(), &arguments, None)
    }

    /// Chooses a token from each row of logits, as these rows of the answer.
    pub fn greedy(&mut self, answers: Range<usize>) -> Result<()> {
        let (rows, start) = (answers.len(), self.brief.best.start);
        let arguments = (self.common(rows).scalar("vocabulary", self.plan.vocabulary as i32))
            .tensor(
                "logits",
                self.resident.scratch.rows(Buffer::Logits, rows, self.plan.outputs(&self.plan.head)),
            )
            .tensor("best", self.section(start + 2 * answers.start..start + 2 * answers.end));
        self.push("head", &routes::greedy(), &arguments, None)
    }

    fn attend(&mut self, layer: usize, heads: Heads, rows: usize, runs: usize) -> Result<()> {
        let scratch = &self.resident.scratch;
        let arguments = (self.common(rows).extent("RUNS", runs).extent("SPLITS", ATTENTION_SPLITS))
            .tensor("queries", scratch.queries)
            .tensor("cache", self.resident.caches[layer])
            .tensor("runs", self.section(self.brief.runs.clone()))
            .tensor("tables", scratch.brief.part(4 * self.brief.tables, usize::MAX))
            .tensor("by_block", scratch.attention_results)
            .tensor("arrived", scratch.attention_arrivals)
            .tensor("attended", scratch.rows(Buffer::Attended, rows, heads.query_width()));
        // A block for each SM, and at least one for each crew of query heads.
        let crews = heads.kv * heads.group().div_ceil(8);
        let blocks =
            (rows <= DECODE_ROWS).then(|| [(self.device.multiprocessors as usize).max(2 * crews), rows]);
        self.push("attend", &routes::attend(heads, rows), &arguments, blocks)
    }

    fn project(&mut self, projection: &Projection, rows: usize) -> Result<()> {
        let (plan, name) = (self.plan, projection.name);
        let multiprocessors = self.device.multiprocessors as usize;
        let arguments = self.operands(projection, rows);
        if rows <= DECODE_ROWS {
            let arguments = arguments.tensor("queues", self.resident.scratch.queues);
            let blocks = routes::matvec_blocks(self.device);
            return self.push(name, &routes::matvec(plan, projection, rows), &arguments, Some([blocks, 1]));
        }
        let (tile_rows, tiles) = routes::tiling(plan, projection, rows, self.device);
        let scratch = &self.resident.scratch;
        let narrowed = scratch
            .narrowed
            .part(0, narrowed_bytes(rows.next_multiple_of(tile_rows), plan.inputs(projection)));
        let arguments = arguments.tensor("narrowed", narrowed).tensor("scales", scratch.scales);
        self.push(name, &routes::narrow(plan, projection), &arguments, None)?;
        let gemm = routes::gemm(plan, projection, tile_rows);
        let resident_blocks =
            multiprocessors * self.kernels.get(&gemm)?.resources().blocks_per_sm.max(1) as usize;
        self.push(name, &gemm, &arguments, Some([tiles.min(resident_blocks), 1]))
    }

    fn operands(&self, projection: &Projection, rows: usize) -> Arguments {
        let Resident { weights, caches, scratch, .. } = self.resident;
        let Input { buffer, norm, gated } = projection.input;
        let (inputs, outputs) = (self.plan.inputs(projection), self.plan.outputs(projection));
        let (gain, epsilon) =
            norm.map_or((Region::default(), 0.0), |(gain, epsilon)| (weights.gains[gain], epsilon));
        let mut arguments = (self.common(rows).tensor("input.gain", gain).scalar("input.epsilon", epsilon))
            .tensor("input.values", scratch.rows(buffer, rows, if gated { 2 * inputs } else { inputs }));
        for (&part, name) in projection.matrix.iter().zip(["matrix.a", "matrix.b", "matrix.c"]) {
            arguments = arguments.tensor(name, weights.parts[part]);
        }
        match projection.output {
            Output::Store(buffer) => arguments.tensor("output.values", scratch.rows(buffer, rows, outputs)),
            Output::AddToResidual => {
                arguments.tensor("output.values", scratch.rows(Buffer::Residual, rows, outputs))
            }
            Output::Gate => {
                arguments.tensor("output.values", scratch.rows(Buffer::Hidden, rows, outputs / 2))
            }
            Output::Rotate { layer, rope, .. } => arguments
                .tensor("output.queries", scratch.queries)
                .tensor("output.cache", caches[layer])
                .tensor("output.places", self.section(self.brief.places.clone()))
                .tensor("output.rates", weights.rates[rope]),
        }
    }
}
