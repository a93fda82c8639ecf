//! Refuses an op that the chip lacks, since LLVM would abort on it.

use crate::ir::{Kernel, Op, walk};
use crate::{Diagnostic, Feature};

pub(super) fn run(kernel: &mut Kernel) -> Result<(), Diagnostic> {
    let chip = kernel.contract.chip;
    let mut first = None;
    walk(&kernel.body, &mut |inst| {
        let lacking = inst.op.needs(inst.args.len()).filter(|&feature| !chip.has(feature));
        // Fusion turns a stage's wait into other code.
        let lacking = lacking.filter(|_| !(kernel.switches.stage && inst.op == Op::WaitForPrevious));
        first = first.or(lacking.map(|feature| (feature, inst.span)));
    });
    let Some((feature, span)) = first else { return Ok(()) };
    let name = Feature::NAMED.iter().find(|(_, each)| *each == feature).map_or("", |(name, _)| name);
    let message =
        format!("{chip} cannot do this; put it under `if chip.{name}`, with another way in the `else`");
    Err(Diagnostic::new(span, message))
}
