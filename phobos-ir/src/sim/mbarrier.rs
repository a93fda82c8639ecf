//! mbarriers. A phase ends when no arrival is pending and no byte is owed.

use super::access::Located;
use super::clock::{Agent, Clock, Stamp, Via, View};
use super::fault::{Fault, Outcome};
use super::lanes::{ALL_LANES, LANES, Mask, Slot, lanes_of};
use super::program::Effect;
use super::shadow::Hazard;
use super::warp::{State, Turn};
use crate::ir::Place;

const BYTES: usize = 8;

/// The most arrivals, and the most bytes, that one phase can count.
const MOST: i64 = (1 << 20) - 1;

#[derive(Default)]
pub(super) struct Mbarrier {
    at: usize,
    agent: Agent,
    init: Stamp,
    arrivals: i64,
    pending: i64,
    /// Bytes expected less bytes delivered. Either may come first.
    owed: i64,
    parity: u32,
    /// The phases that have ended, through every initialisation.
    ended: u32,
    /// The most of those that a wait has seen.
    awaited: u32,
    last_copy: Stamp,
    /// What arrivals have released, and what they had when the last phase ended.
    arriving: Clock,
    released: Clock,
}

impl Mbarrier {
    /// Ends the phase if it is complete, and says whether it was.
    fn settle(&mut self) -> bool {
        let complete = self.pending == 0 && self.owed == 0;
        if complete {
            (self.pending, self.parity, self.ended) = (self.arrivals, self.parity ^ 1, self.ended + 1);
            self.arriving.own_block.learn(self.agent, self.ended, ALL_LANES);
            self.released.assign(&self.arriving);
        }
        complete
    }

    /// The step of a bulk copy that may still be running.
    pub fn unawaited_copy(&self) -> Option<u32> {
        (self.last_copy.epoch > self.awaited).then_some(self.last_copy.step)
    }

    pub fn describe(&self) -> String {
        format!("{} of {} arrivals and {} bytes to come", self.pending, self.arrivals, self.owed)
    }
}

impl Turn<'_, '_> {
    pub fn operand(&self, slot: Slot, lane: usize) -> i64 {
        (self.warp.registers[slot as usize][lane] as i32).into()
    }

    /// The index of the mbarrier that `lanes` use at an address.
    fn mbarrier(&self, target: &Located, at: usize, lanes: Mask) -> Outcome<usize> {
        let Some(index) = self.block.mbarriers.iter().position(|mbarrier| mbarrier.at == at) else {
            let cause = format!("the mbarrier at {} is not initialised", self.describe(target, at));
            return Err(Fault::new(lanes, cause));
        };
        let by = self.accessor(lanes, self.warp.stamp(Via::Ordered, false, lanes));
        match self.block.mbarriers[index].init {
            init if by.sees(&init) => Ok(index),
            init => Err(self.conflict(target, at, &by, (Hazard::Race, init))),
        }
    }

    pub fn init_mbarrier(&mut self, effect: &Effect, place: Place) -> Outcome {
        let target = self.locate(place, effect.args[0], self.warp.active, BYTES, BYTES)?;
        for lane in lanes_of(self.warp.active) {
            let (at, arrivals) = (target.at[lane], self.operand(effect.args[1], lane));
            if !(1..=MOST).contains(&arrivals) {
                let cause = format!("an mbarrier counts 1 to {MOST} arrivals, not {arrivals}");
                return Err(Fault::new(1 << lane, cause));
            }
            let init = self.warp.stamp(Via::Plain, true, 1 << lane);
            self.write((&target, at), &arrivals.to_le_bytes(), false, 1 << lane, init)?;
            let mbarriers = &mut self.block.mbarriers;
            let index = mbarriers.iter().position(|mbarrier| mbarrier.at == at).unwrap_or_else(|| {
                let agent = View::AGENTS_PER_WARP * self.grid.warps_per_block() as Agent;
                mbarriers.push(Mbarrier {
                    at,
                    agent: agent + mbarriers.len() as Agent,
                    ..Mbarrier::default()
                });
                mbarriers.len() - 1
            });
            let mbarrier = &mut mbarriers[index];
            (mbarrier.init, mbarrier.arrivals, mbarrier.pending) = (init, arrivals, arrivals);
            (mbarrier.owed, mbarrier.parity) = (0, 0);
        }
        Ok(())
    }

