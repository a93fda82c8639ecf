//! Runs one warp until it has to wait.

use super::block::BlockState;
use super::boxes::BoxStores;
use super::clock::{Stamp, Via, View};
use super::fault::{Fault, Outcome};
use super::grid::Grid;
use super::lanes::*;
use super::program::{Effect, Requirement, Steer, Step};
use super::wgmma::Products;
use crate::ir::{Context, Op, Scalar, Shuffle};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Ready,
    AtBarrier(u32),
    /// Waits on an mbarrier, and tries again once the block's count of ended phases has left this value.
    AtMbarrier {
        index: usize,
        phases_ended: u64,
    },
    /// Spins on memory, and goes on once the grid's count of signals has left this value.
    Polling(u64),
    Exited,
}

pub(super) struct Warp {
    pub index: usize,
    pub state: State,
    /// The next step.
    pub counter: usize,
    pub active: Mask,
    /// The lanes that have not exited.
    alive: Mask,
    parked: Vec<Mask>,
    pub registers: Vec<Register>,
    pub view: View,
    /// For each lane, the groups of `cp.async` that it has committed.
    pub groups: [u32; LANES],
    pub box_stores: [BoxStores; LANES],
    pub products: Products,
    /// The step of the latest strong read.
    pub last_poll: usize,
    /// The first strong read of the latest loop iteration: its step, address and the signals until then.
    pub loop_poll: Option<(usize, usize, u64)>,
}

impl Warp {
    pub fn new(grid: &Grid, index: usize, view: View) -> Self {
        let threads = grid.program.kernel.contract.threads as usize;
        let alive = ALL_LANES >> (LANES - (threads - index * LANES).min(LANES));
        Self {
            index,
            state: State::Ready,
            counter: 0,
            active: alive,
            alive,
            parked: vec![0; grid.program.parked_masks],
            registers: grid.initial_registers.clone(),
            view,
            groups: [0; LANES],
            box_stores: Default::default(),
            products: Products::default(),
            last_poll: 0,
            loop_poll: None,
        }
    }

    /// One lane's value of a type.
    pub fn bits(&self, slot: Slot, ty: Scalar, lane: usize) -> u64 {
        let word = |index: Slot| u64::from(self.registers[index as usize][lane]);
        word(slot) | if ty.bytes() == 8 { word(slot + 1) << 32 } else { 0 }
    }

    /// `lanes` for the purpose of ordering memory, where lanes that have exited go with the rest.
    pub fn with_exited(&self, lanes: Mask) -> Mask {
        if lanes == self.alive { ALL_LANES } else { lanes }
    }

    /// The mark of an access that `lanes` make in the current step.
    #[inline]
    pub fn stamp(&self, via: Via, wrote: bool, lanes: Mask) -> Stamp {
        let View { block, threads: agent, epoch, .. } = self.view;
        Stamp { block, epoch, lanes, step: self.counter as u32 - 1, agent, via, wrote }
    }
}

/// A warp's turn, with all that it can reach.
pub(super) struct Turn<'t, 'g> {
    pub grid: &'t mut Grid<'g>,
    pub block: &'t mut BlockState,
    pub warp: &'t mut Warp,
}

