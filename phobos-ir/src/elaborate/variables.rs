//! `var`s, and what is known about values: the latest of each local, and which differ between threads.

use std::collections::{HashMap, HashSet};

use super::ranks::Rank;
use super::value::{Ty, Val};
use super::{Elaborator, Result};
use crate::ir::{Context, Handle, Holder, Local, Op, Value, Variable};
use crate::syntax::ast::Name;

/// A longer vector has no place in a trace.
const MAX_TRACED_ITEMS: usize = 256;

#[derive(Default)]
pub(super) struct Variables {
    /// The value that a local is sure to hold here. Reading it costs no instruction, and keeps what the
    /// builder knows of the value.
    pub latest: HashMap<Local, Value>,
    /// Every write so far, in order.
    pub writes: Vec<Local>,
    /// How many of the enclosing branches and loops depend on the thread.
    pub divergence: usize,
    per_thread_locals: HashSet<Local>,
    per_thread_sources: HashSet<Value>,
    /// By value, as far as it has been worked out.
    per_thread: Vec<bool>,
}

impl Variables {
    pub fn forget(&mut self, local: Local) {
        self.latest.remove(&local);
        self.writes.push(local);
    }
}

impl<'p> Elaborator<'p, '_> {
    /// Whether a value is known to differ between threads, which is what makes a slice a thread's run
    /// and not a tile. A loop may spread that further than is seen here; the passes have the last word.
    pub(super) fn is_per_thread(&mut self, value: Value) -> bool {
        let Variables { per_thread, per_thread_sources, .. } = &mut self.variables;
        for next in (per_thread.len()..=value.index()).map(Value::new) {
            per_thread.push(match self.ir.origin(next) {
                Some((Op::Context(what), _)) => {
                    matches!(what, Context::Thread | Context::Lane | Context::Warp)
                }
                Some((_, args)) => args.iter().any(|arg| per_thread[arg.index()]),
                None => per_thread_sources.contains(&next),
            });
        }
        per_thread[value.index()]
    }

    /// Notes that fresh results of an impure op differ between threads.
    pub(super) fn mark_per_thread(&mut self, values: &[Value]) {
        for &value in values {
            self.variables.per_thread_sources.insert(value);
            if let Some(known) = self.variables.per_thread.get_mut(value.index()) {
                *known = true;
            }
        }
    }

    /// The parts of a value that are neither vectors nor records, in order.
    pub(super) fn leaves(&mut self, value: &Val<'p>) -> Result<Vec<Val<'p>>> {
        match value.parts() {
            Some(parts) => Ok(self.each(parts, Self::leaves)?.concat()),
            None => Ok(vec![value.clone()]),
        }
    }

    pub(super) fn any_leaf(
        &mut self,
        value: &Val<'p>,
        test: impl Fn(&Self, &Val<'p>) -> bool,
    ) -> Result<bool> {
        Ok(self.leaves(value)?.iter().any(|leaf| test(self, leaf)))
    }

    /// Makes locals that can hold `value`, without setting them. A record's compile-time fields stay as they are.
    pub(super) fn declare(&mut self, name: &str, value: &Val<'p>) -> Result<Val<'p>> {
        if let Val::Record(_, fields) = value {
            let fields = self.each(fields.iter(), |this, field| match field {
                Val::Run(_) | Val::Vec(_) | Val::Record(..) => this.declare(name, field),
                fixed => Ok(fixed.clone()),
            })?;
            return Ok(value.with_parts(fields));
        }
        match (self.type_of(value), value) {
            (Ty::Run(ty), _) => Ok(Val::Slot(self.ir.local(name, ty))),
            (Ty::Vec(item, _), Val::Vec(items)) => {
                let slots = self.each(items.iter(), |this, part| {
                    let part = this.coerce(part, &item)?;
                    this.declare(name, &part)
                })?;
                Ok(value.with_parts(slots))
            }
            _ => self.fail(format!(
                "{} exists only at compile time, so it cannot change at run time",
                self.describe(value)
            )),
        }
    }

    /// The present value of a place. A slice stays a view, but a single element is loaded.
    pub(super) fn read(&mut self, place: &Val<'p>) -> Result<Val<'p>> {
        match place {
            &Val::Slot(local) => {
                if let Some(&value) = self.variables.latest.get(&local) {
                    return Ok(Val::Run(value));
                }
                let value = self.ir.get(local);
                if self.variables.per_thread_locals.contains(&local) {
                    self.mark_per_thread(&[value]);
                }
                if let Some(&rank) = self.ranks.locals.get(&local) {
                    self.set_rank(&Val::Run(value), rank);
                }
                self.variables.latest.insert(local, value);
                Ok(Val::Run(value))
            }
            Val::View(view) if view.axes.is_empty() => self.load_run(view, None),
            Val::Vec(parts) | Val::Record(_, parts) => {
                Ok(place.with_parts(self.each(parts.iter(), Self::read)?))
            }
            other => Ok(other.clone()),
        }
    }

    pub(super) fn write(&mut self, place: &Val<'p>, value: &Val<'p>) -> Result<()> {
        match place {
            &Val::Slot(local) => {
                let value = self.coerce_run(value, self.ir.kernel.locals[local].ty)?;
                if self.variables.divergence > 0 || self.is_per_thread(value) {
                    self.variables.per_thread_locals.insert(local);
                }
                if self.is_tile(place) {
                    self.note_tile_set(local, value)?;
                }
                self.ir.set(local, value);
                self.variables.forget(local);
                self.variables.latest.insert(local, value);
                Ok(())
            }
            Val::View(view) => self.store(view, value),
            Val::Vec(parts) | Val::Record(_, parts) => {
                let value = self.coerce(value, &self.type_of(place))?;
                let pairs = parts.iter().zip(value.parts().unwrap_or_default());
                self.each(pairs, |this, (part, value)| match (place, part, value) {
                    (Val::Record(..), Val::Int(a), Val::Int(b)) if a == b => Ok(()),
                    (Val::Record(..), Val::View(a), Val::View(b)) if std::rc::Rc::ptr_eq(a, b) => Ok(()),
                    (Val::Record(..), Val::View(_), _) => {
                        this.fail("a record's view cannot change at run time")
                    }
                    _ => this.write(part, value),
                })?;
                Ok(())
            }
            _ => self.fail("a `let`, a constant or a parameter cannot be assigned to; declare it with `var`"),
        }
    }

    /// A tile variable and its values share one rank. A write to it changes the slices that were cut from it.
    fn note_tile_set(&mut self, local: Local, value: Value) -> Result<()> {
        let own = self.rank(value);
        let rank = self.ranks.locals.entry(local).or_default();
        *rank = rank.join(own);
        if let (Rank::Unknown, rank) = (own, *rank) {
            self.set_rank(&Val::Run(value), rank);
        }
        if self.ir.kernel.locals[local].home.is_some() {
            let whole = self.view_of_tile(local, 0)?;
            self.note_write(&whole);
        }
        Ok(())
    }

    /// Notes for traces where a name is held, if it is a number, a tile or a vector at run time.
    pub(super) fn note_variable(&mut self, name: &Name, value: &Val<'p>) {
        if !self.ir.kernel.switches.line_info || self.is_standard(name.span) {
            return;
        }
        let (mut holders, mut pending) = (Vec::new(), vec![value]);
        while let Some(part) = pending.pop() {
            match part {
                &Val::Run(value) => holders.push(Holder::Value(value)),
                &Val::Slot(local) => holders.push(Holder::Local(local)),
                Val::Vec(items) if holders.len() + items.len() <= MAX_TRACED_ITEMS => {
                    pending.extend(items.iter().rev())
                }
                _ => return,
            }
        }
        let variable = Variable { name: name.text.clone(), span: name.span, holders, layout: None };
        self.ir.kernel.variables.push(variable);
    }

    /// A `var` that starts as `value`.
    pub(super) fn variable(&mut self, name: &str, value: &Val<'p>) -> Result<Val<'p>> {
        let place = self.declare(name, value)?;
        self.write(&place, value)?;
        Ok(place)
    }
}
