//! Runs the blocks of one launch, as many at a time as fit, giving their warps turns in a seeded order.

use super::Settings;
use super::access::{Published, Window};
use super::block::Block;
use super::clock::{BlockSerial, History};
use super::fault::Failure;
use super::lanes::{LANES, Register};
use super::program::Program;
use super::storage::Allocation;
use super::trace::Recorder;
use super::warp::State;

/// A turn ends after at most this many loop iterations.
pub(super) const TURN_ITERATIONS: u64 = 256;

/// Warps that poll this often with nothing stored, by them or anyone, are deadlocked.
const IDLE_POLLS: u32 = 10_000;

/// SplitMix64.
pub(super) struct Random(pub u64);

impl Random {
    fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed >> 32) * bound) >> 32
    }
}

/// What the blocks of a running launch share.
pub(super) struct Grid<'g> {
    pub program: &'g Program,
    pub settings: Settings,
    pub size: [u32; 3],
    /// By parameter; a scalar's is empty.
    pub tensors: &'g [Window],
    pub extents: &'g [u64],
    pub initial_registers: Vec<Register>,
    pub memory: &'g mut [Allocation],
    pub history: &'g History,
    pub published: Published,
    /// Counts the strong writes that changed memory, which is what a spinning warp waits for.
    pub signals: u64,
    /// Counts stores, arrivals and exits.
    pub progress: u64,
    pub recorder: Option<&'g mut Recorder>,
}

/// What a launch's blocks did about the launch before.
#[derive(Clone, Copy, Default)]
pub(super) struct Waits {
    /// Some block waited, so this launch ends after that one.
    pub before_end: bool,
    /// Some block waited before it allowed the next launch, which thus starts after that one.
    pub before_next: bool,
}

/// The coordinates of a block, from its place in the order of starting.
pub(super) fn block_index(size: [u32; 3], number: u32) -> [u32; 3] {
    [number % size[0], number / size[0] % size[1], number / size[0] / size[1]]
}

impl Grid<'_> {
    pub fn warps_per_block(&self) -> usize {
        (self.program.kernel.contract.threads as usize).div_ceil(LANES)
    }

    pub fn run(&mut self, first: BlockSerial, room: usize, random: &mut Random) -> Result<Waits, Failure> {
        let mut unstarted = 0..self.size.iter().product::<u32>();
        let (mut resident, mut order) = (Vec::<Block>::new(), Vec::new());
        let (mut waits, mut idle_polls, mut progress) = (Waits::default(), 0, 0);
        loop {
            for number in unstarted.by_ref().take(room - resident.len()) {
                resident.push(Block::new(self, first + number, block_index(self.size, number)));
            }
            if resident.is_empty() {
                return Ok(waits);
            }
            let moved = match self.recorder {
                None => self.shuffled_round(&mut resident, &mut order, random)?,
                Some(_) => self.lockstep_round(&mut resident)?,
            };
            for block in resident.extract_if(.., |block| block.has_ended()) {
                if let Some((cause, step)) = block.loose_end() {
                    return Err(Failure::Block { block: block.state.index, step, cause });
                }
                waits.before_end |= block.state.waited;
                waits.before_next |= block.state.waited && !block.state.allowed_before_wait;
            }
            if moved {
                continue;
            }
            // A loop that looked like a spin may yet end by itself, so the sleepers get another go.
            idle_polls = if progress == self.progress { idle_polls + 1 } else { 0 };
            progress = self.progress;
            let polling = |state: State| matches!(state, State::Polling(_));
            let mut warps = resident.iter_mut().flat_map(|block| &mut block.warps);
            if idle_polls > IDLE_POLLS || !warps.any(|warp| polling(warp.state)) {
                return Err(Failure::deadlock(&resident, unstarted.len()));
            }
            let warps = resident.iter_mut().flat_map(|block| &mut block.warps);
            warps.filter(|warp| polling(warp.state)).for_each(|warp| warp.state = State::Ready);
        }
    }

    /// Offers each warp one turn, and says whether any took it.
    fn shuffled_round(
        &mut self,
        resident: &mut [Block],
        order: &mut Vec<(usize, usize)>,
        random: &mut Random,
    ) -> Result<bool, Failure> {
        order.extend((0..resident.len()).flat_map(|b| (0..self.warps_per_block()).map(move |w| (b, w))));
        let mut moved = false;
        while !order.is_empty() {
            let (block, warp) = order.swap_remove(random.below(order.len() as u64) as usize);
            let block = &mut resident[block];
            let turn = block.give_turn(self, warp, 1 + random.below(TURN_ITERATIONS) as u32);
            moved |= turn.map_err(|fault| Failure::in_warp(block, warp, *fault))?;
        }
        Ok(moved)
    }
}
