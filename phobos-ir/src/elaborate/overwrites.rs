//! Refuses a read of a named slice whose memory has been written by another name since.
//!
//! `let a = X[0 :+ 64]` is a view, but reads like a value. The two meanings differ only if `X` is written between
//! the `let` and a use of `a`, so such a use is an error. A write through `a` itself shows that a view is meant,
//! and so do a subscript, `load` and a stated tensor type.

use std::collections::HashMap;

use super::control::Flow;
use super::value::Val;
use super::views::{Axis, View};
use super::{Elaborator, Result};
use crate::Span;
use crate::ir::{Binary, Block, Op, Value};

/// A position is taken apart into sums and multiples this many levels deep.
const MAX_TERM_DEPTH: u32 = 6;

/// Where a view comes from.
#[derive(Clone, Default)]
pub(super) struct Lineage {
    /// A number for the view, after those of the views that it was cut or named from.
    ids: Vec<usize>,
    /// How many writes came before it. `None` if it plainly stands for memory, and may be read at any time.
    writes_before: Option<usize>,
}

/// The reads and writes that may have happened on the way to the present statement.
#[derive(Default)]
pub(super) struct Accesses {
    next_id: usize,
    writes: Vec<View>,
    /// The writes on paths that have left by each `Break` or `Continue`, until its target is reached.
    jumped: HashMap<Op, Vec<View>>,
    /// Kept for the loops around them, whose next round they follow.
    reads: Vec<(View, Span)>,
}

/// How far [`Accesses`] had come at the start of a branch or loop.
#[derive(Clone, Copy)]
pub(super) struct Checkpoint {
    next_id: usize,
    writes: usize,
    reads: usize,
}

impl Accesses {
    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint { next_id: self.next_id, writes: self.writes.len(), reads: self.reads.len() }
    }

    /// Takes back the writes of one arm of a branch, and gives those that reach the branch's end.
    pub fn end_arm(&mut self, start: Checkpoint, arm: &Block, flow: Flow) -> Vec<View> {
        let writes = self.writes.split_off(start.writes);
        match arm.last().filter(|last| flow == Flow::Jumped && last.op.is_jump()) {
            Some(jump) => self.jumped.entry(jump.op.clone()).or_default().extend(writes),
            None => return writes,
        }
        Vec::new()
    }

    pub fn join(&mut self, writes: Vec<View>) {
        self.writes.extend(writes);
    }

    /// The paths that took `jump` arrive here.
    pub fn land(&mut self, jump: &Op) {
        self.writes.extend(self.jumped.remove(jump).unwrap_or_default());
    }
}

/// The same value. If it is a view, it stands for its memory as that is at each use.
pub(super) fn as_memory<'p>(value: &Val<'p>) -> Val<'p> {
    match value {
        Val::View(view) if view.lineage.writes_before.is_some() => {
            View { lineage: Lineage { writes_before: None, ..view.lineage.clone() }, ..View::clone(view) }
                .into()
        }
        other => other.clone(),
    }
}

