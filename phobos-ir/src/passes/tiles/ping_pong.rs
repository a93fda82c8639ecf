//! A ping-pong pipeline, for a loop of sums by `wgmma` whose operands are converted, and so must pass through registers.
//!
//! The loads bound its speed, and the fence that shows stores to `wgmma` waits for all of a thread's loads.
//! So the block's halves take turns, and the loads of one are in flight while the other stores. Each such
//! team has a buffer of its own, and brings the whole operands of every other round:
//!
//! ```text
//! each team loads its first round; the first team stores
//! for each round:
//!     barrier
//!     the team whose round this is loads its next
//!     start the products
//!     the other team stores the next round, and fences
//!     wait for the products
//! ```

use std::rc::Rc;

use super::pipeline::Stream;
use super::plan::Unit;
use super::ring::Sum;
use super::{Lowering, Tile};
use crate::ir::{Binary, Compare, Context, Inst, Local, Op, Scalar, Usage, Value, ValueInfo};
use crate::layout::{Layout, ROWS, VECTOR_BYTES};

const TEAMS: u32 = 2;

/// The registers of an SM, the most in one thread, and those that a thread needs for addresses.
const SM_REGISTERS: u32 = 1 << 16;
const MAX_REGISTERS: u32 = 256;
const SPARE_REGISTERS: u32 = 32;

impl<'k> Lowering<'k> {
    /// Lowers the loop and returns true, if it is of this kind and has the registers.
    pub(super) fn try_ping_pong(&mut self, inst: &'k Inst, streams: &[Stream<'k>]) -> bool {
        let suits = |it: &Stream| it.varies && !it.asynchronous && it.staging.unit == Unit::Wgmma;
        if self.buffers_allowed < TEAMS || !streams.iter().all(suits) {
            return false;
        }
        let streams: Vec<_> = streams.iter().collect();
        let sums = self.running_sums(&inst.blocks[0], &streams);
        let layouts: Vec<_> = streams.iter().map(|stream| self.team_layout(stream)).collect();
        let variables = sums.iter().map(|sum| self.plan.local_layout(sum.variable));
        let registers: usize = variables.chain(layouts.iter().cloned()).map(|it| it.registers().len()).sum();
        let available = MAX_REGISTERS.min(SM_REGISTERS / self.b.kernel.contract.threads);
        if sums.is_empty() || registers as u32 + SPARE_REGISTERS > available {
            return false;
        }
        self.buffers_used = self.buffers_used.max(TEAMS);
        self.ping_pong(inst, &streams, &layouts, &sums);
        true
    }

    fn team_layout(&self, stream: &Stream) -> Rc<Layout> {
        let tile = stream.load.results[0];
        let run = VECTOR_BYTES / self.plan.element(tile).bytes();
        Layout::blocked(self.plan.shape(tile), self.plan.warp_bits - 1, run, ROWS).into()
    }

    fn ping_pong(&mut self, inst: &'k Inst, streams: &[&Stream<'k>], layouts: &[Rc<Layout>], sums: &[Sum]) {
        let rings: Vec<_> = streams.iter().map(|stream| self.ring(stream, TEAMS)).collect();
        let held: Vec<_> = streams.iter().zip(layouts).map(|(it, layout)| self.holders(it, layout)).collect();
        let warp = self.b.context(Context::Warp);
        let team = self.b.binary_int(Binary::Shr, warp, self.plan.warp_bits as i64 - 1);
        let load = |this: &mut Self, index: Value| {
            let index = this.opaque(index);
            for ((stream, layout), locals) in streams.iter().zip(layouts).zip(&held) {
                this.b.span = stream.load.span;
                let window = this.window_ahead(inst, stream, index);
                let tile = this.load_seldom_masked(window, layout.clone());
                locals.iter().zip(tile.values).for_each(|(&local, value)| this.b.set(local, value));
            }
            this.b.span = inst.span;
        };
        let store = |this: &mut Self| {
            for (((stream, layout), locals), ring) in streams.iter().zip(layouts).zip(&held).zip(&rings) {
                let values = locals.iter().map(|&local| this.b.get(local)).collect();
                let tile = this.converted(&Tile { layout: layout.clone(), values }, stream.staging);
                let target = this.slot(ring, team);
                this.write_runs(&target, &tile);
            }
            this.b.effect(Op::FenceAsync, &[]);
        };

        self.b.span = inst.span;
        let tensors = streams.iter().map(|stream| (stream.view.place.base, Usage::Read));
        self.touch(rings.iter().map(|ring| (ring.base, Usage::Fill)).chain(tensors));
        let (first, end, zero) = (self.scalar(inst.args[0]), self.scalar(inst.args[1]), self.int(0));
        let (starts, leads) =
            (self.b.compare(Compare::Lt, first, end), self.b.compare(Compare::Eq, team, zero));
        let (second, continues) = self.round_after(inst, first, 1);
        let (own, reached) =
            (self.b.select(leads, first, second), self.b.binary(Binary::Or, leads, continues));
        let runs = self.b.binary(Binary::And, starts, reached);
        self.when(runs, |this| load(this, own));
        self.when(leads, store);
        let cursor = self.b.local("slot", Scalar::I32);
        self.b.set(cursor, zero);

        self.b.open();
        self.b.effect(Op::Barrier { id: 0, threads: self.b.kernel.contract.threads }, &[]);
        let slot = self.b.get(cursor);
        for (stream, ring) in streams.iter().zip(&rings) {
            let current = self.slot(ring, slot);
            self.staged.insert((stream.load.results[0], stream.staging), current);
        }
        let is_own = self.b.compare(Compare::Eq, slot, team);
        let load_next = |this: &mut Self| {
            let (index, runs) = this.round_after(inst, inst.results[0], TEAMS);
            this.when(runs, |this| load(this, index));
        };
        self.when(is_own, load_next);
        self.round(inst, streams, sums);
        self.branch(is_own, |_| {}, store);
        self.finish_sums(sums);
        self.touch(rings.iter().map(|ring| (ring.base, Usage::Read)));
        let other = self.b.binary_int(Binary::Xor, slot, 1);
        self.b.set(cursor, other);
        let body = self.b.close();
        self.copy(inst, vec![body]);
    }

    /// The same index, through an op that LLVM cannot see into. It would otherwise keep a running address for
    /// each load, and there are no registers left for those.
    fn opaque(&mut self, index: Value) -> Value {
        const FIRST_OPERAND: u8 = 0xf0;
        let (ValueInfo { ty, zero_bits, .. }, zero) =
            (self.b.kernel.values[index], self.b.int(Scalar::U32, 0));
        let mut words = self.b.reinterpret(&[index], Scalar::U32);
        words[0] = self.b.emit(Op::Logic3(FIRST_OPERAND), &[words[0], zero, zero], Scalar::U32);
        let same = self.b.reinterpret(&words, ty.element)[0];
        self.b.kernel.values[same].zero_bits = zero_bits;
        same
    }

    /// A local for each of a thread's elements of the stream's tile.
    fn holders(&mut self, stream: &Stream, layout: &Layout) -> Vec<Local> {
        let zero = self.b.constant(self.plan.element(stream.load.results[0]), 0);
        let locals: Vec<_> = layout.registers().map(|_| self.b.local("fetched", self.b.ty(zero))).collect();
        locals.iter().for_each(|&local| self.b.set(local, zero));
        locals
    }
}
