//! Replaces a tile variable that is set only once by its value.
//!
//! That lets a `dot` in a loop see where its operand comes from, and stage it once, ahead of the loop.

use std::collections::HashMap;

use crate::Diagnostic;
use crate::ir::{Block, Holder, Kernel, Local, Op, Value, walk};

pub(super) fn run(kernel: &mut Kernel) -> Result<(), Diagnostic> {
    let mut sets = HashMap::new();
    walk(&kernel.body, &mut |inst| {
        if let Op::Set(local) = inst.op
            && kernel.locals[local].ty.shape.is_some()
            && kernel.locals[local].home.is_none()
        {
            *sets.entry(local).or_default() += 1;
        }
    });
    let mut forwarder = Forwarder { sets, ..Default::default() };
    forwarder.block(&mut kernel.body);
    for holder in kernel.variables.iter_mut().flat_map(|variable| &mut variable.holders) {
        let successor = match holder {
            Holder::Local(local) => forwarder.replaced.get(local),
            Holder::Value(value) => forwarder.renamed.get(value),
        };
        *holder = successor.map_or(*holder, |&value| Holder::Value(value));
    }
    Ok(())
}

#[derive(Default)]
struct Forwarder {
    sets: HashMap<Local, u32>,
    visible: HashMap<Local, Value>,
    replaced: HashMap<Local, Value>,
    renamed: HashMap<Value, Value>,
}

impl Forwarder {
    fn block(&mut self, block: &mut Block) {
        let mut set_here = Vec::new();
        for inst in block {
            inst.args.iter_mut().for_each(|arg| *arg = *self.renamed.get(arg).unwrap_or(arg));
            match inst.op {
                Op::Set(local) if self.sets.get(&local) == Some(&1) => {
                    self.visible.insert(local, inst.args[0]);
                    self.replaced.insert(local, inst.args[0]);
                    set_here.push(local);
                }
                Op::Get(local) => {
                    self.renamed.extend(self.visible.get(&local).map(|&it| (inst.results[0], it)))
                }
                _ => inst.blocks.iter_mut().for_each(|inner| self.block(inner)),
            }
        }
        for local in set_here {
            self.visible.remove(&local);
        }
    }
}
