//! A resident block: its warps, shared memory and barriers.

use super::boxes::BoxStores;
use super::clock::{Agent, BlockSerial, Clock, View};
use super::fault::{Fault, Outcome};
use super::grid::Grid;
use super::lanes::{ALL_LANES, LANES};
use super::mbarrier::Mbarrier;
use super::storage::Storage;
use super::warp::{State, Turn, Warp};

const BARRIERS: usize = 16;
pub(super) const WARPGROUP: usize = 4;

#[derive(Default)]
struct Barrier {
    /// What the warps that are waiting asked for.
    threads: u32,
    arrived: usize,
    clock: Clock,
}

/// What the warps of a block share.
pub(super) struct BlockState {
    pub index: [u32; 3],
    pub shared: Storage,
    barriers: [Barrier; BARRIERS],
    pub mbarriers: Vec<Mbarrier>,
    pub phases_ended: u64,
    pub loop_steps: u64,
    /// Whether any warp has run `WaitForPrevious`.
    pub waited: bool,
    /// Whether any warp has run `AllowNext` without coming after such a wait.
    pub allowed_before_wait: bool,
}

pub(super) struct Block {
    pub state: BlockState,
    pub warps: Vec<Warp>,
    exited: usize,
}

impl Block {
    pub fn new(grid: &Grid, serial: BlockSerial, index: [u32; 3]) -> Self {
        let state = BlockState {
            index,
            shared: Storage::new(grid.program.kernel.contract.shared_bytes as usize, true),
            barriers: Default::default(),
            mbarriers: Vec::new(),
            phases_ended: 0,
            loop_steps: 0,
            waited: false,
            allowed_before_wait: false,
        };
        let count = grid.warps_per_block();
        let warp = |index| Warp::new(grid, index, View::new(serial, index as Agent, count as Agent));
        Self { state, warps: (0..count).map(warp).collect(), exited: 0 }
    }

    pub fn has_ended(&self) -> bool {
        self.exited == self.warps.len()
    }

    pub fn can_go_on(&self, grid: &Grid, warp: usize) -> bool {
        match self.warps[warp].state {
            State::Ready => true,
            State::AtMbarrier { phases_ended, .. } => phases_ended != self.state.phases_ended,
            State::Polling(signals) => signals != grid.signals,
            State::AtBarrier(_) | State::Exited => false,
        }
    }

    /// Gives a warp a turn if it can go on, and says whether it could.
    pub fn give_turn(&mut self, grid: &mut Grid, index: usize, iterations: u32) -> Outcome<bool> {
        if !self.can_go_on(grid, index) {
            return Ok(false);
        }
        let warp = &mut self.warps[index];
        if matches!(warp.state, State::AtMbarrier { .. }) {
            warp.counter -= 1;
        }
        warp.state = State::Ready;
        Turn { grid, block: &mut self.state, warp }.run(iterations)?;
        match warp.state {
            State::AtBarrier(id) => self.open_if_full(id),
            State::Exited => {
                // To barrier 0, a warp that has exited has arrived for good.
                warp.view.release(ALL_LANES, &mut self.state.barriers[0].clock);
                self.exited += 1;
                grid.progress += 1;
                self.open_if_full(0);
            }
            _ => {}
        }
        Ok(true)
    }

    fn open_if_full(&mut self, id: u32) {
        let barrier = &mut self.state.barriers[id as usize];
        let expected = (barrier.threads as usize).div_ceil(LANES);
        let excused = if id == 0 && expected == self.warps.len() { self.exited } else { 0 };
        if barrier.arrived == 0 || barrier.arrived + excused < expected {
            return;
        }
        for warp in self.warps.iter_mut().filter(|warp| warp.state == State::AtBarrier(id)) {
            warp.view.leave_barrier(&barrier.clock);
            warp.state = State::Ready;
        }
        barrier.arrived = 0;
        // The next warps to use a named barrier may be others, which learn nothing from these.
        if id != 0 {
            barrier.clock.assign(&Clock::default());
        }
    }

    /// What is wrong with the state that the block ended in, and the step to blame if there is one.
    pub fn loose_end(&self) -> Option<(&'static str, Option<u32>)> {
        if let Some(step) = self.state.mbarriers.iter().find_map(Mbarrier::unawaited_copy) {
            return Some(("the block ends without waiting for this bulk copy", Some(step)));
        }
        if let Some(step) = self.warps.iter().flat_map(|warp| &warp.box_stores).find_map(BoxStores::unawaited)
        {
            return Some(("the block ends without waiting for this store of a box", Some(step)));
        }
        let uneven =
            |group: &[Warp]| group.iter().any(|warp| warp.products.started != group[0].products.started);
        let cause = "the four warps of a warpgroup did not all run the same wgmmas";
        self.warps.chunks(WARPGROUP).any(uneven).then_some((cause, None))
    }
}

impl Turn<'_, '_> {
    pub fn reach_barrier(&mut self, id: u32, threads: u32) -> Outcome {
        let Some(barrier) = self.block.barriers.get_mut(id as usize) else {
            return Err(self.fault(format!("there is no barrier {id}: a block has {BARRIERS}")));
        };
        if barrier.arrived != 0 && barrier.threads != threads {
            let cause =
                format!("barrier {id} is for {threads} threads here, and {} elsewhere", barrier.threads);
            return Err(Fault::new(self.warp.active, cause));
        }
        barrier.threads = threads;
        barrier.arrived += 1;
        self.warp.view.release(ALL_LANES, &mut barrier.clock);
        self.warp.state = State::AtBarrier(id);
        Ok(())
    }
}
