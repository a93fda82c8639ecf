//! Copies of boxes through tensor maps: `cp.async.bulk.tensor` in its tiled mode.

use super::access::{Located, Piece};
use super::clock::{Stamp, Via};
use super::fault::{Fault, Outcome};
use super::lanes::{LANES, Mask, Slot, lanes_of};
use super::program::Effect;
use super::shadow::PIECE;
use super::warp::Turn;
use crate::ir::{Base, Map, Place};

/// Where the swizzle of rows so wide puts a shared address: it XORs bits from 7 up into those from 4 up.
pub(super) fn swizzle(at: usize, row_bytes: usize) -> usize {
    at ^ (at >> 7 & (row_bytes / PIECE - 1)) << 4
}

/// A lane's groups of `StoreBox`es.
#[derive(Clone, Copy, Default)]
pub(super) struct BoxStores {
    committed: u32,
    awaited: u32,
    latest: Stamp,
}

impl BoxStores {
    /// The step of a store that may still be reading.
    pub fn unawaited(&self) -> Option<u32> {
        (self.latest.epoch > self.awaited).then_some(self.latest.step)
    }
}

/// A box in both memories.
struct Cut {
    shared: Located,
    tensor: Located,
    /// Where each piece lies in shared memory and, unless it is past the edge, in the tensor.
    pieces: Vec<(usize, Option<usize>)>,
}

impl Turn<'_, '_> {
    fn cut(&self, map: Map, (place, offset): (Place, Slot), first: &[Slot], lane: usize) -> Outcome<Cut> {
        let (contract, extents) = (&self.grid.program.kernel.contract, self.grid.extents);
        let map = &contract.tensor_maps[map.index];
        if let Some(cause) = map.obstacle(contract, extents) {
            return Err(Fault::new(1 << lane, cause));
        }
        let (shape, row) = (map.shape(contract, extents), map.row_bytes(contract) as usize);
        let element = contract.parameters[map.tensor].element.bytes() as usize;
        let first: Vec<i64> = first.iter().map(|&slot| self.operand(slot, lane)).collect();
        if first.last().is_some_and(|column| column * element as i64 % PIECE as i64 != 0) {
            let cause =
                format!("misaligned access: a box at {first:?} must start at a multiple of {PIECE} bytes");
            return Err(Fault::new(1 << lane, cause));
        }
        let bytes = map.lengths.iter().fold(element, |bytes, &length| bytes * length as usize);
        let shared =
            self.locate(place, offset, 1 << lane, bytes, if map.swizzled { 8 * row } else { 128 })?;
        let base = Base::Tensor(map.tensor);
        let tensor = Located { base, window: self.window(base), at: [0; LANES] };
        let in_tensor = |mut index: usize| {
            let (mut at, mut stride) = (tensor.window.start, element);
            for ((&length, &size), first) in map.lengths.iter().zip(&shape).zip(&first).rev() {
                let coordinate = first + (index % length as usize) as i64;
                at += u64::try_from(coordinate).ok().filter(|&it| it < size)? as usize * stride;
                (index, stride) = (index / length as usize, stride * size as usize);
            }
            Some(at)
        };
        let in_shared = |done| swizzle(shared.at[lane] + done, if map.swizzled { row } else { PIECE });
        let pieces =
            (0..bytes).step_by(PIECE).map(|done| (in_shared(done), in_tensor(done / element))).collect();
        Ok(Cut { shared, tensor, pieces })
    }

    pub fn load_box(&mut self, effect: &Effect, to: Place, from: Map, mbarrier: Place) -> Outcome {
        for lane in lanes_of(self.warp.active) {
            let cut = self.cut(from, (to, effect.args[0]), &effect.args[2..], lane)?;
            let stamp = self.count_bulk_copy(mbarrier, effect.args[1], lane, cut.pieces.len() * PIECE)?;
            for &(to, from) in &cut.pieces {
                let piece =
                    from.map_or(Ok(Piece::ZEROS), |at| self.fetch(&cut.tensor, at, PIECE, lane, stamp))?;
                self.deliver((&cut.shared, to), piece, PIECE, lane, stamp)?;
            }
        }
        Ok(())
    }

    pub fn store_box(&mut self, effect: &Effect, to: Map, from: Place) -> Outcome {
        for lane in lanes_of(self.warp.active) {
            if effect.args[1..].iter().any(|&slot| self.operand(slot, lane) < 0) {
                return Err(Fault::new(1 << lane, "overrun: a box is stored at a negative coordinate"));
            }
            let cut = self.cut(to, (from, effect.args[0]), &effect.args[1..], lane)?;
            let (agent, epoch) = (self.warp.view.stores, self.warp.box_stores[lane].committed + 1);
            let reads = Stamp { agent, epoch, ..self.warp.stamp(Via::BulkCopy, false, 1 << lane) };
            self.warp.box_stores[lane].latest = reads;
            for &(from, to) in &cut.pieces {
                let piece = self.fetch(&cut.shared, from, PIECE, lane, reads)?;
                if let Some(at) = to {
                    // No wait covers the writes: only the end of the launch does.
                    self.deliver((&cut.tensor, at), piece, PIECE, lane, Stamp { epoch: u32::MAX, ..reads })?;
                }
            }
        }
        Ok(())
    }

    pub fn commit_box_stores(&mut self, lanes: Mask) {
        lanes_of(lanes).for_each(|lane| self.warp.box_stores[lane].committed += 1);
    }

    pub fn wait_for_box_stores(&mut self, lanes: Mask, pending: u32) {
        let (agent, ordering) = (self.warp.view.stores, self.warp.with_exited(lanes));
        for lane in lanes_of(lanes) {
            let stores = &mut self.warp.box_stores[lane];
            stores.awaited = stores.committed.saturating_sub(pending).max(stores.awaited);
            self.warp.view.clock_mut(ordering).own_block.learn(agent, stores.awaited, 1 << lane);
        }
    }
}
