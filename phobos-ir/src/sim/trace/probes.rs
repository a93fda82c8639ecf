//! The places in a traced program at which a warp reports to the recorder.

use std::collections::HashMap;

use serde::Serialize;

use crate::ir::{Base, Holder, Inst, Kernel, Op, Scalar, Shape, Variable, walk};
use crate::layout::{COLUMNS, Index, Layout, ROWS, coordinate};
use crate::sim::lanes::Slot;
use crate::trace::Lines;

/// Of a vector or a tile, a trace has the values in this many of each lane's registers.
const REGISTERS_KEPT: usize = 16;

/// The start of an instruction.
#[derive(Clone, Copy)]
pub(super) struct Site {
    pub line: u32,
    /// The place of its name in [`Probes::ops`]. Arithmetic and control have none.
    pub op: Option<usize>,
    /// Whether it is a barrier, or a wait on an mbarrier.
    pub meets: bool,
    /// Whether it ends a round of a loop of several lines, where warps wait for those that are behind.
    pub ends_round: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Probe {
    Start(Site),
    /// One register of a variable has just been set.
    Change {
        variable: usize,
        register: usize,
        slot: Slot,
    },
}

/// A variable, as the trace describes it.
#[derive(Serialize)]
pub(super) struct Shown {
    name: String,
    line: u32,
    pub element: Scalar,
    registers: usize,
    registers_kept: usize,
    tile: Option<Spread>,
}

/// A thread's register holds the element whose row and column are the XOR of what its bits stand for.
#[derive(Serialize)]
struct Spread {
    shape: Shape,
    thread_bits: Vec<[u32; 2]>,
    register_bits: Vec<[u32; 2]>,
}

impl Spread {
    fn new(layout: &Layout) -> Self {
        let position = |index: Index| [ROWS, COLUMNS].map(|axis| coordinate(index, axis));
        let single_bits = layout.registers().zip(0usize..).filter(|(_, register)| register.is_power_of_two());
        Self {
            shape: layout.shape,
            thread_bits: layout.threads.images().iter().copied().map(position).collect(),
            register_bits: single_bits.map(|(index, _)| position(index)).collect(),
        }
    }
}

pub(in crate::sim) struct Probes {
    pub(super) list: Vec<Probe>,
    pub(super) ops: Vec<String>,
    pub(super) variables: Vec<Shown>,
    pub(super) lines: Lines,
    /// The variables and registers that each holder stands for.
    watched: HashMap<Holder, Vec<(usize, usize)>>,
}

impl Probes {
    pub fn new(kernel: &Kernel) -> Self {
        let (lines, mut variables) = (Lines::new(&kernel.sources), Vec::new());
        let (mut numbers, mut watched) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        for Variable { name, span, holders, layout } in &kernel.variables {
            let element = kernel.type_held(holders[0]).element;
            let kept = &holders[..holders.len().min(REGISTERS_KEPT)];
            // The copies that inlining and unrolling make are shown as one, if they are alike.
            let number = *numbers.entry((span, element, holders.len(), layout)).or_insert_with(|| {
                variables.push(Shown {
                    name: name.clone(),
                    line: lines.of(*span),
                    element,
                    registers: holders.len(),
                    registers_kept: kept.len(),
                    tile: layout.as_ref().map(Spread::new),
                });
                variables.len() - 1
            });
            for (register, &holder) in kept.iter().enumerate() {
                if kernel.type_held(holder).element == element {
                    watched.entry(holder).or_default().push((number, register));
                }
            }
        }
        Self { list: Vec::new(), ops: Vec::new(), variables, lines, watched }
    }

    /// The probe that goes before an instruction, unless that does nothing to see.
    pub fn start_of(&mut self, inst: &Inst) -> Option<u32> {
        let is_named = || inst.results.iter().any(|&it| self.watched.contains_key(&Holder::Value(it)));
        if matches!(inst.op, Op::Const(_) | Op::Parameter(_) | Op::Extent(_)) && !is_named() {
            return None;
        }
        let op = op_name(inst).map(|name| {
            self.ops.iter().position(|known| *known == name).unwrap_or_else(|| {
                self.ops.push(name);
                self.ops.len() - 1
            })
        });
        let meets = matches!(inst.op, Op::Barrier { .. } | Op::MbarrierTryWait(_));
        Some(self.add(Site { line: self.lines.of(inst.span), op, meets, ends_round: false }))
    }

    /// The probe that goes after the body of a loop.
    pub fn end_of_round(&mut self, inst: &Inst) -> u32 {
        let (line, mut ends_round) = (self.lines.of(inst.span), false);
        walk(&inst.blocks[0], &mut |inner| ends_round |= self.lines.of(inner.span) != line);
        self.add(Site { line, op: None, meets: false, ends_round })
    }

    fn add(&mut self, site: Site) -> u32 {
        self.list.push(Probe::Start(site));
        self.list.len() as u32 - 1
    }

    /// The probes that go after an instruction that sets `holder`, which is in `slot`.
    pub fn change_of(&mut self, holder: Holder, slot: Slot) -> std::ops::Range<u32> {
        let (first, uses) = (self.list.len(), self.watched.get(&holder).into_iter().flatten());
        self.list.extend(uses.map(|&(variable, register)| Probe::Change { variable, register, slot }));
        first as u32..self.list.len() as u32
    }
}

fn op_name(Inst { op, blocks, .. }: &Inst) -> Option<String> {
    match op {
        Op::Get(_) | Op::Set(_) => None,
        _ if op.is_pure() || op.is_jump() || !blocks.is_empty() => None,
        Op::Load(place, _) | Op::Store(place, _) | Op::Atomic(place, ..)
            if matches!(place.base, Base::Shared(_)) =>
        {
            Some(op.name() + "_shared")
        }
        _ => Some(op.name()),
    }
}
