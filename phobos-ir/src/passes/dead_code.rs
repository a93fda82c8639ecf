//! Removes what nothing observable depends on.
//!
//! Marking starts from the ops that have effects, so a cycle through a local, such as a sum that is
//! never stored, goes too.

use crate::Diagnostic;
use crate::ir::{Access, Block, Handle, Inst, Kernel, Op};

pub(super) fn run(kernel: &mut Kernel) -> Result<(), Diagnostic> {
    let live = mark(kernel);
    sweep(&mut kernel.body, &mut live.into_iter());
    Ok(())
}

/// Whether an op must stay even if nothing uses its results.
fn has_effect(kernel: &Kernel, op: &Op) -> bool {
    match op {
        Op::Load(_, access) => matches!(access, Access::Ordered(_)),
        Op::Set(local) => kernel.locals[*local].home.is_some(),
        Op::Get(_) | Op::TileLoad(_) | Op::LoadMatrix { .. } | Op::Mma(_) => false,
        Op::Shuffle(_) | Op::Ballot | Op::Elect => false,
        Op::If | Op::Scope(_) | Op::For { .. } => false,
        _ => !op.is_pure(),
    }
}

/// Lists the instructions parents first, each with the position of its parent.
fn flatten<'k>(block: &'k [Inst], parent: Option<usize>, insts: &mut Vec<(&'k Inst, Option<usize>)>) {
    for inst in block {
        let position = insts.len();
        insts.push((inst, parent));
        inst.blocks.iter().for_each(|inner| flatten(inner, Some(position), insts));
    }
}

/// Whether each instruction is needed, parents first.
fn mark(kernel: &Kernel) -> Vec<bool> {
    let mut insts = Vec::new();
    flatten(&kernel.body, None, &mut insts);
    let mut definitions = vec![0; kernel.values.len()];
    let mut sets = vec![Vec::new(); kernel.locals.len()];
    let mut needed = Vec::new();
    for (position, (inst, _)) in insts.iter().enumerate() {
        inst.results.iter().for_each(|result| definitions[result.index()] = position);
        if let Op::Set(local) = inst.op {
            sets[local.index()].push(position);
        }
        if has_effect(kernel, &inst.op) {
            needed.push(position);
        }
    }

    let mut live = vec![false; insts.len()];
    while let Some(position) = needed.pop() {
        if std::mem::replace(&mut live[position], true) {
            continue;
        }
        let (inst, parent) = insts[position];
        needed.extend(parent);
        needed.extend(inst.args.iter().map(|arg| definitions[arg.index()]));
        let read =
            if let Op::Get(local) = &inst.op { std::slice::from_ref(local) } else { inst.op.accumulators() };
        read.iter().for_each(|local| needed.append(&mut sets[local.index()]));
    }
    live
}

fn sweep(block: &mut Block, live: &mut impl Iterator<Item = bool>) {
    block.retain_mut(|inst| {
        let keep = live.next() == Some(true);
        inst.blocks.iter_mut().for_each(|inner| sweep(inner, live));
        keep
    });
}
