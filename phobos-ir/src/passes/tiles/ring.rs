//! Pipelines a loop whose operands TMA can bring to `wgmma`.
//!
//! Each slot of the ring has two mbarriers: `full` counts the bytes that arrive, and `empty` the warps that
//! have finished with them. No barrier holds the block together, so one warpgroup can multiply while
//! another does something else. With `n` slots the loop becomes:
//!
//! ```text
//! fill the first n slots
//! for each round:
//!     wait until its slot is full
//!     the body
//!     arrive at the slot's `empty`
//!     the last warp waits for the others to arrive, fences, and fills the slot for round + n
//! ```
//!
//! If all the body's products are sums into variables that it leaves alone otherwise, they run on into the
//! next round, and a slot is given back a round later. The tensor cores then never drain.

use std::collections::HashMap;

use super::Lowering;
use super::boxes::{Boxed, box_bytes};
use super::pipeline::Stream;
use super::plan::{Operand, Unit};
use super::scratch::Scratch;
use super::warpgroup::accumulators;
use crate::ir::{
    Access, Address, Base, Binary, Compare, Context, Inst, LANES, Local, Op, Place, Scalar, Usage, Value,
    walk,
};
use crate::layout::VECTOR_BYTES;

const MBARRIER_BYTES: u32 = 8;

#[derive(Clone)]
pub(super) struct Ring {
    slots: u32,
    /// Each slot's `full`, then each slot's `empty`.
    mbarriers: Base,
    /// Counts rounds over two laps, which gives both a slot and its mbarriers' parity. It goes on counting
    /// when the loop is entered again.
    position: Local,
    operands: Vec<(Boxed, Scratch)>,
}

/// A slot on one lap.
#[derive(Clone, Copy)]
struct Turn {
    slot: Value,
    parity: Value,
    full: Address,
    empty: Address,
}

/// `variable += dot(..)`
pub(super) struct Sum<'k> {
    get: &'k Inst,
    dot: &'k Inst,
    set: &'k Inst,
    pub variable: Local,
}

