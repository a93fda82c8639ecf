//! Builds structured control flow: branches, loops, and the jumps out of them.

use super::value::Val;
use super::{Elaborator, Result};
use crate::ir::{Block, Inst, Label, Op, Scalar, Value};

/// Whether control reaches the end of a statement.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Flow {
    Continues,
    Jumped,
}

/// The jumps that are open to the kernel or function being elaborated.
#[derive(Default)]
pub(super) struct Frame<'p> {
    /// What `break` and `continue` do in the innermost loop.
    pub innermost_loop: Option<[Op; 2]>,
    /// Where `return` goes; `None` in the kernel itself.
    pub exit: Option<Exit<'p>>,
    /// Run-time branches and loops around the present statement.
    pub nesting: usize,
    /// The target of each `Break` that has been emitted and whose scope is still open.
    pub breaks: Vec<Label>,
}

pub(super) struct Exit<'p> {
    pub label: Label,
    pub declared: Option<(&'p crate::syntax::ast::Expr, super::value::Scope<'p>)>,
    /// The result, or the locals that carry it if the `return` is chosen at run time.
    pub result: Option<Val<'p>>,
}

impl<'p> Elaborator<'p, '_> {
    /// A condition, if it is known at compile time, and otherwise its value.
    pub(super) fn condition(&mut self, value: &Val<'p>) -> Result<std::result::Result<bool, Value>> {
        if let Val::Bool(truth) = *value {
            return Ok(Ok(truth));
        }
        let value = self.coerce_run(value, Scalar::Bool)?;
        Ok(self.ir.known(value).map(|truth| truth != 0).ok_or(value))
    }

    /// Builds a block that runs or not as the run-time `deciders` say.
    pub(super) fn conditional<T>(
        &mut self,
        deciders: &[Value],
        fill: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(Block, T)> {
        let diverges = usize::from(deciders.iter().any(|&value| self.is_per_thread(value)));
        self.spend(self.variables.latest.len() / 16)?;
        let before = self.variables.latest.clone();
        self.variables.divergence += diverges;
        self.frame.nesting += 1;
        self.ir.open();
        let filled = fill(self)?;
        self.frame.nesting -= 1;
        self.variables.divergence -= diverges;
        self.variables.latest = before;
        Ok((self.ir.close(), filled))
    }

    /// Forgets the values of the locals that were written since `variables.writes` had this length.
    pub(super) fn forget_writes_since(&mut self, mark: usize) {
        for local in &self.variables.writes[mark..] {
            self.variables.latest.remove(local);
        }
    }

    pub(super) fn branch(
        &mut self,
        condition: Value,
        mut arm: impl FnMut(&mut Self, bool) -> Result<Flow>,
    ) -> Result<Flow> {
        let mark = self.variables.writes.len();
        let start = self.accesses.checkpoint();
        let (yes, after_yes) = self.conditional(&[condition], |this| arm(this, true))?;
        let mut writes = self.accesses.end_arm(start, &yes, after_yes);
        let (no, after_no) = self.conditional(&[condition], |this| arm(this, false))?;
        writes.extend(self.accesses.end_arm(start, &no, after_no));
        self.accesses.join(writes);
        self.forget_writes_since(mark);
        self.ir.structured(Op::If, &[condition], vec![yes, no]);
        Ok(if after_yes == after_no { after_yes } else { Flow::Continues })
    }

    /// Builds the body of a run-time loop.
    pub(super) fn repeated(
        &mut self,
        label: Label,
        bounds: &[Value],
        fill: impl FnOnce(&mut Self) -> Result<Flow>,
    ) -> Result<Block> {
        let (mark, start) = (self.variables.writes.len(), self.accesses.checkpoint());
        let (block, _) = self.conditional(bounds, |this| {
            // An earlier turn may have written any local.
            this.variables.latest.clear();
            this.in_loop([Op::Break(label), Op::Continue(label)], fill)
        })?;
        self.forget_writes_since(mark);
        self.frame.breaks.retain(|&target| target != label);
        self.accesses.land(&Op::Continue(label));
        self.check_next_round(start)?;
        self.accesses.land(&Op::Break(label));
        Ok(block)
    }

    pub(super) fn in_loop(
        &mut self,
        jumps: [Op; 2],
        fill: impl FnOnce(&mut Self) -> Result<Flow>,
    ) -> Result<Flow> {
        let outer = self.frame.innermost_loop.replace(jumps);
        let flow = fill(self)?;
        self.frame.innermost_loop = outer;
        Ok(flow)
    }

    pub(super) fn jump(&mut self, op: Op) -> Flow {
        if let Op::Break(label) = op {
            self.frame.breaks.push(label);
        }
        self.ir.effect(op, &[]);
        Flow::Jumped
    }

    /// Builds code that `Break(label)` may leave. It becomes a `Scope` only if something leaves it early.
    pub(super) fn escapable(
        &mut self,
        label: Label,
        fill: impl FnOnce(&mut Self) -> Result<Flow>,
    ) -> Result<Flow> {
        let (first_value, mark) = (self.ir.kernel.values.len(), self.variables.writes.len());
        self.ir.open();
        let mut flow = fill(self)?;
        self.accesses.land(&Op::Break(label));
        let mut early = self.frame.breaks.iter().filter(|&&target| target == label).count();
        self.frame.breaks.retain(|&target| target != label);
        if self.ir.pop_if(|last: &Inst| last.op == Op::Break(label)) {
            early -= 1;
            flow = Flow::Continues;
        }
        if early == 0 {
            self.ir.close_inline();
            return Ok(flow);
        }
        let block = self.ir.close();
        self.ir.structured(Op::Scope(label), &[], vec![block]);
        self.forget_writes_since(mark);
        self.variables.latest.retain(|_, value| crate::ir::Handle::index(*value) < first_value);
        Ok(Flow::Continues)
    }
}
