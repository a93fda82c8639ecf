//! Gives each buffer that is used its place in the block's shared memory.
//!
//! A tile's buffer is needed from where it is filled to its last use, and shares its bytes with those that
//! are needed at other times. A buffer that the author declared keeps its bytes throughout.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use crate::Diagnostic;
use crate::ir::{Base, Inst, Kernel, Op, Shared, Usage};

/// What a block may have without asking the driver for more.
const DEFAULT_LIMIT: u32 = 48 << 10;

/// Placing a buffer takes a step for each that is in use.
const MAX_BUFFERS: usize = 2048;

/// Buffers past this many are left out of an error.
const BUFFERS_SHOWN: usize = 4;

/// A run of instructions, numbered parents first.
type Lifetime = Range<usize>;

const THROUGHOUT: Lifetime = 0..usize::MAX;

pub(super) fn run(kernel: &mut Kernel) -> Result<(), Diagnostic> {
    let mut lifetimes = lifetimes(&kernel.body);
    if kernel.switches.no_shared_reuse {
        lifetimes.iter_mut().for_each(|(_, lifetime)| *lifetime = THROUGHOUT);
    }
    // With the strictest alignment first, little is lost to padding.
    lifetimes.sort_by_key(|(buffer, lifetime)| (lifetime.start, Reverse(kernel.shared[*buffer].alignment)));
    // The buffers in use, by rising offset, each with its bytes and the end of its lifetime.
    let mut live: Vec<(Shared, Range<u64>, usize)> = Vec::new();
    let (mut peak, mut at_peak) = (0, Vec::new());
    for (buffer, lifetime) in lifetimes {
        live.retain(|&(_, _, until)| until > lifetime.start);
        if live.len() == MAX_BUFFERS {
            let message =
                format!("the kernel needs over {MAX_BUFFERS} buffers in shared memory at once; unroll less");
            return Err(Diagnostic::new(kernel.shared[buffer].span, message));
        }
        let info = &mut kernel.shared[buffer];
        let (bytes, alignment) = (u64::from(info.bytes), u64::from(info.alignment));
        let (mut offset, mut position) = (0, 0);
        while let Some((_, taken, _)) =
            live.get(position).filter(|(_, taken, _)| taken.start < offset + bytes)
        {
            offset = taken.end.next_multiple_of(alignment);
            position += 1;
        }
        info.offset = offset as u32;
        live.insert(position, (buffer, offset..offset + bytes, lifetime.end));
        if offset + bytes > peak {
            peak = offset + bytes;
            at_peak = live.iter().map(|&(buffer, ..)| buffer).collect();
        }
    }
    if peak > limit(kernel).into() {
        return Err(too_large(kernel, at_peak, peak));
    }
    kernel.contract.shared_bytes = peak as u32;
    Ok(())
}

fn lifetimes(body: &[Inst]) -> Vec<(Shared, Lifetime)> {
    let mut scan = Scan::default();
    scan.block(body);
    let lifetime = |seen: Option<Seen>| seen.map_or(THROUGHOUT, |seen| seen.first..scan.ends[seen.last]);
    scan.buffers.iter().map(|(&buffer, &seen)| (buffer, lifetime(seen))).collect()
}

/// The uses of a buffer that all lie in the block where it is filled.
#[derive(Clone, Copy)]
struct Seen {
    depth: usize,
    block: usize,
    first: usize,
    /// The last instruction of that block with a use inside it. A loop is thereby covered whole.
    last: usize,
}

#[derive(Default)]
struct Scan {
    /// `None` for a buffer that is needed throughout.
    buffers: BTreeMap<Shared, Option<Seen>>,
    /// For each instruction, the first that is not inside it.
    ends: Vec<usize>,
    /// Each open block's first instruction, and its current one.
    open: Vec<(usize, usize)>,
}

impl Scan {
    fn block(&mut self, block: &[Inst]) {
        let first = self.ends.len();
        for inst in block {
            let position = self.ends.len();
            self.ends.push(0);
            self.open.push((first, position));
            match &inst.op {
                Op::Touch(uses) => uses.iter().for_each(|it| self.note(it.base, it.usage == Usage::Fill)),
                // These go on after the instruction, until a wait that does not name the buffer.
                Op::CopyBulk { .. } | Op::LoadBox { .. } | Op::StoreBox { .. } | Op::Wgmma { .. } => {
                    self.buffers.extend(inst.op.buffers().map(|it| (it, None)))
                }
                op => op.places().for_each(|place| self.note(place.base, false)),
            }
            inst.blocks.iter().for_each(|inner| self.block(inner));
            self.open.pop();
            self.ends[position] = self.ends.len();
        }
    }

    fn note(&mut self, base: Base, fills: bool) {
        let Base::Shared(buffer) = base else { return };
        let depth = self.open.len() - 1;
        let (block, first) = self.open[depth];
        let seen =
            self.buffers.entry(buffer).or_insert(fills.then_some(Seen { depth, block, first, last: first }));
        *seen = seen.and_then(|seen| {
            let &(block, last) = self.open.get(seen.depth)?;
            (block == seen.block).then_some(Seen { last, ..seen })
        });
    }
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
