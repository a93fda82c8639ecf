//! Records memory effects: marks, with `Touch`, where lane code uses memory that tiles use too.
//!
//! A barrier can stand only where the whole block passes. So the uses within divergent code are marked
//! together, at the last such point before it, and are not ordered among themselves.

use std::collections::HashMap;

use super::uniformity::{self, Divergent};
use crate::ir::{Base, Block, Footprint, Inst, Kernel, Op, Usage, walk};
use crate::{Diagnostic, Span};

pub(super) fn run(kernel: &mut Kernel) -> Result<(), Diagnostic> {
    let divergent = uniformity::check(kernel)?;
    let mut watched = HashMap::new();
    walk(&kernel.body, &mut |inst| {
        if let Op::TileLoad(view) | Op::TileStore(view) = inst.op {
            watched.insert(view.place.base, false);
        }
    });
    watched.extend(kernel.locals.iter().filter_map(|(_, local)| Some((Base::Shared(local.home?), true))));
    if !watched.is_empty() {
        kernel.body = Announcer { divergent, watched }.block(&kernel.body, &[], kernel.span);
    }
    Ok(())
}

struct Announcer {
    divergent: Divergent,
    /// The memory that tiles use, and whether each is a tile's home.
    watched: HashMap<Base, bool>,
}

impl Announcer {
    /// Rewrites a block that all threads enter. `later` is used by divergent code that follows the block.
    fn block(&self, block: &[Inst], later: &[Footprint], span: Span) -> Block {
        let converged = block.iter().take_while(|inst| !self.divergent.contains(inst)).count();
        let mut rest = self.footprints(&block[converged..]);
        rest.extend(later);

        let mut out = Block::new();
        let mut previous: Option<&Inst> = None;
        for (position, inst) in block[..converged].iter().enumerate() {
            let later = if position + 1 == converged { &rest[..] } else { later };
            if self.is_entered_by_all(inst) {
                let blocks = inst.blocks.iter().map(|inner| self.block(inner, later, inst.span)).collect();
                let Inst { op, args, results, span, .. } = inst;
                out.push(Inst {
                    op: op.clone(),
                    args: args.clone(),
                    results: results.clone(),
                    blocks,
                    span: *span,
                });
                previous = None;
                continue;
            }
            let mut uses = self.footprints(std::slice::from_ref(inst));
            if !uses.is_empty() && previous.replace(inst).is_some_and(|it| are_one_store(it, inst)) {
                uses.clear();
            }
            if inst.op.is_jump() || !inst.blocks.is_empty() {
                uses.extend(later);
            }
            out.extend(touch(uses, inst.span));
            out.push(inst.clone());
        }
        if converged == block.len() && !block.last().is_some_and(|last| last.op.is_jump()) {
            out.extend(touch(rest, span));
        }
        out.extend_from_slice(&block[converged..]);
        out
    }

    fn is_entered_by_all(&self, construct: &Inst) -> bool {
        construct.blocks.iter().flatten().next().is_some_and(|first| !self.divergent.contains(first))
    }

    fn footprints(&self, block: &[Inst]) -> Vec<Footprint> {
        let mut uses = Vec::new();
        walk(block, &mut |Inst { op, .. }| {
            if matches!(op, Op::TileLoad(_) | Op::TileStore(_) | Op::Prefetch(_)) {
                return;
            }
            for base in op.bases() {
                let usage = match op {
                    Op::Atomic(..) => Usage::Atomic,
                    _ if op.written() == Some(base) => Usage::Write,
                    _ => Usage::Read,
                };
                let is_aliased = || self.watched.keys().any(|watched| watched.may_alias(base));
                let managed = self.watched.get(&base).copied().or_else(|| is_aliased().then_some(false));
                let new = managed.map(|managed| Footprint { base, usage, managed, pattern: None });
                uses.extend(new.filter(|new| !uses.contains(new)));
            }
        });
        uses
    }
}

/// Whether two instructions are pieces of one store in the source.
fn are_one_store(a: &Inst, b: &Inst) -> bool {
    matches!((&a.op, &b.op), (Op::Store(x, _), Op::Store(y, _)) if x.base == y.base && x != y)
        && a.span == b.span
        && a.args[0] == b.args[0]
}

fn touch(uses: Vec<Footprint>, span: Span) -> Option<Inst> {
    (!uses.is_empty()).then(|| Inst::bare(Op::Touch(uses), span))
}
