//! Runs a chain of launches, of which all but the first are dependent.
//!
//! The launches execute one after another, but the race check treats them as overlapping as far as a
//! card may let them. That finds a missing wait whichever way the timing would have fallen.

use std::collections::HashSet;

use super::access::Window;
use super::arithmetic::words;
use super::clock::{BlockSerial, History};
use super::grid::{Grid, Random};
use super::lanes::{LANES, Register};
use super::program::Uniform;
use super::storage::{Allocation, Storage, find};
use super::trace::Recorder;
use super::{Function, Settings, tables};
use crate::contract::tensor_bytes;
use crate::device::{DeviceError, Launch, Region, Result};
use crate::{Contract, Dim, ParameterKind, Scalar};

pub(super) fn run(
    chain: &[Launch<Function>],
    memory: &mut Vec<Allocation>,
    settings: Settings,
    random: &mut Random,
    recorder: Option<&mut Recorder>,
) -> Result<()> {
    let mut tensors = chain.iter().map(|launch| windows(launch, memory)).collect::<Result<Vec<_>>>()?;
    // A cooperative launch is never dependent, so it comes first.
    if chain[0].function().program.kernel.contract.grid_barrier {
        let bytes = Contract::GRID_STATE_BYTES;
        let mut storage = Storage::new(bytes, false);
        storage.overwrite(0..bytes).fill(0);
        tensors[0].push(Window { allocation: Some(memory.len()), start: 0, bytes, may_race: true });
        memory.push(Allocation::unaddressed(storage));
    }
    let mut written = HashSet::new();
    for (launch, windows) in chain.iter().zip(&mut tensors) {
        for (window, &writes) in windows.iter().zip(&launch.function().program.writes) {
            let (Some(allocation), range) = (window.allocation, window.range()) else { continue };
            memory[allocation].pull(range.clone());
            written.extend(writes.then_some((allocation, range)));
        }
        tables::add_windows(launch, windows, memory, &mut written)?;
    }
    for window in tensors.iter_mut().flatten() {
        window.may_race = written.iter().any(|(allocation, range)| {
            let own = window.range();
            window.allocation == Some(*allocation) && own.start < range.end && range.start < own.end
        });
    }
    let outcome = run_each(chain, &tensors, memory, settings, random, recorder);
    for (allocation, range) in written {
        memory[allocation].push(range);
        memory[allocation].storage.shadow.clear();
    }
    outcome
}

fn run_each(
    chain: &[Launch<Function>],
    tensors: &[Vec<Window>],
    memory: &mut [Allocation],
    settings: Settings,
    random: &mut Random,
    mut recorder: Option<&mut Recorder>,
) -> Result<()> {
    let (mut history, mut first): (History, BlockSerial) = Default::default();
    for (launch, tensors) in chain.iter().zip(tensors) {
        let Function { program, resources } = launch.function();
        let blocks = launch.grid().into_iter().try_fold(1, u32::checked_mul);
        let Some(end) = blocks.and_then(|blocks| first.checked_add(blocks)) else {
            return Err(refusal(launch, "the simulator runs fewer than 2^32 blocks at a time"));
        };
        history.first_blocks.push(first);
        let mut grid = Grid {
            program,
            settings,
            size: launch.grid(),
            tensors,
            extents: &launch.words()[program.kernel.contract.parameters.len()..],
            initial_registers: initial_registers(launch),
            memory,
            history: &history,
            published: Default::default(),
            signals: 0,
            progress: 0,
            recorder: recorder.as_deref_mut(),
        };
        let room = resources.blocks_per_sm as usize * settings.multiprocessors as usize;
        let waits = grid.run(first, room, random).map_err(|failure| {
            if let Some(recorder) = &mut recorder {
                recorder.fail(&failure, program);
            }
            failure.report(chain, &history)
        })?;
        if waits.before_next {
            history.done_at_start.clone_from(&history.done_after_wait);
        }
        if !waits.before_end {
            history.done_after_wait.clone_from(&history.done_at_start);
        }
        history.done_at_start.push(false);
        history.done_after_wait.push(true);
        first = end;
    }
    Ok(())
}

pub(super) fn refusal(launch: &Launch<Function>, cause: &str) -> DeviceError {
    let kernel = &launch.function().program.kernel.contract.name;
    DeviceError::Failed(format!("cannot launch kernel `{kernel}`: {cause}"))
}

/// The sizes that a launch gives to `dims`.
pub(super) fn shape(launch: &Launch<Function>, dims: &[Dim]) -> Vec<usize> {
    let extents = &launch.words()[launch.function().program.kernel.contract.parameters.len()..];
    let size = |dim: &Dim| match *dim {
        Dim::Fixed(size) => size as usize,
        Dim::Extent(index) => extents[index] as usize,
    };
    dims.iter().map(size).collect()
}

/// Each parameter's memory, as far as its shape reaches.
fn windows(launch: &Launch<Function>, memory: &[Allocation]) -> Result<Vec<Window>> {
    let parameters = &launch.function().program.kernel.contract.parameters;
    let windows = parameters.iter().zip(launch.words()).map(|(parameter, &address)| {
        let bytes = match &parameter.kind {
            ParameterKind::Scalar => return Ok(Window::default()),
            ParameterKind::Tensor { dims, row_stride, .. } => tensor_bytes(
                parameter.element,
                &shape(launch, dims),
                shape(launch, row_stride.as_slice()).pop(),
            ),
            ParameterKind::Table { dims, .. } => tensor_bytes(Scalar::U64, &shape(launch, &dims[..1]), None),
        };
        match find(memory, Region::new(address, bytes)) {
            Some((index, range)) => {
                Ok(Window { allocation: Some(index), start: range.start, bytes, may_race: false })
            }
            None if bytes == 0 => Ok(Window::default()),
            None => Err(refusal(launch, &format!("`{}` is not in allocated memory", parameter.name))),
        }
    });
    windows.collect()
}

fn initial_registers(launch: &Launch<Function>) -> Vec<Register> {
    let program = &launch.function().program;
    let mut registers = vec![[0; LANES]; program.registers];
    for (&(uniform, ty), &slot) in &program.uniforms {
        let bits = match uniform {
            Uniform::Bits(bits) => bits,
            Uniform::Word(index) => launch.words()[index],
        };
        for word in 0..words(ty) {
            registers[(slot + word) as usize] = [(bits >> (32 * word)) as u32; LANES];
        }
    }
    registers
}
