//! Flattens a kernel into a list of steps, so that a warp's whole state is a counter, masks and registers.
//!
//! Lanes that leave the path are parked in a numbered mask, and rejoin where their construct ends.
//! Whenever no lane is left active, the warp skips to the end of the innermost block.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::arithmetic::{Arithmetic, Operand, words};
use super::lanes::{Operands, Routine, Slot};
use super::slots::Slots;
use super::trace::Probes;
use crate::ir::{self, Base, Binary, Compare, Handle, Holder, Inst, Kernel, Label, Local, Op, Scalar, Value};
use crate::{Diagnostic, Span};

/// What an operand must satisfy in every active lane.
#[derive(Clone, Copy)]
pub(super) enum Requirement {
    Divisor,
    Shift { width: u8 },
}

impl Requirement {
    pub fn admits(self, bits: u64) -> bool {
        match self {
            Requirement::Divisor => bits != 0,
            Requirement::Shift { width } => bits < width.into(),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Step {
    Compute(Routine, Operands),
    Copy {
        to: Slot,
        from: Slot,
    },
    /// Copies the active lanes alone.
    Set {
        to: Slot,
        from: Slot,
    },
    Require {
        requirement: Requirement,
        value: Slot,
        ty: Scalar,
    },
    /// Checks that no `wgmma` is accumulating into this register.
    Touch(Slot),
    /// Runs the [`Effect`] of this index.
    Effect(u32),
    /// Moves lanes between the active mask and a parked one, then goes to `skip` if none is active.
    Steer {
        how: Steer,
        parked: u32,
        skip: u32,
    },
    /// Goes back to this step if any lane is active.
    Repeat(u32),
    /// Tells the recorder of the probe of this index. Only the program of a trace has these.
    Probe(u32),
}

#[derive(Clone, Copy)]
pub(super) enum Steer {
    ParkUnless(Slot),
    Park,
    Swap,
    Join,
    Exit,
}

/// An op that needs more than the warp's registers.
pub(super) struct Effect {
    pub op: Op,
    pub args: Vec<Slot>,
    /// For a `Wgmma` or its wait, the accumulators.
    pub results: Vec<Slot>,
    pub arg_types: Vec<Scalar>,
    /// The type of the results, or else of the last argument.
    pub ty: Scalar,
}

/// A value that is the same throughout a launch, and is in its register from the start.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Uniform {
    Bits(u64),
    /// An index into the launch's words.
    Word(usize),
}

pub(super) struct Program {
    pub kernel: Arc<Kernel>,
    pub steps: Vec<Step>,
    /// One for each step.
    pub spans: Vec<Span>,
    pub effects: Vec<Effect>,
    pub uniforms: HashMap<(Uniform, Scalar), Slot>,
    pub registers: usize,
    pub parked_masks: usize,
    /// For each parameter and the grid barrier's state, whether the kernel may write to it.
    pub writes: Vec<bool>,
    /// Whether it may use memory that no parameter names.
    pub reaches_anywhere: bool,
    /// Where `Print` writes.
    pub printed: Arc<Mutex<String>>,
}

impl Program {
    /// With `probes`, the program is one for a trace.
    pub fn new(kernel: &Arc<Kernel>, probes: Option<&mut Probes>) -> Result<Self, Diagnostic> {
        let mut writes = vec![false; kernel.contract.parameters.len() + 1];
        let mut accumulates = vec![false; kernel.locals.len()];
        let mut reaches_anywhere = false;
        ir::walk(&kernel.body, &mut |inst| {
            reaches_anywhere |= inst.op.bases().any(|base| base == Base::Anywhere);
            if let Some(Base::Tensor(index)) = inst.op.written() {
                writes[index] = true;
            }
            inst.op.accumulators().iter().for_each(|local| accumulates[local.index()] = true);
        });
        let program = Program {
            kernel: kernel.clone(),
            steps: Vec::new(),
            spans: Vec::new(),
            effects: Vec::new(),
            uniforms: HashMap::new(),
            registers: 0,
            parked_masks: 2,
            writes,
            reaches_anywhere,
            printed: Arc::default(),
        };
        let (slots, open, span) = (Slots::new(kernel), Vec::new(), kernel.span);
        let mut flattener = Flattener { kernel, program, slots, accumulates, open, span, probes };
        flattener.block(&kernel.body, None)?;
        Ok(Program { registers: flattener.slots.count as usize, ..flattener.program })
    }
}

struct OpenBlock {
    label: Option<Label>,
    /// The steps that skip to this block's end.
    skips: Vec<usize>,
}

struct Flattener<'k> {
    kernel: &'k Kernel,
    program: Program,
    slots: Slots,
    /// For each local, whether some `wgmma` accumulates into it.
    accumulates: Vec<bool>,
    open: Vec<OpenBlock>,
    span: Span,
    probes: Option<&'k mut Probes>,
}

/// A construct has two parked masks, by the depth of its blocks: lanes that wait for its end, and
/// lanes that wait for its next iteration.
fn masks_at(depth: usize) -> (u32, u32) {
    (2 * depth as u32, 2 * depth as u32 + 1)
}

impl Flattener<'_> {
    fn block(&mut self, block: &[Inst], label: Option<Label>) -> Result<(), Diagnostic> {
        self.open.push(OpenBlock { label, skips: Vec::new() });
        self.program.parked_masks = self.program.parked_masks.max(2 * self.open.len());
        let outer_span = self.span;
        for inst in block {
            self.mark(inst.span);
            self.probe_start(inst);
            self.instruction(inst)?;
            self.probe_results(inst);
            self.slots.finish_instruction();
        }
        self.mark(outer_span);
        for step in self.open.pop().into_iter().flat_map(|open| open.skips) {
            self.land(step);
        }
        Ok(())
    }

