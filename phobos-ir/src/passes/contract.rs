//! Records in the contract what the finished kernel does.

use crate::ir::{Base, Kernel, Op, walk};
use crate::{Diagnostic, ParameterKind};

pub(super) fn run(kernel: &mut Kernel) -> Result<(), Diagnostic> {
    let contract = &mut kernel.contract;
    walk(&kernel.body, &mut |inst| {
        contract.dependent |= inst.op == Op::WaitForPrevious;
        if let Some(Base::Tensor(index) | Base::Entry(index)) = inst.op.written()
            && let ParameterKind::Tensor { written, .. } | ParameterKind::Table { written, .. } =
                &mut contract.parameters[index].kind
        {
            *written = true;
        }
    });
    if contract.grid_barrier {
        // The device gives the state, not the caller.
        contract.parameters.pop();
    }
    contract.cooperative = contract.persistent || contract.grid_barrier;
    // Its blocks could not all be resident beside those of the launch before.
    contract.dependent &= !contract.cooperative;
    Ok(())
}