impl Turn<'_, '_> {
    /// Runs until the warp waits or exits, or has gone round loops `iterations` times.
    pub fn run(&mut self, mut iterations: u32) -> Outcome {
        let program = self.grid.program;
        while let Some(step) = program.steps.get(self.warp.counter) {
            let warp = &mut *self.warp;
            warp.counter += 1;
            match *step {
                Step::Compute(routine, ref operands) => routine(&mut warp.registers, operands),
                Step::Copy { to, from } => warp.registers[to as usize] = warp.registers[from as usize],
                Step::Set { to, from } if warp.active == ALL_LANES => {
                    warp.registers[to as usize] = warp.registers[from as usize];
                }
                Step::Set { to, from } => {
                    let (new, old) = (&warp.registers[from as usize], &warp.registers[to as usize]);
                    warp.registers[to as usize] = blend(warp.active, new, old);
                }
                Step::Require { requirement, value, ty } => self.require(requirement, value, ty)?,
                Step::Touch(slot) => {
                    if !warp.products.touch(slot) {
                        return Err(self.fault("uses an accumulator while a wgmma is in flight"));
                    }
                }
                Step::Effect(index) => {
                    self.effect(&program.effects[index as usize])?;
                    if self.warp.state != State::Ready {
                        return Ok(());
                    }
                }
                Step::Steer { how, parked, skip } => {
                    let parked = &mut warp.parked[parked as usize];
                    match how {
                        Steer::ParkUnless(condition) => {
                            let staying = true_lanes(&warp.registers[condition as usize]);
                            *parked |= warp.active & !staying;
                            warp.active &= staying;
                        }
                        Steer::Park => *parked |= std::mem::take(&mut warp.active),
                        Steer::Swap => std::mem::swap(parked, &mut warp.active),
                        Steer::Join => warp.active |= std::mem::take(parked),
                        Steer::Exit => warp.alive &= !std::mem::take(&mut warp.active),
                    }
                    if warp.active == 0 {
                        warp.counter = skip as usize;
                    }
                }
                Step::Probe(index) => {
                    if self.grid.recorder.as_mut().is_some_and(|recorder| !recorder.probe(index, warp)) {
                        warp.counter -= 1;
                        return Ok(());
                    }
                }
                Step::Repeat(head) => {
                    self.block.loop_steps += (warp.counter - head as usize) as u64;
                    let limit = self.grid.settings.step_limit;
                    if self.block.loop_steps > limit {
                        return Err(self.fault(format!("runaway loop: the block has run over {limit} steps")));
                    }
                    warp.counter = head as usize;
                    iterations -= 1;
                    if iterations == 0 {
                        return Ok(());
                    }
                }
            }
        }
        self.warp.state = State::Exited;
        Ok(())
    }

    /// A fault of the first active lane.
    pub fn fault(&self, cause: impl Into<String>) -> Box<Fault> {
        Fault::new(self.warp.active, cause)
    }

    fn require(&self, requirement: Requirement, value: Slot, ty: Scalar) -> Outcome {
        let bits = |lane| self.warp.bits(value, ty, lane);
        let Some(lane) = lanes_of(self.warp.active).find(|&lane| !requirement.admits(bits(lane))) else {
            return Ok(());
        };
        let cause = match requirement {
            Requirement::Divisor => "divides an integer by zero".to_owned(),
            Requirement::Shift { width } => format!("shifts {width} bits by {}", ty.integer(bits(lane))),
        };
        Err(Fault::new(1 << lane, cause))
    }

    /// Checks that a collective op has the lanes it needs.
    fn converged(&self, op: &Op) -> Outcome {
        let needed = match op {
            Op::SyncWarp | Op::Barrier { .. } => self.warp.alive,
            Op::Shuffle(_) | Op::Ballot | Op::Elect | Op::LoadMatrix { .. } | Op::Mma(_) => ALL_LANES,
            Op::Wgmma { .. } | Op::WgmmaWait { .. } | Op::SetRegisters { .. } => ALL_LANES,
            Op::WgmmaFence { .. } | Op::WgmmaCommit | Op::StoreMatrix { .. } => ALL_LANES,
            _ => return Ok(()),
        };
        match self.warp.active {
            active if active == needed => Ok(()),
            active => {
                Err(self.fault(format!("needs the whole warp, but only lanes {active:#010x} are here")))
            }
        }
    }

    fn effect(&mut self, effect: &Effect) -> Outcome {
        self.converged(&effect.op)?;
        let warp = &mut *self.warp;
        let (active, ordering) = (warp.active, warp.with_exited(warp.active));
        let arg = |index: usize| &warp.registers[effect.args[index] as usize];
        let result = match effect.op {
            Op::Context(Context::Thread) => each(|lane| (warp.index * LANES + lane) as u32),
            Op::Context(Context::Lane) => each(|lane| lane as u32),
            Op::Context(Context::Warp) => [warp.index as u32; LANES],
            Op::Context(Context::Block(axis)) => [self.block.index[axis]; LANES],
            Op::Context(Context::Blocks(axis)) => [self.grid.size[axis]; LANES],
            Op::Shuffle(mode) => shuffle(mode, arg(0), arg(1)),
            Op::Ballot => [true_lanes(arg(0)); LANES],
            Op::Elect => each(|lane| (lane == 0).into()),
            _ => return self.act(effect, active, ordering),
        };
        warp.registers[effect.results[0] as usize] = result;
        Ok(())
    }

