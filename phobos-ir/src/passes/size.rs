//! Refuses a kernel that would keep the compiler busy for minutes, or use up its memory.

use crate::Diagnostic;
use crate::ir::{Inst, Kernel, Op};

/// LLVM needs many seconds for a kernel of this many.
pub(crate) const MAX_VALUES: usize = 100_000;

fn too_large(kernel: &Kernel, cause: &str) -> Diagnostic {
    Diagnostic::new(kernel.span, format!("the kernel is too large: {cause}"))
}

pub(super) fn check_values(kernel: &Kernel) -> Result<(), Diagnostic> {
    if kernel.values.len() <= MAX_VALUES {
        return Ok(());
    }
    let cause =
        format!("its tile ops give a thread over {MAX_VALUES} values; unroll less, or use smaller tiles");
    Err(too_large(kernel, &cause))
}

pub(super) fn run(kernel: &mut Kernel) -> Result<(), Diagnostic> {
    let (values, instructions) = (kernel.values.len(), unrolled(&kernel.body));
    log::debug!("kernel `{}` has {values} values and {instructions} instructions", kernel.contract.name);
    if instructions <= 2 * MAX_VALUES {
        return Ok(());
    }
    let cause =
        format!("it has over {} instructions once its loops are unrolled; unroll less", 2 * MAX_VALUES);
    Err(too_large(kernel, &cause))
}

fn unrolled(block: &[Inst]) -> usize {
    let size = |inst: &Inst| {
        let copies = if let Op::For { unroll: Some(copies), .. } = inst.op { copies as usize } else { 1 };
        inst.blocks.iter().map(|inner| unrolled(inner)).fold(1, usize::saturating_add).saturating_mul(copies)
    };
    block.iter().map(size).fold(0, usize::saturating_add)
}
