//! Turns each `Touch` into a barrier, or into nothing.
//!
//! A barrier is kept only where some path leads from one use of memory to a conflicting one without
//! passing another. Buffers conflict by their bytes, so this runs after they are placed.
//!
//! Blocks are settled from the inside out. Each is reduced to a [`Summary`] of what it uses before its
//! first barrier and after its last, so a barrier that a loop needs only on entry stands outside it.

use std::collections::HashMap;

use crate::ir::{Base, Block, Footprint, Inst, Kernel, Op, Usage, walk};
use crate::{Diagnostic, Span};

pub(super) fn run(kernel: &mut Kernel) -> Result<(), Diagnostic> {
    let mut body = std::mem::take(&mut kernel.body);
    let is_barrier = |op: &Op| matches!(op, Op::Barrier { .. });
    let (sites, stated) = (count(&body, |op| matches!(op, Op::Touch(_))), count(&body, is_barrier));
    Placer { kernel }.block(&mut body);
    (kernel.tally.barrier_sites, kernel.tally.barriers_kept) = (sites, count(&body, is_barrier) - stated);
    kernel.body = body;
    Ok(())
}

fn count(block: &[Inst], wanted: impl Fn(&Op) -> bool) -> usize {
    let mut count = 0;
    walk(block, &mut |inst| count += usize::from(wanted(&inst.op)));
    count
}

#[derive(Clone, Default)]
struct Uses(Vec<Footprint>);

impl Uses {
    fn add(&mut self, more: &[Footprint]) {
        for new in more {
            match self.0.iter_mut().find(|old| Footprint { pattern: new.pattern, ..**old } == *new) {
                Some(old) if old.pattern != new.pattern => old.pattern = None,
                Some(_) => {}
                None => self.0.push(*new),
            }
        }
    }
}

/// All the paths from the start of a block to some point.
#[derive(Clone, Default)]
struct Paths {
    /// What one of them has used since its last barrier.
    pending: Uses,
    /// Whether one of them has no barrier.
    open: bool,
}

impl Paths {
    fn start() -> Paths {
        Paths { pending: Uses::default(), open: true }
    }

    fn join(&mut self, other: &Paths) {
        self.pending.add(&other.pending.0);
        self.open |= other.open;
    }

    fn followed_by(&self, next: &Paths) -> Paths {
        let mut both = Paths { pending: next.pending.clone(), open: self.open && next.open };
        if next.open {
            both.pending.add(&self.pending.0);
        }
        both
    }
}

#[derive(Default)]
struct Summary {
    /// What may be used before any barrier.
    exposed: Uses,
    end: Paths,
    /// The paths to each `Break`, `Continue` and `Return` that leaves.
    jumps: HashMap<Op, Paths>,
}

struct Placer<'k> {
    kernel: &'k Kernel,
}

impl Placer<'_> {
    fn block(&self, block: &mut Block) -> Summary {
        let mut summary = Summary { end: Paths::start(), ..Summary::default() };
        for mut inst in std::mem::take(block) {
            if let Some(next) = self.inst(&mut inst) {
                let forced = self.kernel.switches.no_barrier_elision && matches!(inst.op, Op::Touch(_));
                if forced || self.conflict(&summary.end.pending, &next.exposed, true) {
                    block.push(self.barrier(inst.span));
                    summary.end = Paths::default();
                }
                if summary.end.open {
                    summary.exposed.add(&next.exposed.0);
                }
                for (jump, paths) in next.jumps {
                    summary.jumps.entry(jump).or_default().join(&summary.end.followed_by(&paths));
                }
                summary.end = summary.end.followed_by(&next.end);
            }
            if !matches!(inst.op, Op::Touch(_)) {
                block.push(inst);
            }
        }
        summary
    }

    /// `None` for an instruction that has no bearing on barriers.
    fn inst(&self, inst: &mut Inst) -> Option<Summary> {
        let mut summary = Summary::default();
        match inst.op {
            Op::Touch(ref uses) => {
                summary.exposed.add(uses);
                summary.end = Paths { pending: summary.exposed.clone(), open: true };
            }
            Op::Barrier { threads, .. } if threads == self.kernel.contract.threads => {}
            Op::Break(_) | Op::Continue(_) | Op::Return => {
                summary.jumps.extend([(inst.op.clone(), Paths::start())])
            }
            Op::If => {
                for branch in inst.blocks.iter_mut().map(|block| self.block(block)) {
                    summary.exposed.add(&branch.exposed.0);
                    summary.end.join(&branch.end);
                    branch
                        .jumps
                        .into_iter()
                        .for_each(|(jump, it)| summary.jumps.entry(jump).or_default().join(&it));
                }
            }
            Op::Scope(label) => {
                summary = self.block(&mut inst.blocks[0]);
                summary.end.join(&summary.jumps.remove(&Op::Break(label)).unwrap_or_default());
            }
            Op::Loop(label) | Op::For { label, .. } => {
                summary = self.block(&mut inst.blocks[0]);
                let mut round = std::mem::take(&mut summary.end);
                round.join(&summary.jumps.remove(&Op::Continue(label)).unwrap_or_default());
                if self.conflict(&round.pending, &summary.exposed, false) {
                    inst.blocks[0].insert(0, self.barrier(inst.span));
                    summary.exposed = Uses::default();
                    summary.jumps.values_mut().for_each(|paths| paths.open = false);
                }
                // A round starts on entry, or after another.
                round.open = true;
                summary.jumps.values_mut().for_each(|paths| *paths = round.followed_by(paths));
                summary.end = summary.jumps.remove(&Op::Break(label)).unwrap_or_default();
                if matches!(inst.op, Op::For { .. }) {
                    summary.end.join(&round);
                }
            }
            _ => return None,
        }
        Some(summary)
    }

    fn conflict(&self, earlier: &Uses, later: &Uses, same_round: bool) -> bool {
        let clash = |a: &Footprint, b: &Footprint| {
            let commute = a.usage == b.usage && matches!(a.usage, Usage::Read | Usage::Atomic);
            let same_threads = a.pattern == b.pattern && a.pattern.is_some_and(|it| it.lasting || same_round);
            (a.managed || b.managed) && !commute && !same_threads && self.overlap(a.base, b.base)
        };
        earlier.0.iter().any(|a| later.0.iter().any(|b| clash(a, b)))
    }

    fn overlap(&self, a: Base, b: Base) -> bool {
        let (Base::Shared(a), Base::Shared(b)) = (a, b) else { return a.may_alias(b) };
        let (a, b) = (&self.kernel.shared[a], &self.kernel.shared[b]);
        a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes
    }

    fn barrier(&self, span: Span) -> Inst {
        Inst::bare(Op::Barrier { id: 0, threads: self.kernel.contract.threads }, span)
    }
}
