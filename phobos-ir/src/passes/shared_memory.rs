//! Gives each buffer that is used its place in the block's shared memory.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use crate::Diagnostic;
use crate::ir::{Kernel, Shared, walk};

/// What a block may have without asking the driver for more.
const DEFAULT_LIMIT: u32 = 48 << 10;

/// Buffers past this many are left out of an error.
const BUFFERS_SHOWN: usize = 4;

pub(super) fn run(kernel: &mut Kernel) -> Result<(), Diagnostic> {
    let mut used = BTreeSet::new();
    walk(&kernel.body, &mut |inst| used.extend(inst.op.buffers()));
    let mut buffers = Vec::from_iter(used);
    // With the strictest alignment first, little is lost to padding.
    buffers.sort_by_key(|&buffer| Reverse(kernel.shared[buffer].alignment));
    let mut end = 0u64;
    for &buffer in &buffers {
        let buffer = &mut kernel.shared[buffer];
        let offset = end.next_multiple_of(buffer.alignment.into());
        buffer.offset = offset as u32;
        end = offset + u64::from(buffer.bytes);
    }
    if end > limit(kernel).into() {
        return Err(too_large(kernel, buffers, end));
    }
    kernel.contract.shared_bytes = end as u32;
    Ok(())
}

/// The bytes of shared memory that the kernel may use.
fn limit(kernel: &Kernel) -> u32 {
    if kernel.attributes.large_shared { kernel.contract.chip.block_shared_bytes() } else { DEFAULT_LIMIT }
}

fn too_large(kernel: &Kernel, mut buffers: Vec<Shared>, bytes: u64) -> Diagnostic {
    buffers.sort_by_key(|&buffer| Reverse(kernel.shared[buffer].bytes));
    let largest = buffers.iter().take(BUFFERS_SHOWN).map(|&buffer| &kernel.shared[buffer]);
    let largest: Vec<_> = largest.map(|buffer| format!("`{}` takes {}", buffer.name, buffer.bytes)).collect();
    let (chip, most) = (kernel.contract.chip, kernel.contract.chip.block_shared_bytes());
    let remedy = if bytes <= most.into() {
        format!("past {DEFAULT_LIMIT} it must be marked `@dynshared`, which allows {most} on {chip}")
    } else {
        format!("{chip} gives a block at most {most}, with `@dynshared`")
    };
    let message =
        format!("the kernel needs {bytes} bytes of shared memory ({}); {remedy}", largest.join(", "));
    Diagnostic::new(kernel.shared[buffers[0]].span, message)
}