    pub fn arrive(&mut self, effect: &Effect, place: Place) -> Outcome {
        let target = self.locate(place, effect.args[0], self.warp.active, BYTES, BYTES)?;
        for (at, lanes) in target.runs(self.warp.active) {
            let index = self.mbarrier(&target, at, lanes)?;
            self.warp.view.release(self.warp.with_exited(lanes), &mut self.block.mbarriers[index].arriving);
            for lane in lanes_of(lanes) {
                let bytes = effect.args.get(1).map_or(0, |&slot| self.operand(slot, lane));
                let mbarrier = &mut self.block.mbarriers[index];
                mbarrier.owed += bytes;
                if bytes < 0 || mbarrier.owed > MOST {
                    let cause = format!("an mbarrier expects 0 to {MOST} bytes, not {}", mbarrier.owed);
                    return Err(Fault::new(1 << lane, cause));
                }
                if mbarrier.pending == 0 {
                    let cause = format!("one arrival too many at an mbarrier with {}", mbarrier.describe());
                    return Err(Fault::new(1 << lane, cause));
                }
                mbarrier.pending -= 1;
                self.block.phases_ended += u64::from(mbarrier.settle());
            }
        }
        self.grid.progress += 1;
        Ok(())
    }

    /// Sleeps, to run again, unless every lane's phase has ended.
    pub fn try_wait(&mut self, effect: &Effect, place: Place) -> Outcome {
        let target = self.locate(place, effect.args[0], self.warp.active, BYTES, BYTES)?;
        for (at, lanes) in target.runs(self.warp.active) {
            let index = self.mbarrier(&target, at, lanes)?;
            let mbarrier = &mut self.block.mbarriers[index];
            let parities = &self.warp.registers[effect.args[1] as usize];
            if lanes_of(lanes).any(|lane| parities[lane] & 1 == mbarrier.parity) {
                self.warp.state = State::AtMbarrier { index, phases_ended: self.block.phases_ended };
                return Ok(());
            }
            mbarrier.awaited = mbarrier.ended;
            self.warp.view.clock_mut(self.warp.with_exited(lanes)).merge(&mbarrier.released);
        }
        self.warp.registers[effect.results[0] as usize] = [1; LANES];
        Ok(())
    }

    /// Delivers a bulk copy's bytes to its mbarrier, and gives the stamp of its reads.
    pub fn count_bulk_copy(
        &mut self,
        place: Place,
        offset: Slot,
        lane: usize,
        bytes: usize,
    ) -> Outcome<Stamp> {
        let lanes = 1 << lane;
        let target = self.locate(place, offset, lanes, BYTES, BYTES)?;
        let index = self.mbarrier(&target, target.at[lane], lanes)?;
        let Mbarrier { agent, ended, init, .. } = self.block.mbarriers[index];
        let stamp = Stamp { agent, epoch: ended + 1, ..self.warp.stamp(Via::BulkCopy, false, lanes) };
        if !self.warp.view.is_proxied(&init, lanes) {
            let by = self.accessor(lanes, stamp);
            return Err(self.conflict(&target, target.at[lane], &by, (Hazard::Unfenced, init)));
        }
        if bytes != 0 {
            let mbarrier = &mut self.block.mbarriers[index];
            mbarrier.owed -= bytes as i64;
            mbarrier.last_copy = stamp;
            self.block.phases_ended += u64::from(mbarrier.settle());
        }
        Ok(stamp)
    }
}