impl<'p> Elaborator<'p, '_> {
    /// A view that a subscript or a `let` makes here.
    pub(super) fn fresh_view(&mut self, mut view: View) -> Result<Val<'p>> {
        let depth = view.axes.iter().fold(view.lineage.ids.len(), |sum, axis| sum + axis.enclosing.len());
        self.spend(depth / 16)?;
        view.lineage.ids.push(self.accesses.next_id);
        view.lineage.writes_before = Some(self.accesses.writes.len());
        self.accesses.next_id += 1;
        Ok(view.into())
    }

    pub(super) fn note_write(&mut self, view: &View) {
        self.accesses.writes.push(view.clone());
    }

    /// Checks the read of a slice that stands where a value is wanted.
    pub(super) fn note_read(&mut self, view: &View) -> Result<()> {
        let Some(first) = view.lineage.writes_before.filter(|_| !view.axes.is_empty()) else { return Ok(()) };
        self.accesses.reads.push((view.clone(), self.ir.span));
        self.refuse_overwritten(view, first)
    }

    /// Checks a loop's reads of views from outside it against the writes of its earlier rounds.
    pub(super) fn check_next_round(&mut self, start: Checkpoint) -> Result<()> {
        let mut reads = self.accesses.reads.split_off(start.reads);
        reads.retain(|(view, _)| view.lineage.ids.last().is_some_and(|&id| id < start.next_id));
        for (view, span) in &reads {
            self.at(*span, |this| this.refuse_overwritten(view, start.writes))?;
        }
        self.accesses.reads.extend(reads);
        Ok(())
    }

    fn refuse_overwritten(&mut self, read: &View, first: usize) -> Result<()> {
        self.spend(self.accesses.writes.len().saturating_sub(first) / 16)?;
        let overwrites = |write: &View| {
            write.origin.place.base == read.origin.place.base
                && !read.lineage.ids.last().is_some_and(|id| write.lineage.ids.contains(id))
                && !self.are_apart(read, write)
        };
        if self.accesses.writes.iter().skip(first).any(overwrites) {
            return self.fail(
                "this reads a slice whose memory may have been written since it was named; a `let` does not copy, \
                 so write `var a = ..` to keep the old values, or `a[:]` here to read the new ones",
            );
        }
        Ok(())
    }

    /// Whether two views of one tensor provably share no element.
    fn are_apart(&self, a: &View, b: &View) -> bool {
        // Each axis, with the index that has removed it, if one has.
        fn axes(view: &View) -> impl Iterator<Item = (&Axis, Option<Value>)> {
            let indexed = view.indexed.iter().map(|(axis, index)| (axis, Some(*index)));
            view.axes.iter().map(|axis| (axis, None)).chain(indexed)
        }
        let precedes = |(a, a_index): (&Axis, Option<Value>), (b, b_index): (&Axis, Option<Value>)| {
            let mut gap = Sum { constant: -i128::from(a_index.is_some()), terms: HashMap::new() };
            let parts = [(b.start, 1), (a.start, -1), (a_index.unwrap_or(a.length), -1)];
            for (value, factor) in parts.into_iter().chain(b_index.map(|index| (index, 1))) {
                self.add_terms(&mut gap, value, factor, MAX_TERM_DEPTH);
            }
            gap.constant >= 0 && gap.terms.values().all(|&factor| factor == 0)
        };
        axes(a).any(|a| {
            let mut same = axes(b)
                .filter(|b| self.are_equal(a.0.stride, b.0.stride) && self.are_equal(a.0.limit, b.0.limit));
            same.any(|b| precedes(a, b) || precedes(b, a))
        })
    }

    /// `sum += factor * value`
    fn add_terms(&self, sum: &mut Sum, value: Value, factor: i128, depth: u32) {
        if let Some(number) = self.ir.known(value) {
            sum.constant = sum.constant.wrapping_add(factor.wrapping_mul(number));
            return;
        }
        let parts = match self.ir.origin(value).filter(|_| depth > 0) {
            Some((Op::Binary(Binary::Add), &[a, b])) => vec![(a, 1), (b, 1)],
            Some((Op::Binary(Binary::Sub), &[a, b])) => vec![(a, 1), (b, -1)],
            Some((Op::Binary(Binary::Mul), &[a, b])) if let Some(by) = self.ir.known(b) => vec![(a, by)],
            Some((Op::Binary(Binary::Mul), &[a, b])) if let Some(by) = self.ir.known(a) => vec![(b, by)],
            _ => {
                let term = sum.terms.entry(value).or_default();
                *term = term.wrapping_add(factor);
                return;
            }
        };
        parts
            .into_iter()
            .for_each(|(part, by)| self.add_terms(sum, part, factor.wrapping_mul(by), depth - 1));
    }
}

/// A constant plus multiples of values.
struct Sum {
    constant: i128,
    terms: HashMap<Value, i128>,
}
