//! Refuses a loop that computes a `wgmma`'s register operands anew while it may still be reading them.
//!
//! ptxas keeps such registers safe until the wait in straight code. But the next round of a loop writes the
//! very same ones, and it neither waits nor warns.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::ir::{Inst, Kernel, Label, Local, Op, Value, walk};
use crate::{Diagnostic, Span};

/// No wait leaves as many groups pending.
const OLDEST: u32 = 64;

/// What the next round may write in place.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Register {
    Value(Value),
    Local(Local),
}

/// The worst that may be true of a register in flight.
#[derive(Clone, Copy, PartialEq)]
struct Flight {
    /// The commits since its `wgmma`.
    age: u32,
    /// The depth of the outermost loop that has begun another round since.
    outlived: Option<usize>,
    span: Span,
}

type InFlight = BTreeMap<Register, Flight>;

fn merge(into: &mut InFlight, from: &InFlight) {
    for (&register, new) in from {
        let flight = into.entry(register).or_insert(*new);
        flight.age = flight.age.min(new.age);
        flight.outlived = flight.outlived.into_iter().chain(new.outlived).min();
    }
}

pub(super) fn run(kernel: &mut Kernel) -> Result<(), Diagnostic> {
    let mut has_fragments = false;
    walk(&kernel.body, &mut |inst| has_fragments |= matches!(inst.op, Op::Wgmma { a: None, .. }));
    if !has_fragments {
        return Ok(());
    }
    let mut check = Check::default();
    check.trace(&kernel.body, 0, &mut HashMap::new());
    check.block(&kernel.body, 0, &mut InFlight::new())
}

#[derive(Default)]
struct Check {
    /// For a value that only renames bits, the registers that hold them.
    holders: HashMap<Value, Vec<Register>>,
    /// The depth of the innermost loop in whose rounds a value differs.
    levels: HashMap<Value, usize>,
    /// The locals that each loop sets.
    sets: HashMap<Label, HashSet<Local>>,
    /// What is in flight where each loop starts a round, where one is continued, and where a construct ends.
    heads: HashMap<Label, InFlight>,
    continued: HashMap<Label, InFlight>,
    ends: HashMap<Label, InFlight>,
}

impl Check {
    /// A value's own register, and those that it may share.
    fn registers(&self, value: Value) -> Vec<Register> {
        self.holders.get(&value).cloned().unwrap_or_else(|| vec![Register::Value(value)])
    }

    /// `held` has the value of each local that is certain here.
    fn trace(&mut self, block: &[Inst], depth: usize, held: &mut HashMap<Local, Value>) {
        for inst in block {
            let inherited = inst.args.iter().map(|arg| self.levels[arg]).max().unwrap_or(0);
            let level = match inst.op {
                Op::For { .. } => depth + 1,
                _ if inst.op.is_pure() => inherited,
                _ => depth,
            };
            self.levels.extend(inst.results.iter().map(|&result| (result, level)));
            let holders = match inst.op {
                Op::Bitcast | Op::Pack | Op::Unpack => {
                    let mut all: Vec<_> = inst.args.iter().flat_map(|&arg| self.registers(arg)).collect();
                    all.sort_unstable();
                    all.dedup();
                    Some(all)
                }
                Op::Get(local) => Some(
                    held.get(&local).map_or(vec![Register::Local(local)], |&value| self.registers(value)),
                ),
                Op::Set(local) => {
                    held.insert(local, inst.args[0]);
                    None
                }
                _ => None,
            };
            self.holders.extend(inst.results.iter().filter_map(|&result| Some((result, holders.clone()?))));

            let mut set = HashSet::new();
            for inner in &inst.blocks {
                walk(inner, &mut |inst| {
                    set.extend(if let Op::Set(local) = inst.op { Some(local) } else { None })
                });
            }
            let looping =
                if let Op::Loop(label) | Op::For { label, .. } = inst.op { Some(label) } else { None };
            for inner in &inst.blocks {
                held.retain(|local, _| !set.contains(local));
                self.trace(inner, depth + usize::from(looping.is_some()), held);
                held.retain(|local, _| !set.contains(local));
            }
            self.sets.extend(looping.map(|label| (label, set)));
        }
    }

    fn block(&mut self, block: &[Inst], depth: usize, flying: &mut InFlight) -> Result<(), Diagnostic> {
        for inst in block {
            for result in &inst.results {
                if let Some(flight) = flying.get(&Register::Value(*result))
                    && flight.outlived.is_some_and(|outlived| outlived <= self.levels[result])
                {
                    return Err(overwritten(flight));
                }
            }
            match inst.op {
                Op::Wgmma { a, alone, .. } => {
                    let words = if a.is_none() { &inst.args[..4] } else { &[] };
                    let flight = Flight { age: 0, outlived: None, span: inst.span };
                    flying.extend(words.iter().flat_map(|&word| self.registers(word)).map(|it| (it, flight)));
                    if alone {
                        commit(flying);
                    }
                }
                Op::WgmmaCommit => commit(flying),
                Op::WgmmaWait { pending, .. } => flying.retain(|_, flight| flight.age <= pending),
                Op::If => {
                    let mut other = flying.clone();
                    self.block(&inst.blocks[0], depth, flying)?;
                    self.block(&inst.blocks[1], depth, &mut other)?;
                    merge(flying, &other);
                }
                Op::Scope(label) => {
                    self.block(&inst.blocks[0], depth, flying)?;
                    merge(flying, &self.ends.remove(&label).unwrap_or_default());
                }
                Op::Loop(label) | Op::For { label, .. } => self.rounds(inst, label, depth + 1, flying)?,
                Op::Break(label) => merge(self.ends.entry(label).or_default(), &std::mem::take(flying)),
                Op::Continue(label) => {
                    merge(self.continued.entry(label).or_default(), &std::mem::take(flying))
                }
                Op::Return => flying.clear(),
                _ => {}
            }
        }
        Ok(())
    }

    /// Goes round a loop until nothing new reaches its head. That is kept, so nested loops cost little more.
    fn rounds(
        &mut self,
        inst: &Inst,
        label: Label,
        depth: usize,
        flying: &mut InFlight,
    ) -> Result<(), Diagnostic> {
        let mut head = self.heads.remove(&label).unwrap_or_default();
        merge(&mut head, flying);
        loop {
            let (before, mut tail) = (head.clone(), head.clone());
            self.block(&inst.blocks[0], depth, &mut tail)?;
            merge(&mut tail, &self.continued.remove(&label).unwrap_or_default());
            for (register, flight) in &mut tail {
                // A variable takes its next value as the round ends.
                if matches!(register, Register::Local(local) if self.sets[&label].contains(local)) {
                    return Err(overwritten(flight));
                }
                flight.outlived = Some(flight.outlived.map_or(depth, |outlived| outlived.min(depth)));
            }
            merge(&mut head, &tail);
            if head == before {
                break;
            }
        }
        *flying = self.ends.remove(&label).unwrap_or_default();
        if matches!(inst.op, Op::For { .. }) {
            merge(flying, &head);
        }
        self.heads.insert(label, head);
        Ok(())
    }
}

fn commit(flying: &mut InFlight) {
    flying.values_mut().for_each(|flight| flight.age = OLDEST.min(flight.age + 1));
}

fn overwritten(flight: &Flight) -> Diagnostic {
    let message = "this wgmma may still be reading its registers when the next round of the loop computes them \
                   anew; put a `wgmma_wait` that covers it before that, or at the end of the round";
    Diagnostic::new(flight.span, message)
}
