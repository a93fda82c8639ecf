//! Gathers what warps report into their blocks' logs, and chooses the blocks that a trace keeps.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::log::{Log, Record};
use super::moment::{Moment, Step};
use super::probes::{Probe, Probes, Site};
use crate::device::Launch;
use crate::ir::Base;
use crate::sim::Function;
use crate::sim::block::Block;
use crate::sim::fault::{Failure, thread_of};
use crate::sim::grid::block_index;
use crate::sim::lanes::LANES;
use crate::sim::program::Program;
use crate::sim::warp::{State, Warp};

/// Blocks are kept step by step until the trace has this weight, and so are the last block and one at fault.
const DETAILED_WEIGHT: usize = 130_000;

/// Of the other blocks, up to this many, evenly spaced, are kept as one step each, until this weight.
const SUMMARIES: u64 = 1024;
const TOTAL_WEIGHT: usize = 400_000;

/// Why the run stopped.
#[derive(Serialize)]
pub(super) struct Fault {
    pub message: String,
    /// The memory, and the byte of it, which may lie outside.
    byte: Option<(usize, isize)>,
    /// The place at fault, and then the other half of a race or the other waits of a deadlock.
    parties: Vec<Party>,
}

#[derive(Serialize)]
struct Party {
    block: [u32; 3],
    thread: Option<usize>,
    line: u32,
}

pub(in crate::sim) struct Recorder {
    pub(super) probes: Probes,
    memories: FxHashMap<Base, usize>,
    grid: [u32; 3],
    warps: usize,
    /// The log of the block that is running.
    log: Log,
    /// The first instruction of the turn that is running.
    turn: Option<Site>,
    /// Those of the other blocks, by their place in the order of starting.
    logs: BTreeMap<u64, Log>,
    weight: usize,
    leaves_blocks_out: bool,
    pub(super) fault: Option<Fault>,
}

impl Recorder {
    pub fn new(launch: &Launch<Function>, probes: Probes, memories: FxHashMap<Base, usize>) -> Self {
        Self {
            probes,
            memories,
            grid: launch.grid(),
            warps: (launch.function().program.kernel.contract.threads as usize).div_ceil(LANES),
            log: Log::default(),
            turn: None,
            logs: BTreeMap::new(),
            weight: 0,
            leaves_blocks_out: false,
            fault: None,
        }
    }

    fn number(&self, block: [u32; 3]) -> u64 {
        let ([x, y, z], [width, height, _]) = (block.map(u64::from), self.grid.map(u64::from));
        x + width * (y + height * z)
    }

    /// Starts on some turns of a block.
    pub fn enter(&mut self, block: &Block) {
        self.log = self.logs.remove(&self.number(block.state.index)).unwrap_or_default();
    }

    /// Ends them.
    pub fn leave(&mut self, block: &Block) {
        let (number, mut log) = (self.number(block.state.index), std::mem::take(&mut self.log));
        log.ended = block.has_ended() && block.loose_end().is_none();
        if let Some(log) = if log.ended { self.sample(number, log) } else { Some(log) } {
            self.logs.insert(number, log);
        }
    }

    /// What is kept of a block that will run no more.
    fn sample(&mut self, number: u64, mut log: Log) -> Option<Log> {
        log.close_moment();
        let blocks: u64 = self.grid.map(u64::from).iter().product();
        let kept = match number {
            _ if self.weight < DETAILED_WEIGHT || number == blocks - 1 => log,
            _ if self.weight < TOTAL_WEIGHT && number.is_multiple_of(blocks.div_ceil(SUMMARIES)) => {
                log.summary()
            }
            _ => {
                self.leaves_blocks_out = true;
                return None;
            }
        };
        self.weight += kept.weight();
        Some(kept)
    }

    /// Notes what a warp reports, or says that its turn must end first.
    #[inline(never)]
    pub fn probe(&mut self, index: u32, warp: &Warp) -> bool {
        match self.probes.list[index as usize] {
            Probe::Start(site) => return self.start(site, warp),
            Probe::Change { variable, register, slot } => {
                let ty = self.probes.variables[variable].element;
                if let Some(moment) = &mut self.log.open {
                    let change = moment.changes.entry((variable, warp.index, register)).or_default();
                    change.set(warp.active, |lane| warp.bits(slot, ty, lane));
                }
            }
        }
        true
    }

