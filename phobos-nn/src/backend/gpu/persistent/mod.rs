//! The other form of decode: `kernels/common/persistent.ph`, with a pass's kernels fused into it as stages.
//!
//! Stages make the same calls for both forms. A run of their launches becomes a `table` that one launch walks.

mod table;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::{ptr, thread};

use phobos_codegen::Compiler;
use phobos_ir::device::{Device, DeviceInfo, Function, Launch, Region, Resources};
use phobos_ir::{Chip, Feature, Request, env};

use self::table::Table;
use super::calls::{Buffer, Calls, Place};
use super::kernels::{Kernels, Variant};
use super::launches::Launches;
use super::memory::{MIN_ROWS, Resident};
use super::metadata::Shape;
use super::plan::Plan;
use crate::Result;
use crate::backend::{BackendOptions, STEADY_ROWS};

/// Compiling takes longer with each body, and the greediest sets the registers of all.
const MAX_BODIES: usize = 16;
/// Where the tables are kept.
pub(super) const TABLES: Buffer = Buffer("stage tables");
/// The tables that there is room for. A pass that would need another uses the graph.
const MAX_TABLES: usize = 2 * STEADY_ROWS;

/// How a load chooses between the forms.
#[derive(Clone, Default)]
pub(crate) enum Form {
    /// As `PHOBOS_FUSED` says, or else the last tuning, or else the chip's default.
    #[default]
    Faster,
    Graph,
    /// Persistent wherever that is possible. The load notes here what became of each kernel.
    Persistent(Arc<Mutex<Vec<Attempt>>>),
}

#[derive(Clone)]
pub(crate) struct Attempt {
    pub rows: usize,
    pub request: Request,
    pub card: DeviceInfo,
    /// Why the kernel is not used.
    pub refusal: Option<String>,
}

/// A pass of decode, from the embedding to the logits.
struct Pass {
    rows: usize,
    /// Its distinct kernels.
    bodies: Vec<Variant>,
    launches: usize,
}

impl Pass {
    /// One for each size that has kernels of its own.
    fn samples(plan: &Plan, chip: Chip, multiprocessors: usize) -> Vec<Pass> {
        let sample = |shape: Shape| {
            let mut calls = Calls::new(chip, multiprocessors, shape);
            plan.body.iter().for_each(|stage| stage.call(&mut calls));
            plan.head.of_all(&mut calls);
            let (launches, mut bodies) = (calls.made.len(), Vec::new());
            for call in calls.made {
                if !bodies.contains(&call.variant) {
                    bodies.push(call.variant);
                }
            }
            Pass { rows: shape.rows, bodies, launches }
        };
        let is_decode = |shape: &Shape| shape.rows <= STEADY_ROWS && shape.decode_rows == shape.rows;
        // The host cannot take part in the middle of a kernel.
        Shape::samples(MIN_ROWS)
            .filter(|shape| is_decode(shape) && plan.offloaded.is_empty())
            .map(sample)
            .collect()
    }

    fn request(&self) -> Request {
        Variant::of("common/persistent").request().stages(self.bodies.iter().map(Variant::request))
    }

    /// Dependent launch hands over sooner than a grid barrier does. Several rows attend in two blocks to an SM,
    /// which the persistent kernel would run one after the other. The simulator runs a graph faster.
    fn is_fused_by_default(&self, card: &DeviceInfo) -> bool {
        !card.chip.has(Feature::DependentLaunch) && self.rows == 1 && !card.simulated
    }

    /// The kernel, or why the graph must serve.
    fn load<D: Device>(
        &self,
        device: &D,
        compiler: &Compiler,
        may_spill: bool,
    ) -> std::result::Result<D::Function, String> {
        if self.bodies.len() > MAX_BODIES {
            return Err(format!(
                "it has {} distinct kernels, and {MAX_BODIES} is the most",
                self.bodies.len()
            ));
        }
        let code = compiler.compile_for(&self.request(), device.info()).map_err(|error| error.to_string())?;
        let function = device.load(&code).map_err(|error| error.to_string())?;
        match function.resources() {
            resources if resources.blocks_per_sm == 0 => Err("a block of it does not fit an SM".into()),
            resources if resources.local_bytes > 0 && !may_spill => {
                Err(format!("it would spill {} bytes a thread", resources.local_bytes))
            }
            _ => Ok(function),
        }
    }
}

/// The persistent kernels that a load or a tuning may ask for on this chip.
pub(super) fn requests(plan: &Plan, chip: Chip) -> Vec<Request> {
    let passes = Pass::samples(plan, chip, 1).into_iter().filter(|pass| pass.bodies.len() <= MAX_BODIES);
    passes.map(|pass| pass.request()).filter(|request| request.lower(chip).is_ok()).collect()
}

/// The size of [`TABLES`].
pub(super) fn table_bytes(plan: &Plan, card: &DeviceInfo) -> usize {
    let passes = Pass::samples(plan, card.chip, card.multiprocessors as usize);
    MAX_TABLES * passes.iter().map(|pass| pass.launches * Table::STAGE_BYTES).max().unwrap_or(0)
}

struct Fused<F> {
    function: F,
    /// The stages' own kernels, in the order that it numbers them.
    bodies: Vec<F>,
}