impl<'k> Lowering<'k> {
    /// Lowers the loop and returns true, if TMA can bring all that changes from round to round.
    pub(super) fn try_ring(&mut self, inst: &'k Inst, streams: &[Stream<'k>]) -> bool {
        let boxed = |stream: &Stream| {
            let suits = stream.asynchronous && stream.staging.unit == Unit::Wgmma;
            suits.then(|| Boxed::new(self.plan, stream.load, stream.view))?
        };
        let boxes: Option<Vec<_>> = streams.iter().filter(|it| it.varies).map(boxed).collect();
        let slots = self.buffers_allowed;
        let Some(boxes) = boxes.filter(|boxes| !boxes.is_empty() && slots > 1) else { return false };
        self.buffers_used = self.buffers_used.max(slots);

        let (varying, fixed): (Vec<_>, Vec<_>) = streams.iter().partition(|it| it.varies);
        let operands =
            boxes.into_iter().zip(&varying).map(|(boxed, it)| (boxed, self.ring(it, slots))).collect();
        self.b.span = inst.span;
        let mbarriers = Base::Shared(self.b.shared("mbarriers", 2 * slots * MBARRIER_BYTES, MBARRIER_BYTES));
        let ring = Ring { slots, mbarriers, position: self.b.local("position", Scalar::I32), operands };
        self.ring_loop(inst, &ring, &varying, &fixed);
        self.rings.push(ring);
        true
    }

    fn ring_loop(&mut self, inst: &'k Inst, ring: &Ring, varying: &[&Stream<'k>], fixed: &[&Stream<'k>]) {
        let sums = self.running_sums(&inst.blocks[0], varying);
        let lag = u32::from(!sums.is_empty());
        let (first, end) = (self.scalar(inst.args[0]), self.scalar(inst.args[1]));
        let starts = self.b.compare(Compare::Lt, first, end);
        let position = self.b.get(ring.position);
        self.when(starts, |this| {
            (0..ring.slots - lag).for_each(|ahead| this.fill(inst, ring, varying, (first, position), ahead));
        });
        fixed.iter().for_each(|stream| self.stage_once(inst, stream, starts));

        self.b.span = inst.span;
        self.b.open();
        let (index, position) = (inst.results[0], self.b.get(ring.position));
        let turn = self.turn(ring, position, 0);
        self.wait_for_phase(turn.full, turn.parity);
        for (stream, (_, buffers)) in varying.iter().zip(&ring.operands) {
            let current = self.slot(buffers, turn.slot);
            self.staged.insert((stream.load.results[0], stream.staging), current);
        }
        self.round(inst, &[varying, fixed].concat(), &sums);
        if lag == 0 {
            self.give_back(turn);
        } else {
            self.b.effect(Op::WgmmaWait { pending: sums.len() as u32, accumulators: Vec::new() }, &[]);
            let follows = self.b.compare(Compare::Ne, index, first);
            self.give_back_previous(ring, follows);
        }
        self.fill(inst, ring, varying, (index, position), ring.slots - lag);
        let next = self.slot_after(position, 1, 2 * ring.slots);
        self.b.set(ring.position, next);
        let body = self.b.close();
        self.copy(inst, vec![body]);
        if lag == 1 {
            self.finish_sums(&sums);
            self.give_back_previous(ring, starts);
        }
    }

    /// Stages an operand that is the same in every round.
    fn stage_once(&mut self, inst: &Inst, stream: &Stream, starts: Value) {
        self.touch([(stream.view.place.base, Usage::Read)]);
        let tile = self.fetch_to_registers(inst, stream, self.scalar(inst.args[0]), starts);
        let scratch = self.stage(&tile, stream.staging);
        self.staged.insert((stream.load.results[0], stream.staging), scratch);
    }

    /// The loop's body without the loads of `streams`. It starts `sums` and does not wait for them.
    pub(super) fn round(&mut self, inst: &'k Inst, streams: &[&Stream], sums: &[Sum]) {
        for inner in &inst.blocks[0] {
            let is = |other: &Inst| std::ptr::eq(inner, other);
            if let Some(&Sum { dot, variable, .. }) = sums.iter().find(|sum| is(sum.dot)) {
                self.b.span = dot.span;
                let (layout, registers) = (self.plan.local_layout(variable), self.registers(variable));
                self.start_wgmma(&self.plan.products[&dot.results[0]], &layout, &registers, false);
            } else if !streams.iter().any(|it| is(it.load)) && !sums.iter().any(|it| is(it.get) || is(it.set))
            {
                self.inst(inner);
            }
        }
        self.b.span = inst.span;
    }

    pub(super) fn finish_sums(&mut self, sums: &[Sum]) {
        let of =
            |sum: &Sum| accumulators(&self.plan.local_layout(sum.variable), &self.registers(sum.variable));
        let accumulators = sums.iter().flat_map(of).collect();
        self.b.effect(Op::WgmmaWait { pending: 0, accumulators }, &[]);
    }

    /// The body's products, if each is by `wgmma` from `streams`, into a variable that nothing else there uses.
    pub(super) fn running_sums(&self, body: &'k [Inst], streams: &[&Stream]) -> Vec<Sum<'k>> {
        let (mut uses, mut accesses, mut dots) = (HashMap::new(), HashMap::new(), 0);
        walk(body, &mut |inst| {
            inst.args.iter().for_each(|&arg| *uses.entry(arg).or_insert(0) += 1);
            match inst.op {
                Op::Get(local) | Op::Set(local) => *accesses.entry(local).or_insert(0) += 1,
                Op::Dot { .. } => dots += 1,
                _ => {}
            }
        });
        let is_streamed = |operand: &Operand| {
            matches!(operand, Operand::Staged { source, staging, .. }
                if staging.unit == Unit::Wgmma && streams.iter().any(|it| it.load.results[0] == *source))
        };
        let sum = |set: &'k Inst| {
            let Op::Set(variable) = set.op else { return None };
            let product = self.plan.products.get(&set.args[0])?;
            let dot = body.iter().find(|it| it.results == set.args)?;
            let get = body.iter().find(|it| it.op == Op::Get(variable) && it.results == [dot.args[2]])?;
            let alone = [uses[&dot.args[2]], uses[&set.args[0]], accesses[&variable]] == [1, 1, 2];
            let in_registers = self.plan.kernel.locals[variable].home.is_none();
            (alone && in_registers && product.operands.iter().all(is_streamed)).then_some(Sum {
                get,
                dot,
                set,
                variable,
            })
        };
        let sums: Vec<_> = body.iter().filter_map(sum).collect();
        if sums.len() == dots { sums } else { Vec::new() }
    }

    /// Has the last warp start the copies of the round that lies `ahead` of this one, if that will run.
    fn fill(&mut self, inst: &Inst, ring: &Ring, streams: &[&Stream], round: (Value, Value), ahead: u32) {
        let (index, runs) = self.round_after(inst, round.0, ahead);
        let (warp, last) = (self.b.context(Context::Warp), self.int(self.warps() - 1));
        let is_last = self.b.compare(Compare::Eq, warp, last);
        let fills = self.b.binary(Binary::And, is_last, runs);
        self.when(fills, |this| {
            let turn = this.turn(ring, round.1, ahead);
            // On the first lap this names the phase before the first, which counts as ended.
            let previous = this.b.binary_int(Binary::Xor, turn.parity, 1);
            this.wait_for_phase(turn.empty, previous);
            this.in_one_lane(|this| {
                // Orders the slot's readers before the copies, whichever proxy they read in.
                this.b.effect(Op::FenceAsync, &[]);
                let bytes = ring.operands.iter().fold(this.int(0), |bytes, (boxed, buffers)| {
                    let more = this.b.binary_int(Binary::Add, bytes, box_bytes(buffers).into());
                    let has_map = this.has_map(boxed);
                    this.b.select(has_map, more, bytes)
                });
                this.b.effect(Op::MbarrierArrive(turn.full.place), &[turn.full.offset, bytes]);
                for (stream, (boxed, buffers)) in streams.iter().zip(&ring.operands) {
                    let has_map = this.has_map(boxed);
                    this.when(has_map, |this| {
                        let (early, target) =
                            (this.look_ahead(inst, stream, index), this.slot(buffers, turn.slot));
                        this.load_boxes(boxed, &early, &target, turn.full);
                    });
                }
            });
        });
    }

    fn give_back(&mut self, turn: Turn) {
        self.b.effect(Op::SyncWarp, &[]);
        self.in_one_lane(|this| this.b.effect(Op::MbarrierArrive(turn.empty.place), &[turn.empty.offset]));
    }

    fn give_back_previous(&mut self, ring: &Ring, has_previous: Value) {
        self.when(has_previous, |this| {
            let position = this.b.get(ring.position);
            let previous = this.turn(ring, position, 2 * ring.slots - 1);
            this.give_back(previous);
        });
    }

    fn turn(&mut self, ring: &Ring, position: Value, ahead: u32) -> Turn {
        let position = if ahead == 0 { position } else { self.slot_after(position, ahead, 2 * ring.slots) };
        let (slots, wrapped) =
            (self.int(ring.slots), self.b.binary_int(Binary::Sub, position, ring.slots.into()));
        let second_lap = self.b.compare(Compare::Ge, position, slots);
        let slot = self.b.select(second_lap, wrapped, position);
        let offset = self.b.binary_int(Binary::Mul, slot, MBARRIER_BYTES.into());
        let [full, empty] = [0, ring.slots * MBARRIER_BYTES].map(|bytes| Address {
            place: Place { base: ring.mbarriers, displacement: bytes.into() },
            offset,
        });
        Turn { slot, parity: self.b.convert(second_lap, Scalar::I32), full, empty }
    }

    fn wait_for_phase(&mut self, mbarrier: Address, parity: Value) {
        let label = self.b.label();
        let poll = self.b.block(|b| {
            let ended = b.emit(Op::MbarrierTryWait(mbarrier.place), &[mbarrier.offset, parity], Scalar::Bool);
            let leave = b.block(|b| b.effect(Op::Break(label), &[]));
            b.structured(Op::If, &[ended], vec![leave, Vec::new()]);
        });
        self.b.structured(Op::Loop(label), &[], vec![poll]);
    }

    fn in_one_lane(&mut self, then: impl FnOnce(&mut Self)) {
        let elected = self.b.emit(Op::Elect, &[], Scalar::Bool);
        self.when(elected, then);
    }

    fn warps(&self) -> u32 {
        self.b.kernel.contract.threads / LANES
    }

    /// What the kernel does before anything else.
    pub(super) fn set_up_rings(&mut self) {
        if self.rings.is_empty() {
            return;
        }
        self.b.span = self.b.kernel.span;
        let (thread, zero) = (self.b.context(Context::Thread), self.int(0));
        let is_first = self.b.compare(Compare::Eq, thread, zero);
        for ring in std::mem::take(&mut self.rings) {
            self.b.set(ring.position, zero);
            self.when(is_first, |this| {
                for mbarrier in 0..2 * ring.slots {
                    let place =
                        Place { base: ring.mbarriers, displacement: (mbarrier * MBARRIER_BYTES).into() };
                    let arrivals = this.int(if mbarrier < ring.slots { 1 } else { this.warps() });
                    this.b.effect(Op::MbarrierInit(place), &[zero, arrivals]);
                }
            });
            // Nothing is copied from an empty tensor, whose tiles are zeros.
            for (boxed, buffers) in &ring.operands {
                let has_map = self.has_map(boxed);
                self.branch(has_map, |_| {}, |this| this.clear(buffers.base, buffers.bytes() * ring.slots));
            }
        }
        self.b.effect(Op::FenceAsync, &[]);
        self.b.effect(Op::Barrier { id: 0, threads: self.b.kernel.contract.threads }, &[]);
    }

    fn clear(&mut self, base: Base, bytes: u32) {
        let thread = self.b.context(Context::Thread);
        let first = self.b.binary_int(Binary::Mul, thread, VECTOR_BYTES.into());
        let args = vec![first, self.int(bytes), self.int(self.b.kernel.contract.threads * VECTOR_BYTES)];
        let (offset, zeros) = (self.b.value(Scalar::I32), [self.int(0); 4]);
        let to = Address { place: Place { base, displacement: 0 }, offset };
        let body = self.b.block(|b| b.store(to, &zeros, VECTOR_BYTES, Access::Plain));
        let op = Op::For { label: self.b.label(), unroll: Some(1) };
        self.b.push(Inst { op, args, results: vec![offset], blocks: vec![body], span: self.b.span });
    }
}
