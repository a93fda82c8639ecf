//! Takes a kernel from tile IR to final thread IR.

use crate::ir::Kernel;
use crate::{Chip, Diagnostic};

/// Runs every pass, in order.
pub fn run(kernel: &mut Kernel, _chip: Chip) -> Result<(), Diagnostic> {
    let mut end = 0;
    for buffer in kernel.shared.values_mut() {
        buffer.offset = u32::next_multiple_of(end, buffer.alignment);
        end = buffer.offset + buffer.bytes;
    }
    kernel.contract.shared_bytes = end;
    Ok(())
}