    /// Gives the steps so far the current span, and those to come `next`.
    fn mark(&mut self, next: Span) {
        self.program.spans.resize(self.program.steps.len(), std::mem::replace(&mut self.span, next));
    }

    fn probe_start(&mut self, inst: &Inst) {
        let probe = self.probes.as_mut().and_then(|probes| probes.start_of(inst));
        self.program.steps.extend(probe.map(Step::Probe));
    }

    fn probe_end_of_round(&mut self, inst: &Inst) {
        let probe = self.probes.as_mut().map(|probes| probes.end_of_round(inst));
        self.program.steps.extend(probe.map(Step::Probe));
    }

    fn probe_results(&mut self, inst: &Inst) {
        match &inst.op {
            _ if self.probes.is_none() => {}
            &Op::Set(local) => self.probe_holder(Holder::Local(local)),
            Op::WgmmaWait { accumulators, .. } => {
                accumulators.iter().for_each(|&local| self.probe_holder(Holder::Local(local)))
            }
            // Its index is probed in each round.
            Op::For { .. } => {}
            _ => inst.results.iter().for_each(|&value| self.probe_holder(Holder::Value(value))),
        }
    }

    fn probe_holder(&mut self, holder: Holder) {
        let Some(probes) = &mut self.probes else { return };
        let ty = self.kernel.type_held(holder).element;
        let slot = match holder {
            Holder::Value(value) => self.slots.value(value, ty),
            Holder::Local(local) => self.slots.local(local, ty),
        };
        self.program.steps.extend(probes.change_of(holder, slot).map(Step::Probe));
    }

