//! One step of a trace: what some warps of a block did on one source line.

use std::collections::BTreeMap;

use serde::Serialize;

use super::footprint::{Footprint, Run};
use super::probes::{Probes, Site};
use crate::Scalar;
use crate::sim::lanes::{ALL_LANES, LANES, Mask, lanes_of};

/// A footprint that is more scattered than this is told roughly.
const MAX_RUNS: usize = 256;

/// The weight of a moment with nothing in it. A unit of weight is a number in the trace.
const BARE_WEIGHT: usize = 32;

/// What some lanes have put in one register.
#[derive(Default)]
pub(super) struct Change {
    lanes: Mask,
    bits: [u64; LANES],
}

impl Change {
    pub fn set(&mut self, lanes: Mask, bits: impl Fn(usize) -> u64) {
        lanes_of(lanes).for_each(|lane| self.bits[lane] = bits(lane));
        self.lanes |= lanes;
    }

    fn is_uniform(&self) -> bool {
        self.lanes == ALL_LANES && self.bits == [self.bits[0]; LANES]
    }

    /// A word for each lane, which is empty if that lane set nothing, or one word for all.
    fn words(&self, ty: Scalar) -> String {
        let word = |lane: usize| match self.bits[lane] {
            _ if self.lanes >> lane & 1 == 0 => String::new(),
            bits if ty.is_float() => format!("{:.3e}", ty.float(bits)),
            bits => ty.integer(bits).to_string(),
        };
        Vec::from_iter((0..if self.is_uniform() { 1 } else { LANES }).map(word)).join(" ")
    }
}

#[derive(Default)]
pub(super) struct Moment {
    /// 0 once others are folded into it.
    pub line: u32,
    pub meets: bool,
    /// By warp: the lanes that ran anything, and those that ran more than arithmetic.
    lanes: Vec<[Mask; 2]>,
    /// Warp instructions: all of them, and by [`Site::op`].
    instructions: u64,
    ops: BTreeMap<usize, u64>,
    /// By memory, and whether they wrote.
    pub touches: BTreeMap<(usize, bool), Footprint>,
    /// By variable, warp and register.
    pub changes: BTreeMap<(usize, usize, usize), Change>,
    /// A letter for each warp's state afterwards.
    pub states: String,
    /// How many steps this stands for.
    pub steps: u64,
}

#[derive(Serialize)]
pub(super) struct Step {
    line: u32,
    meets: bool,
    lanes: Vec<Mask>,
    instructions: u64,
    ops: BTreeMap<String, u64>,
    touches: Vec<Touch>,
    changes: Vec<(usize, usize, usize, String)>,
    states: String,
    steps: u64,
}

#[derive(Serialize)]
struct Touch {
    memory: usize,
    wrote: bool,
    runs: Vec<Run>,
    exact: bool,
}

impl Step {
    pub fn is_exact(&self) -> bool {
        self.line != 0 && self.touches.iter().all(|touch| touch.exact)
    }
}

impl Moment {
    pub fn new(site: Site, warps: usize) -> Self {
        Self {
            line: site.line,
            meets: site.meets,
            lanes: vec![[0; 2]; warps],
            steps: 1,
            ..Default::default()
        }
    }

    pub fn has(&self, warp: usize) -> bool {
        self.lanes[warp][0] != 0
    }

    pub fn count(&mut self, site: Site, warp: usize, lanes: Mask) {
        self.instructions += 1;
        self.lanes[warp][0] |= lanes;
        if let Some(op) = site.op {
            *self.ops.entry(op).or_default() += 1;
            self.lanes[warp][1] |= lanes;
        }
    }

    pub fn weight(&mut self) -> usize {
        let runs: usize = self.touches.values_mut().map(|it| it.runs(MAX_RUNS).0.len()).sum();
        let values: usize = self.changes.values().map(|it| if it.is_uniform() { 2 } else { LANES }).sum();
        BARE_WEIGHT + 2 * runs + values
    }

    /// Folds in what came next.
    pub fn absorb(&mut self, later: Moment) {
        (self.line, self.meets, self.states) = (0, false, later.states);
        self.steps += later.steps;
        self.instructions += later.instructions;
        self.lanes.resize(later.lanes.len(), [0; 2]);
        for (own, [ran, acted]) in self.lanes.iter_mut().zip(later.lanes) {
            *own = [own[0] | ran, own[1] | acted];
        }
        later.ops.into_iter().for_each(|(op, count)| *self.ops.entry(op).or_default() += count);
        later.touches.into_iter().for_each(|(key, bytes)| self.touches.entry(key).or_default().absorb(bytes));
        for (key, change) in later.changes {
            self.changes.entry(key).or_default().set(change.lanes, |lane| change.bits[lane]);
        }
    }

    pub fn into_step(self, probes: &Probes) -> Step {
        let touch = |((memory, wrote), mut bytes): (_, Footprint)| {
            let (runs, exact) = bytes.runs(MAX_RUNS);
            Touch { memory, wrote, runs, exact }
        };
        let change = |((variable, warp, register), change): ((usize, _, _), Change)| {
            (variable, warp, register, change.words(probes.variables[variable].element))
        };
        // In `if ctx.lane == 0 { y[i] = x }`, every lane runs the test, and it is the one that stores that counts.
        let acts = usize::from(!self.ops.is_empty());
        Step {
            line: self.line,
            meets: self.meets,
            lanes: self.lanes.iter().map(|lanes| lanes[acts]).collect(),
            instructions: self.instructions,
            ops: self.ops.into_iter().map(|(op, count)| (probes.ops[op].clone(), count)).collect(),
            touches: self.touches.into_iter().map(touch).collect(),
            changes: self.changes.into_iter().map(change).collect(),
            states: self.states,
            steps: self.steps,
        }
    }
}
