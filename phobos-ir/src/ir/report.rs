//! Tells a kernel's author what the passes did.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::{Kernel, Op, SharedInfo, walk};

/// What the passes did that cannot be read from the IR that they leave.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// The uses of memory by tiles, before each of which a barrier might have stood.
    pub barrier_sites: usize,
    pub barriers_kept: usize,
    /// The most that a pipelined loop has for one operand, or 0 if no loop is pipelined.
    pub pipeline_buffers: u32,
}

impl Kernel {
    /// A few lines on the shared memory, barriers and pipelining of final thread IR.
    pub fn report(&self) -> String {
        let (mut used, mut barriers) = (BTreeSet::new(), 0);
        walk(&self.body, &mut |inst| {
            used.extend(inst.op.buffers());
            barriers += usize::from(matches!(inst.op, Op::Barrier { .. }));
        });
        let buffers: Vec<&SharedInfo> = used.into_iter().map(|buffer| &self.shared[buffer]).collect();
        let overlap = |a: &SharedInfo, b: &SharedInfo| {
            !std::ptr::eq(a, b) && a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes
        };
        let sharing = buffers.iter().filter(|a| buffers.iter().any(|b| overlap(a, b))).count();
        let apart: u64 = buffers.iter().map(|buffer| u64::from(buffer.bytes)).sum();

        let contract = &self.contract;
        let mut text =
            format!("kernel `{}` for {}, {} threads\n", contract.name, contract.chip, contract.threads);
        _ = writeln!(text, "shared memory: {} bytes", contract.shared_bytes);
        if sharing > 0 {
            let saved = apart.saturating_sub(contract.shared_bytes.into());
            _ = writeln!(text, "  {sharing} of {} buffers share bytes, which saves {saved}", buffers.len());
        }
        for SharedInfo { name, bytes, offset, span, .. } in buffers {
            let (file, line, _) = self.sources.locate(*span);
            _ = writeln!(text, "  {bytes} bytes at {offset}: `{name}` of {file}:{line}");
        }
        let Tally { barrier_sites, barriers_kept, pipeline_buffers } = self.tally;
        _ = writeln!(
            text,
            "barriers: {barriers_kept} kept and {} dropped between tile ops, and {} of the source or a pipeline",
            barrier_sites.saturating_sub(barriers_kept),
            barriers.saturating_sub(barriers_kept),
        );
        _ = match pipeline_buffers {
            0 => writeln!(text, "pipelining: none"),
            buffers => writeln!(text, "pipelining: {buffers} deep"),
        };
        text
    }
}