    fn instruction(&mut self, inst: &Inst) -> Result<(), Diagnostic> {
        let contract = &self.kernel.contract;
        let malformed = || Diagnostic::new(inst.span, format!("{:?} is not valid thread IR here", inst.op));
        if inst.op.needs(inst.args.len()).is_some_and(|feature| !contract.chip.has(feature)) {
            return Err(Diagnostic::new(inst.span, format!("{} has no such instruction", contract.chip)));
        }
        if inst.results.iter().any(|&result| self.kernel.values[result].ty.shape.is_some()) {
            return Err(malformed());
        }
        let uniform = match inst.op {
            Op::Const(bits) => Some(Uniform::Bits(bits)),
            Op::Parameter(index) => Some(Uniform::Word(index)),
            Op::Extent(index) => Some(Uniform::Word(contract.parameters.len() + index)),
            _ => None,
        };
        if let (Some(uniform), &[result]) = (uniform, &inst.results[..]) {
            let ty = self.kernel.values[result].ty.element;
            let slot = *self.program.uniforms.entry((uniform, ty)).or_insert_with(|| self.slots.fresh(ty));
            self.slots.pin(result, slot);
            return Ok(());
        }
        let args: Vec<_> = inst.args.iter().map(|&arg| self.operand(arg)).collect();
        let results: Vec<_> = inst.results.iter().map(|&result| self.operand(result)).collect();
        let (at_end, at_next) = masks_at(self.open.len());
        match (&inst.op, &args[..], &results[..], &inst.blocks[..]) {
            (&Op::Get(local), [], &[to], []) => {
                let from = self.local(local);
                self.arithmetic().copy(from, to);
            }
            (&Op::Set(local), &[from], [], []) => {
                let to = self.local(local);
                let word = |word| Step::Set { to: to.slot + word, from: from.slot + word };
                self.program.steps.extend((0..words(to.ty)).map(word));
            }
            (Op::If, &[condition], [], [yes, rest @ ..]) => {
                let mut skip = self.steer(Steer::ParkUnless(condition.slot), at_end);
                self.block(yes, None)?;
                if let Some(no) = rest.first().filter(|no| !no.is_empty()) {
                    self.land(skip);
                    skip = self.steer(Steer::Swap, at_end);
                    self.block(no, None)?;
                }
                self.land(skip);
                self.steer_out(Steer::Join, at_end);
            }
            (&Op::Scope(label), [], [], [body]) => {
                self.block(body, Some(label))?;
                self.steer_out(Steer::Join, at_end);
            }
            (&Op::Loop(label), [], [], [body]) => {
                let head = self.program.steps.len() as u32;
                self.block(body, Some(label))?;
                let skip = self.steer(Steer::Join, at_next);
                self.probe_end_of_round(inst);
                self.program.steps.push(Step::Repeat(head));
                self.land(skip);
                self.steer_out(Steer::Join, at_end);
            }
            (&Op::For { label, .. }, &[first, end, step], &[index], [body]) => {
                self.arithmetic().copy(first, index);
                let (head, more) = (self.program.steps.len() as u32, Operand::scratch(Scalar::Bool));
                self.probe_start(inst);
                let test = Op::Compare(Compare::Lt);
                self.arithmetic().lower(&test, &[index, end], &[more]).ok_or_else(malformed)?;
                let finished = self.steer(Steer::ParkUnless(more.slot), at_end);
                self.probe_holder(Holder::Value(inst.results[0]));
                self.block(body, Some(label))?;
                let broken = self.steer(Steer::Join, at_next);
                self.probe_end_of_round(inst);
                let advance = Op::Binary(Binary::Add);
                self.arithmetic().lower(&advance, &[index, step], &[index]).ok_or_else(malformed)?;
                self.program.steps.push(Step::Repeat(head));
                self.land(finished);
                self.land(broken);
                self.steer_out(Steer::Join, at_end);
            }
            (&(Op::Break(label) | Op::Continue(label)), ..) => {
                let depth = self.open.iter().rposition(|open| open.label == Some(label));
                let (at_end, at_next) = masks_at(depth.ok_or_else(malformed)?);
                self.steer_out(Steer::Park, if matches!(inst.op, Op::Break(_)) { at_end } else { at_next });
            }
            (Op::Return, ..) => self.steer_out(Steer::Exit, 0),
            (op, ..) if op.is_pure() && !matches!(op, Op::Context(_)) => {
                self.arithmetic().lower(op, &args, &results).ok_or_else(malformed)?;
            }
            (op, .., []) => self.effect(op, &args, &results),
            _ => return Err(malformed()),
        }
        Ok(())
    }

    fn effect(&mut self, op: &Op, args: &[Operand], results: &[Operand]) {
        let slots = |operands: &[Operand]| operands.iter().map(|operand| operand.slot).collect();
        let ty = results.first().or(args.last()).map_or(Scalar::U32, |operand| operand.ty);
        let results = match op {
            Op::Wgmma { accumulators, .. } | Op::WgmmaWait { accumulators, .. } => {
                accumulators.iter().map(|&local| self.slots.local(local, Scalar::F32)).collect()
            }
            _ => slots(results),
        };
        self.program.steps.push(Step::Effect(self.program.effects.len() as u32));
        self.program.effects.push(Effect {
            op: op.clone(),
            args: slots(args),
            arg_types: args.iter().map(|arg| arg.ty).collect(),
            results,
            ty,
        });
    }

    fn arithmetic(&mut self) -> Arithmetic<'_> {
        Arithmetic(&mut self.program.steps)
    }

    fn operand(&mut self, value: Value) -> Operand {
        let info = self.kernel.values[value];
        let ty = info.ty.element;
        Operand { slot: self.slots.value(value, ty), ty, constant: info.constant }
    }

    /// A local that the next step reads or writes.
    fn local(&mut self, local: Local) -> Operand {
        let ty = self.kernel.locals[local].ty.element;
        let slot = self.slots.local(local, ty);
        if self.accumulates[local.index()] {
            self.program.steps.push(Step::Touch(slot));
        }
        Operand { slot, ty, constant: None }
    }

    /// Appends a step whose `skip` is left for [`Flattener::land`].
    fn steer(&mut self, how: Steer, parked: u32) -> usize {
        self.program.steps.push(Step::Steer { how, parked, skip: 0 });
        self.program.steps.len() - 1
    }

    /// Appends a step that skips to the end of the current block.
    fn steer_out(&mut self, how: Steer, parked: u32) {
        let step = self.steer(how, parked);
        if let Some(open) = self.open.last_mut() {
            open.skips.push(step);
        }
    }

    /// Makes an earlier step skip to the next one appended.
    fn land(&mut self, step: usize) {
        let here = self.program.steps.len() as u32;
        if let Step::Steer { skip, .. } = &mut self.program.steps[step] {
            *skip = here;
        }
    }
}