    fn act(&mut self, effect: &Effect, active: Mask, ordering: Mask) -> Outcome {
        let warp = &mut *self.warp;
        match effect.op {
            Op::Load(place, access) => self.load(effect, place, access)?,
            Op::Store(place, access) => self.store(effect, place, access)?,
            Op::Atomic(place, atomic, order) => self.atomic(effect, place, atomic, order)?,
            Op::Fence => warp.view.fence(ordering),
            Op::FenceAsync => warp.view.fence_async(ordering),
            Op::SyncWarp => warp.view.sync_warp(),
            Op::Barrier { id, threads } => self.reach_barrier(id, threads)?,
            Op::CopyAsync { to, from, bytes } => self.copy_async(effect, to, from, bytes as usize)?,
            Op::CopyCommit => lanes_of(active).for_each(|lane| warp.groups[lane] += 1),
            Op::CopyWait(pending) => {
                for lane in lanes_of(active) {
                    let done = &mut warp.view.groups_done[lane];
                    *done = warp.groups[lane].saturating_sub(pending).max(*done);
                }
            }
            Op::MbarrierInit(place) => self.init_mbarrier(effect, place)?,
            Op::MbarrierArrive(place) => self.arrive(effect, place)?,
            Op::MbarrierTryWait(place) => self.try_wait(effect, place)?,
            Op::CopyBulk { to, from, mbarrier, .. } => self.copy_bulk(effect, to, from, mbarrier)?,
            Op::LoadBox { to, from, mbarrier } => self.load_box(effect, to, from, mbarrier)?,
            Op::StoreBox { to, from } => self.store_box(effect, to, from)?,
            Op::StoreBoxCommit => self.commit_box_stores(active),
            Op::StoreBoxWait(pending) => self.wait_for_box_stores(active, pending),
            Op::LoadMatrix { from, transposed } => self.load_matrix(effect, from, transposed)?,
            Op::StoreMatrix { to, transposed } => self.store_matrix(effect, to, transposed)?,
            Op::Mma(element) => self.mma(effect, element),
            Op::WgmmaFence { .. } => warp.products.fence(),
            Op::Wgmma { .. } => self.wgmma(effect)?,
            Op::WgmmaCommit => warp.products.commit(),
            Op::WgmmaWait { pending, .. } => self.wait_for_wgmma(effect, pending)?,
            Op::WaitForPrevious => {
                warp.view.clock_mut(ordering).waited = true;
                self.block.waited = true;
            }
            Op::AllowNext => self.block.allowed_before_wait |= !warp.view.has_waited(active),
            Op::Print(ref texts) => self.print(effect, texts),
            Op::Fail(ref message) => return Err(self.fault(format!("assertion failed: {message}"))),
            Op::CheckBounds => self.check_bounds(effect)?,
            Op::Prefetch(_) | Op::SetRegisters { .. } => {}
            _ => return Err(self.fault(format!("{:?} is not thread IR", effect.op))),
        }
        Ok(())
    }
}

/// `shfl.sync` over the whole warp, which uses the low five bits of `by`.
fn shuffle(mode: Shuffle, values: &Register, by: &Register) -> Register {
    let by = |lane: usize| by[lane] as usize % LANES;
    match mode {
        Shuffle::Index => each(|lane| values[by(lane)]),
        Shuffle::Xor => each(|lane| values[lane ^ by(lane)]),
        Shuffle::Up => each(|lane| values[lane.checked_sub(by(lane)).unwrap_or(lane)]),
        Shuffle::Down => each(|lane| *values.get(lane + by(lane)).unwrap_or(&values[lane])),
    }
}