    /// A turn keeps to one line, and a meeting of warps has a turn to itself.
    fn start(&mut self, site: Site, warp: &Warp) -> bool {
        match self.turn {
            Some(_) if site.meets || site.ends_round => return false,
            Some(first) if site.line != first.line || first.meets && site.op.is_some() => return false,
            Some(_) => {}
            None => {
                let joins =
                    |it: &Moment| (it.line, it.meets) == (site.line, site.meets) && !it.has(warp.index);
                if !self.log.open.as_ref().is_some_and(joins) {
                    self.log.close_moment();
                }
                self.turn = Some(site);
            }
        }
        self.log.open.get_or_insert_with(|| Moment::new(site, self.warps)).count(
            site,
            warp.index,
            warp.active,
        );
        true
    }

    #[inline(never)]
    pub fn touch(&mut self, base: Base, offset: usize, bytes: usize, wrote: bool) {
        if let (Some(moment), Some(&memory)) = (&mut self.log.open, self.memories.get(&base)) {
            moment.touches.entry((memory, wrote)).or_default().add(offset..offset + bytes);
        }
    }

    pub fn end_turn(&mut self, block: &Block) {
        self.turn = None;
        let letter = |warp: &Warp| match warp.state {
            State::Ready => 'r',
            State::AtBarrier(_) => 'b',
            State::AtMbarrier { .. } => 'm',
            State::Polling(_) => 'p',
            State::Exited => 'x',
        };
        if let Some(moment) = &mut self.log.open {
            moment.states.clear();
            moment.states.extend(block.warps.iter().map(letter));
        }
    }

    pub fn fail(&mut self, failure: &Failure, program: &Program) {
        let party = |block, thread, step: Option<u32>| {
            let span = step.map_or(program.kernel.span, |step| program.spans[step as usize]);
            Party { block, thread, line: self.probes.lines.of(span) }
        };
        let (byte, parties) = match *failure {
            Failure::Thread { block, thread, step, ref fault } => {
                let earlier = fault.earlier.map(|(_, stamp)| {
                    let thread = thread_of(stamp, program.kernel.contract.threads);
                    party(block_index(self.grid, stamp.block), Some(thread), Some(stamp.step))
                });
                (fault.byte, [party(block, Some(thread), Some(step))].into_iter().chain(earlier).collect())
            }
            Failure::Block { block, step, .. } => (None, vec![party(block, None, step)]),
            Failure::Deadlock { ref waiters, .. } => {
                let first_waiters = waiters.iter().filter_map(|((step, _), blocks)| {
                    let (&block, warps) = blocks.first_key_value()?;
                    Some(party(block, warps.first().map(|warp| warp * LANES), Some(*step)))
                });
                (None, first_waiters.collect())
            }
        };
        let byte = byte.and_then(|(base, offset)| Some((*self.memories.get(&base)?, offset)));
        self.fault = Some(Fault { message: String::new(), byte, parties });
    }

    /// The blocks that are kept, with the one at fault last, and whether they are only a sample of the run.
    pub(super) fn take_records(&mut self) -> (Vec<Record>, bool) {
        let culprit = self.fault.as_ref().and_then(|it| it.parties.first()).map(|it| self.number(it.block));
        let last = culprit.and_then(|number| self.logs.remove_entry(&number));
        let others = std::mem::take(&mut self.logs).into_iter().filter_map(|(number, log)| {
            Some((number, if log.ended { log } else { self.sample(number, log)? }))
        });
        let records: Vec<Record> = (Vec::from_iter(others).into_iter().chain(last))
            .map(|(number, log)| log.into_record(block_index(self.grid, number as u32), &self.probes))
            .collect();
        let is_exact = records.iter().flat_map(|record| &record.steps).all(Step::is_exact);
        (records, self.leaves_blocks_out || !is_exact)
    }
}
