//! The memory that a launch reaches through no parameter of its own: constants, the tensors of its tables, and
//! for a fused kernel every allocation.
//!
//! Their windows follow those of the parameters and the grid barrier: the constants in order, then the tensors by address.

use std::collections::HashSet;
use std::ops::Range;

use super::Function;
use super::access::Window;
use super::chain::{refusal, shape};
use super::grid::Grid;
use super::storage::{Allocation, Storage, find};
use crate::contract::{TENSOR_ALIGNMENT, tensor_bytes};
use crate::device::{Launch, Region, Result};
use crate::{Parameter, ParameterKind};

/// Adds the windows, and an allocation for each constant, which the caller removes after the launch.
pub(super) fn add_windows(
    launch: &Launch<Function>,
    windows: &mut Vec<Window>,
    memory: &mut Vec<Allocation>,
    all_written: &mut HashSet<(usize, Range<usize>)>,
) -> Result<()> {
    let kernel = &launch.function().program.kernel;
    let mut entries = Vec::new();
    for (Parameter { name, element, kind }, table) in kernel.contract.parameters.iter().zip(&*windows) {
        let (ParameterKind::Table { dims, written }, Some(holder)) = (kind, table.allocation) else {
            continue;
        };
        let bytes = tensor_bytes(*element, &shape(launch, &dims[1..]), None);
        let addresses = memory[holder].storage.bytes[table.range()].as_chunks().0.to_vec();
        // A null entry is one that the kernel will not use.
        for (index, address) in
            addresses.into_iter().map(u64::from_le_bytes).enumerate().filter(|it| it.1 != 0)
        {
            let found = find(memory, Region::new(address, bytes));
            let Some((allocation, mut range)) = found.filter(|_| address.is_multiple_of(TENSOR_ALIGNMENT))
            else {
                let cause = format!(
                    "entry {index} of `{name}` is not {bytes} bytes of allocated memory at a multiple of {TENSOR_ALIGNMENT}"
                );
                return Err(refusal(launch, &cause));
            };
            if dims.len() == 1 {
                range.end = memory[allocation].region.bytes();
            }
            memory[allocation].pull(range.clone());
            entries.push(Window {
                allocation: Some(allocation),
                start: range.start,
                bytes: range.len(),
                may_race: false,
            });
            all_written.extend(written.then_some((allocation, range)));
        }
    }
    let reachable = |(_, allocation): &(usize, &mut Allocation)| {
        launch.function().program.reaches_anywhere && allocation.region.bytes() > 0
    };
    for (index, allocation) in memory.iter_mut().enumerate().filter(reachable) {
        let bytes = allocation.region.bytes();
        allocation.pull(0..bytes);
        entries.push(Window { allocation: Some(index), start: 0, bytes, may_race: false });
        all_written.insert((index, 0..bytes));
    }
    for constant in &kernel.constants {
        let bytes = constant.bytes.len();
        let mut storage = Storage::new(bytes, false);
        storage.overwrite(0..bytes).copy_from_slice(&constant.bytes);
        windows.push(Window { allocation: Some(memory.len()), start: 0, bytes, may_race: false });
        memory.push(Allocation::unaddressed(storage));
    }
    entries.sort_by_key(|window| (window.allocation, window.start, window.bytes));
    windows.extend(entries);
    Ok(())
}

impl Grid<'_> {
    fn added_windows(&self) -> &[Window] {
        let contract = &self.program.kernel.contract;
        &self.tensors[contract.parameters.len() + usize::from(contract.grid_barrier)..]
    }

    pub fn constant(&self, index: usize) -> Window {
        self.added_windows()[index]
    }

    /// The last of the tables' tensors that starts at or before `address`, with the address of its start.
    pub fn entry(&self, address: i64) -> (Window, i64) {
        let entries = &self.added_windows()[self.program.kernel.constants.len()..];
        let start = |window: &Window| {
            window
                .allocation
                .map_or(0, |index| self.memory[index].region.address() as i64 + window.start as i64)
        };
        let before = entries[..entries.partition_point(|window| start(window) <= address)].last();
        before.map_or_else(Default::default, |window| (*window, start(window)))
    }
}