impl<F: Function> Fused<F> {
    fn body_of(&self, launch: &Launch<F>) -> Option<usize> {
        let is_its = |body: &F| ptr::eq(body.contract(), launch.function().contract());
        self.bodies.iter().position(is_its).filter(|_| Table::has_room_for(launch))
    }
}

pub(super) struct Persistent<D: Device> {
    kernels: Vec<Fused<D::Function>>,
    /// Where each table is. Recorded passes refer to them, so none is ever replaced.
    tables: HashMap<Table, Region>,
    used_bytes: usize,
}

impl<D: Device> Persistent<D> {
    /// Each of these kernels takes as long to compile as many of the others, so `load_others` runs meanwhile.
    pub fn load(
        device: &D,
        plan: &Plan,
        options: &BackendOptions,
        load_others: impl FnOnce() -> Result<Kernels<D>>,
    ) -> Result<(Kernels<D>, Self)> {
        let (card, form, compiler) = (device.info(), &options.form, &options.compiler());
        let forced = match form {
            Form::Faster => env::FUSED.switch(),
            Form::Graph => Some(false),
            Form::Persistent(_) => Some(true),
        };
        // With each pass, whether the form was asked for, in which case it may spill.
        let if_wanted = |pass: Pass| {
            let tuned = || compiler.recall_verdict(&pass.request(), card).ok().flatten();
            let asked = forced.or_else(tuned);
            asked.unwrap_or(pass.is_fused_by_default(card)).then_some((pass, asked.is_some()))
        };
        let samples = Pass::samples(plan, card.chip, card.multiprocessors as usize);
        let (passes, asked): (Vec<_>, Vec<_>) = samples.into_iter().filter_map(if_wanted).unzip();
        let (others, loaded) = thread::scope(|scope| {
            let start = |(pass, may_spill)| {
                thread::Builder::new()
                    .spawn_scoped(scope, move || Pass::load(pass, device, compiler, may_spill))
            };
            let threads: Vec<_> = passes.iter().zip(asked).map(start).collect();
            let others = load_others();
            let finish = |thread: std::io::Result<thread::ScopedJoinHandle<'_, _>>| {
                let thread = thread.map_err(|error| format!("cannot start a thread: {error}"))?;
                thread.join().unwrap_or_else(|_| Err("its compiler failed".to_owned()))
            };
            (others, threads.into_iter().map(finish).collect::<Vec<_>>())
        });

        let (others, mut kernels) = (others?, Vec::new());
        for (pass, outcome) in passes.iter().zip(loaded) {
            let (rows, refusal) = (pass.rows, outcome.as_ref().err().cloned());
            if let Form::Persistent(attempts) = form {
                let attempt = Attempt { rows, request: pass.request(), card: card.clone(), refusal };
                attempts.lock().unwrap_or_else(PoisonError::into_inner).push(attempt);
            }
            match outcome {
                Ok(function) => {
                    let Resources { registers, local_bytes, .. } = function.resources();
                    log::info!(
                        "passes of {rows} rows use the persistent kernel: {registers} registers, {local_bytes} bytes spilled"
                    );
                    let bodies =
                        pass.bodies.iter().map(|body| others.get(body).cloned()).collect::<Result<_>>()?;
                    kernels.push(Fused { function, bodies });
                }
                Err(cause) => {
                    let is_forced = matches!(form, Form::Faster) && forced.is_some();
                    let level = if is_forced { log::Level::Warn } else { log::Level::Info };
                    log::log!(level, "passes of {rows} rows cannot use the persistent kernel: {cause}");
                }
            }
        }
        Ok((others, Self { kernels, tables: HashMap::new(), used_bytes: 0 }))
    }

    /// The launches, with one in place of all that a persistent kernel can take, if that is most of them. It may
    /// wait for the stream, so it is for a pass that will be recorded.
    pub fn fuse(
        &mut self,
        device: &D,
        stream: &D::Stream,
        resident: &Resident<D>,
        launches: Launches<D::Function>,
    ) -> Result<Vec<Launch<D::Function>>> {
        let Launches { mut all, failed, .. } = launches;
        let middle = all.len() / 2;
        for kernel in &self.kernels {
            let bodies: Vec<Option<usize>> = all.iter().map(|launch| kernel.body_of(launch)).collect();
            let first = bodies[..middle].iter().rposition(Option::is_none).map_or(0, |other| other + 1);
            let stages: Vec<_> =
                (bodies[first..].iter().map_while(|&body| body)).zip(&all[first..]).collect();
            if stages.len() <= middle {
                continue;
            }
            let (run, blocks) = (first..first + stages.len(), device.info().multiprocessors);
            let table = Table::new(&stages, blocks);
            if !self.tables.contains_key(&table) {
                let (start, end) = (self.used_bytes, self.used_bytes + table.bytes().len());
                let Ok(used) = resident.region(&Place::Scratch(TABLES, end), 0) else { break };
                let region = used.part(start, end - start);
                device.write(stream, region, table.bytes())?;
                self.tables.insert(table.clone(), region);
                self.used_bytes = end;
            }
            let arguments = table.arguments(self.tables[&table], failed);
            all.splice(run, [Launch::new(&kernel.function, &arguments, Some([blocks, 1, 1]))?]);
            break;
        }
        Ok(all)
    }
}
