//! The order of a traced launch: block after block, and within a block the warps side by side, a line at a time.
//!
//! It is one of the orders that a card may choose, and the easiest to follow. Races are found in any order.

use super::Recorder;
use crate::sim::block::Block;
use crate::sim::fault::Failure;
use crate::sim::grid::{Grid, TURN_ITERATIONS};

/// A warp leads once it has been passed over this often, since those before it may be spinning on its store.
const PATIENCE: u32 = 256;

/// For the same reason a block makes way for the next after this many steps.
const BLOCK_STEPS: u32 = 1 << 16;

impl Grid<'_> {
    /// Runs each block as far as it can go, and says whether any moved.
    pub(in crate::sim) fn lockstep_round(&mut self, resident: &mut [Block]) -> Result<bool, Failure> {
        resident.iter_mut().try_fold(false, |moved, block| {
            self.tell(Recorder::enter, block);
            let outcome = self.run_in_step(block);
            self.tell(Recorder::leave, block);
            Ok(moved | outcome?)
        })
    }

    fn tell(&mut self, news: fn(&mut Recorder, &Block), block: &Block) {
        if let Some(recorder) = &mut self.recorder {
            news(recorder, block);
        }
    }

    /// The warps that are furthest behind go first, so that those which a branch has parted meet again.
    fn run_in_step(&mut self, block: &mut Block) -> Result<bool, Failure> {
        let mut passed_over = vec![0; block.warps.len()];
        for step in 0..BLOCK_STEPS {
            let ready = Vec::from_iter((0..block.warps.len()).filter(|&warp| block.can_go_on(self, warp)));
            let ranks = ready.iter().map(|&warp| (passed_over[warp] < PATIENCE, block.warps[warp].counter));
            let Some((_, counter)) = ranks.min() else { return Ok(step > 0) };
            for warp in ready {
                passed_over[warp] += 1;
                if block.warps[warp].counter == counter {
                    passed_over[warp] = 0;
                    let turn = block.give_turn(self, warp, TURN_ITERATIONS as u32);
                    self.tell(Recorder::end_turn, block);
                    turn.map_err(|fault| Failure::in_warp(block, warp, *fault))?;
                }
            }
        }
        Ok(true)
    }
}
