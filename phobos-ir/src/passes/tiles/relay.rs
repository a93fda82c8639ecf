//! Pipelines a loop of sums by `wgmma` whose operands are converted, and so must pass through registers.
//!
//! The loads bound its speed, so each warp starts its next ones as soon as it has the registers free:
//!
//! ```text
//! store the first round; load the second
//! for each round:
//!     barrier
//!     start the products
//!     store the next round into the other buffer; fence
//!     load the round after that
//!     wait for the products
//! ```
//!
//! The fence waits for all of a thread's loads, which is why they follow it.

use super::pipeline::Stream;
use super::plan::Unit;
use super::{Lowering, Tile};
use crate::ir::{Binary, Compare, Inst, Local, Op, Scalar, Usage, Value};

const BUFFERS: u32 = 2;

impl<'k> Lowering<'k> {
    /// Lowers the loop and returns true, if it is of this kind.
    pub(super) fn try_relay(&mut self, inst: &'k Inst, streams: &[Stream<'k>]) -> bool {
        let streams: Vec<_> = streams.iter().collect();
        let sums = self.running_sums(&inst.blocks[0], &streams);
        let suits = |it: &&Stream| it.varies && !it.asynchronous && it.staging.unit == Unit::Wgmma;
        if self.buffers_allowed < BUFFERS || sums.is_empty() || !streams.iter().all(suits) {
            return false;
        }
        self.buffers_used = self.buffers_used.max(BUFFERS);
        let rings: Vec<_> = streams.iter().map(|stream| self.ring(stream, BUFFERS)).collect();
        let held: Vec<Vec<Local>> = streams.iter().map(|stream| self.holders(stream)).collect();
        let load = |this: &mut Self, from: Value, ahead: u32, runs: Value| {
            let (index, reached) = this.round_after(inst, from, ahead);
            let runs = this.b.binary(Binary::And, runs, reached);
            for (stream, locals) in streams.iter().zip(&held) {
                let tile = this.fetch_to_registers(inst, stream, index, runs);
                locals.iter().zip(tile.values).for_each(|(&local, value)| this.b.set(local, value));
            }
        };
        let store = |this: &mut Self, slot: Value| {
            for ((stream, locals), ring) in streams.iter().zip(&held).zip(&rings) {
                let values = locals.iter().map(|&local| this.b.get(local)).collect();
                let (layout, target) = (this.plan.layout(stream.load.results[0]), this.slot(ring, slot));
                this.write_operand(&target, &Tile { layout, values }, stream.staging);
            }
            this.b.effect(Op::FenceAsync, &[]);
        };

        self.b.span = inst.span;
        let tensors = streams.iter().map(|stream| (stream.view.place.base, Usage::Read));
        self.touch(rings.iter().map(|ring| (ring.base, Usage::Fill)).chain(tensors));
        let (first, end, zero) = (self.scalar(inst.args[0]), self.scalar(inst.args[1]), self.int(0));
        let (starts, cursor) = (self.b.compare(Compare::Lt, first, end), self.b.local("slot", Scalar::I32));
        self.b.set(cursor, zero);
        load(self, first, 0, starts);
        store(self, zero);
        load(self, first, 1, starts);

        self.b.open();
        self.b.effect(Op::Barrier { id: 0, threads: self.b.kernel.contract.threads }, &[]);
        let slot = self.b.get(cursor);
        for (stream, ring) in streams.iter().zip(&rings) {
            let current = self.slot(ring, slot);
            self.staged.insert((stream.load.results[0], stream.staging), current);
        }
        self.round(inst, &streams, &sums);
        let (other, always) = (self.b.binary_int(Binary::Xor, slot, 1), self.truth(true));
        store(self, other);
        load(self, inst.results[0], 2, always);
        self.b.span = inst.span;
        self.finish_sums(&sums);
        self.touch(rings.iter().map(|ring| (ring.base, Usage::Read)));
        self.b.set(cursor, other);
        let body = self.b.close();
        self.copy(inst, vec![body]);
        true
    }

    /// A local for each of a thread's elements of the stream's tile.
    fn holders(&mut self, stream: &Stream) -> Vec<Local> {
        let tile = stream.load.results[0];
        self.plan.layout(tile).registers().map(|_| self.b.local("fetched", self.plan.element(tile))).collect()
    }
}
