//! Gives values and locals their registers, reusing those of the dead so that a warp stays in cache.

use super::arithmetic::{SCRATCH_SLOTS, words};
use super::lanes::Slot;
use crate::ir::{Handle, Inst, Kernel, Local, Op, Scalar, Value};

/// Values and locals, numbered together: values first.
type Variable = usize;

pub(super) struct Slots {
    first_local: Variable,
    /// Each variable's slot, and the pool that it goes back to.
    held: Vec<Option<(Slot, Option<usize>)>>,
    /// Narrow and wide slots of values, then of locals. A local may carry its contents around a loop,
    /// past values that died earlier in the body, so the two never share.
    pools: [Vec<Slot>; 4],
    /// Variables with the instruction after which they are dead, latest first.
    deaths: Vec<(usize, Variable)>,
    finished: usize,
    pub count: Slot,
}

impl Slots {
    pub fn new(kernel: &Kernel) -> Self {
        let (first_local, variables) = (kernel.values.len(), kernel.values.len() + kernel.locals.len());
        let (depths, last_uses) = (vec![0; variables], vec![0; variables]);
        let mut lives = Lives { first_local, depths, last_uses, loops: Vec::new(), finished: 0 };
        lives.visit(&kernel.body);
        let mut deaths: Vec<_> = lives.last_uses.into_iter().zip(0..).collect();
        deaths.sort_unstable_by(|a, b| b.cmp(a));
        let held = vec![None; variables];
        Self { first_local, held, pools: Default::default(), deaths, finished: 0, count: SCRATCH_SLOTS }
    }

    /// A slot that nothing else ever has.
    pub fn fresh(&mut self, ty: Scalar) -> Slot {
        self.count += words(ty);
        self.count - words(ty)
    }

    /// Keeps `value` in a slot from [`Slots::fresh`].
    pub fn pin(&mut self, value: Value, slot: Slot) {
        self.held[value.index()] = Some((slot, None));
    }

    pub fn value(&mut self, value: Value, ty: Scalar) -> Slot {
        self.slot(value.index(), ty)
    }

    pub fn local(&mut self, local: Local, ty: Scalar) -> Slot {
        self.slot(self.first_local + local.index(), ty)
    }

    fn slot(&mut self, variable: Variable, ty: Scalar) -> Slot {
        if let Some((slot, _)) = self.held[variable] {
            return slot;
        }
        let pool = 2 * usize::from(variable >= self.first_local) + words(ty) as usize - 1;
        let slot = self.pools[pool].pop().unwrap_or_else(|| self.fresh(ty));
        self.held[variable] = Some((slot, Some(pool)));
        slot
    }

    /// To be called after each instruction, and so after those inside it.
    pub fn finish_instruction(&mut self) {
        while let Some((_, variable)) = self.deaths.pop_if(|(last_use, _)| *last_use <= self.finished) {
            if let Some((slot, Some(pool))) = self.held[variable] {
                self.pools[pool].push(slot);
            }
        }
        self.finished += 1;
    }
}

/// Finds where each variable is last needed. One that is used in a loop and comes from outside it
/// lives until that loop ends.
struct Lives {
    first_local: Variable,
    /// The loops around each definition; none for a local.
    depths: Vec<usize>,
    last_uses: Vec<usize>,
    /// For each open loop, the variables that must outlive it.
    loops: Vec<Vec<Variable>>,
    finished: usize,
}

impl Lives {
    fn visit(&mut self, block: &[Inst]) {
        for inst in block {
            let is_loop = matches!(inst.op, Op::Loop(_) | Op::For { .. });
            inst.results.iter().for_each(|result| self.depths[result.index()] = self.loops.len());
            if is_loop {
                self.loops.push(Vec::new());
            }
            inst.blocks.iter().for_each(|inner| self.visit(inner));
            let locals = match &inst.op {
                Op::Get(local) | Op::Set(local) => std::slice::from_ref(local),
                op => op.accumulators(),
            };
            let values = inst.args.iter().chain(&inst.results).map(|value| value.index());
            for variable in values.chain(locals.iter().map(|local| self.first_local + local.index())) {
                self.last_uses[variable] = self.finished;
                if let Some(outliving) = self.loops.get_mut(self.depths[variable]) {
                    outliving.push(variable);
                }
            }
            for variable in self.loops.pop_if(|_| is_loop).into_iter().flatten() {
                self.last_uses[variable] = self.finished;
            }
            self.finished += 1;
        }
    }
}
