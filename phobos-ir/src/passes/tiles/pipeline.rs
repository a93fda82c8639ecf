//! Loads the operands of a loop's products some rounds before they are needed.
//!
//! Each operand has a ring of buffers. With `n` of them the loop becomes:
//!
//! ```text
//! fetch the first n - 1 rounds
//! for each round:
//!     wait for this round's copies; barrier
//!     start fetching round + n - 1, into the buffer that the previous round read
//!     the body
//!     store what was fetched into registers
//! ```
//!
//! A fetch is `cp.async` where the chip has it and nothing is converted, and otherwise a load into
//! registers. Those can also run one round ahead with a single buffer, at the price of a second barrier.
//! Nothing is fetched for a round that will not run.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::plan::{Staging, Unit};
use super::scratch::Scratch;
use super::window::Window;
use super::{Lowering, Tile};
use crate::Feature;
use crate::ir::{
    Access, Base, Binary, Compare, Inst, Label, Local, Op, Scalar, TileView, Usage, Value, walk,
};

/// A load that is issued early.
pub(super) struct Stream<'k> {
    pub load: &'k Inst,
    pub view: TileView,
    pub staging: Staging,
    /// The instructions of the body that lead to its args.
    slice: Vec<&'k Inst>,
    /// If its args do not depend on the round, it is fetched once.
    pub varies: bool,
    pub asynchronous: bool,
}

/// What a loop's body may change.
#[derive(Default)]
struct Effects {
    written: HashSet<Base>,
    set: HashSet<Local>,
    labels: HashSet<Label>,
    /// It may end a round early, or wait for another block's data.
    irregular: bool,
}

impl Effects {
    fn of(body: &[Inst]) -> Effects {
        let mut effects = Effects::default();
        walk(body, &mut |inst| {
            effects.written.extend(inst.op.written());
            effects.set.extend(inst.op.accumulators());
            match inst.op {
                Op::Set(local) => effects.set.extend([local]),
                Op::Scope(label) | Op::Loop(label) | Op::For { label, .. } => effects.labels.extend([label]),
                Op::Break(label) | Op::Continue(label) => {
                    effects.irregular |= !effects.labels.contains(&label)
                }
                Op::Return
                | Op::Fence
                | Op::WaitForPrevious
                | Op::Atomic(..)
                | Op::Load(_, Access::Ordered(_)) => effects.irregular = true,
                _ => {}
            }
        });
        effects
    }

    fn leaves_alone(&self, base: Base) -> bool {
        !matches!(base, Base::Shared(_)) && !self.written.iter().any(|written| written.may_alias(base))
    }

    /// Whether an op gives the same results for the same args, at any time during the loop.
    fn allows_early(&self, op: &Op) -> bool {
        match op {
            Op::Get(local) => !self.set.contains(local),
            Op::Load(place, _) => self.leaves_alone(place.base),
            _ => op.is_pure(),
        }
    }
}

impl<'k> Lowering<'k> {
    /// Lowers `inst` and returns true, if it is a loop with something to fetch early.
    pub(super) fn try_pipeline(&mut self, inst: &'k Inst) -> bool {
        let mut streams = self.streams(inst);
        if streams.is_empty() {
            return false;
        }
        if self.try_ring(inst, &streams) || self.try_ping_pong(inst, &streams) {
            return true;
        }
        let asynchronous = self.buffers_allowed > 1 && streams.iter().any(|it| it.asynchronous && it.varies);
        streams.iter_mut().for_each(|stream| stream.asynchronous &= asynchronous);
        let buffers = if asynchronous { self.buffers_allowed } else { self.buffers_allowed.min(2) };
        self.buffers_used = self.buffers_used.max(buffers);
        self.pipeline(inst, &streams, buffers, asynchronous);
        true
    }

    fn streams(&self, inst: &'k Inst) -> Vec<Stream<'k>> {
        let (Op::For { .. }, [body], &[index]) = (&inst.op, &inst.blocks[..], &inst.results[..]) else {
            return Vec::new();
        };
        let loads = body.iter().filter_map(|load| match load.op {
            Op::TileLoad(view) if self.plan.is_only_staged(load.results[0]) => {
                match self.plan.stagings(load.results[0]) {
                    &[staging] => Some((load, view, staging)),
                    _ => None,
                }
            }
            _ => None,
        });
        // A narrow index could overflow on looking ahead.
        if self.buffers_allowed == 0 || self.plan.element(index).bytes() < 4 || loads.clone().next().is_none()
        {
            return Vec::new();
        }
        let effects = Effects::of(body);
        let mut definitions = HashMap::new();
        for (position, inst) in body.iter().enumerate() {
            definitions.extend(inst.results.iter().map(|&result| (result, position)));
        }
        let stream = |(load, view, staging): (&'k Inst, TileView, Staging)| {
            let (mut positions, mut wanted, mut varies) = (BTreeSet::new(), load.args.clone(), false);
            while let Some(value) = wanted.pop() {
                varies |= value == index;
                if let Some(&position) =
                    definitions.get(&value).filter(|&&position| positions.insert(position))
                {
                    wanted.extend(&body[position].args);
                }
            }
            let slice: Vec<_> = positions.into_iter().map(|position| &body[position]).collect();
            let early =
                slice.iter().all(|it| effects.allows_early(&it.op) && !self.b.kernel.handles_tiles(it));
            let unchanged = [staging.through, staging.element] == [self.plan.element(load.results[0]); 2];
            let asynchronous = unchanged && !staging.turned && self.b.chip().has(Feature::AsyncCopy);
            (early && !effects.irregular && effects.leaves_alone(view.place.base)).then_some(Stream {
                load,
                view,
                staging,
                slice,
                varies,
                asynchronous,
            })
        };
        loads.filter_map(stream).collect()
    }

    fn pipeline(&mut self, inst: &'k Inst, streams: &[Stream<'k>], buffers: u32, asynchronous: bool) {
        let ahead = (buffers - 1).max(1);
        let rings: Vec<_> = streams.iter().map(|stream| self.ring(stream, buffers)).collect();
        self.b.span = inst.span;
        let streams: Vec<_> = streams.iter().zip(&rings).collect();
        self.prologue(inst, &streams, buffers, asynchronous);
        self.b.span = inst.span;
        let (cursor, zero) = (self.b.local("slot", Scalar::I32), self.int(0));
        self.b.set(cursor, zero);

        self.b.open();
        let barrier = Op::Barrier { id: 0, threads: self.b.kernel.contract.threads };
        if asynchronous {
            self.b.effect(Op::CopyWait(ahead - 1), &[]);
        }
        if streams.iter().any(|(stream, _)| stream.staging.unit == Unit::Wgmma) {
            self.b.effect(Op::FenceAsync, &[]);
        }
        self.b.effect(barrier.clone(), &[]);
        let slot = if buffers == 1 { zero } else { self.b.get(cursor) };
        let [next_slot, free_slot] = [1, buffers - 1].map(|further| self.slot_after(slot, further, buffers));
        let (index, runs) = self.round_after(inst, inst.results[0], ahead);
        let mut fetched = Vec::new();
        for &(stream, ring) in &streams {
            let current = self.slot(ring, if stream.varies { slot } else { zero });
            self.staged.insert((stream.load.results[0], stream.staging), current);
            if stream.varies {
                let target = self.slot(ring, free_slot);
                fetched.extend(
                    self.fetch(inst, stream, index, runs, &target).map(|it| (it, stream.staging, target)),
                );
            }
        }
        if asynchronous {
            self.b.effect(Op::CopyCommit, &[]);
        }
        for inner in &inst.blocks[0] {
            if !streams.iter().any(|(stream, _)| std::ptr::eq(stream.load, inner)) {
                self.inst(inner);
            }
        }
        self.b.span = inst.span;
        self.when(runs, |this| {
            if buffers == 1 {
                this.b.effect(barrier, &[]);
            }
            fetched.iter().for_each(|(tile, staging, target)| this.write_operand(target, tile, *staging));
        });
        self.b.set(cursor, next_slot);
        let body = self.b.close();
        self.copy(inst, vec![body]);
    }

    pub(super) fn ring(&mut self, stream: &Stream, buffers: u32) -> Scratch {
        self.b.span = stream.load.span;
        self.operand_scratch(
            self.plan.shape(stream.load.results[0]),
            stream.staging,
            if stream.varies { buffers } else { 1 },
        )
    }

    /// Fetches the rounds that the loop's first round takes to be under way.
    fn prologue(&mut self, inst: &Inst, streams: &[(&Stream, &Scratch)], buffers: u32, asynchronous: bool) {
        // The loop's own barriers order all its later fetches, and none is under way when it ends.
        self.touch(
            streams
                .iter()
                .flat_map(|(it, ring)| [(ring.base, Usage::Fill), (it.view.place.base, Usage::Read)]),
        );
        let (first, end) = (self.scalar(inst.args[0]), self.scalar(inst.args[1]));
        let starts = self.b.compare(Compare::Lt, first, end);
        for round in 0..buffers {
            let (slot, (index, reached)) = (self.int(round), self.round_after(inst, first, round));
            let runs = self.b.binary(Binary::And, starts, reached);
            let is_early = round < (buffers - 1).max(1);
            let mut fetched = Vec::new();
            for &(stream, ring) in streams.iter().filter(|(stream, _)| stream.varies || round == 0) {
                let target = self.slot(ring, slot);
                self.clear_padding(&target);
                if is_early {
                    fetched.extend(
                        self.fetch(inst, stream, index, runs, &target).map(|it| (it, stream.staging, target)),
                    );
                }
            }
            fetched.iter().for_each(|(tile, staging, target)| self.write_operand(target, tile, *staging));
            if is_early && asynchronous {
                self.b.effect(Op::CopyCommit, &[]);
            }
        }
    }

    /// The index `rounds` after one that the loop reaches, and whether it reaches that too.
    pub(super) fn round_after(&mut self, inst: &Inst, index: Value, rounds: u32) -> (Value, Value) {
        let (end, step) = (self.scalar(inst.args[1]), self.scalar(inst.args[2]));
        let distance = self.b.binary_int(Binary::Mul, step, rounds.into());
        let left = self.b.binary(Binary::Sub, end, index);
        (self.b.binary(Binary::Add, index, distance), self.b.compare(Compare::Lt, distance, left))
    }

    pub(super) fn slot_after(&mut self, slot: Value, further: u32, buffers: u32) -> Value {
        let (moved, limit) = (self.b.binary_int(Binary::Add, slot, further.into()), self.int(buffers));
        let (fits, wrapped) =
            (self.b.compare(Compare::Lt, moved, limit), self.b.binary(Binary::Sub, moved, limit));
        self.b.select(fits, moved, wrapped)
    }

    /// What the body's values that lead to a load will be, in the round with this index.
    pub(super) fn look_ahead(&mut self, inst: &Inst, stream: &Stream, index: Value) -> HashMap<Value, Value> {
        let mut early = HashMap::from([(inst.results[0], index)]);
        for step in &stream.slice {
            let results = self.repeat(step, &self.early(&early, &step.args));
            early.extend(step.results.iter().copied().zip(results));
        }
        early
    }

    pub(super) fn early(&self, early: &HashMap<Value, Value>, values: &[Value]) -> Vec<Value> {
        values.iter().map(|value| early.get(value).copied().unwrap_or(self.scalar(*value))).collect()
    }

    /// If `runs`, starts the load of the round with this index. Returns the tile, if it comes to registers.
    fn fetch(
        &mut self,
        inst: &Inst,
        stream: &Stream,
        index: Value,
        runs: Value,
        target: &Scratch,
    ) -> Option<Tile> {
        if !stream.asynchronous {
            return Some(self.fetch_to_registers(inst, stream, index, runs));
        }
        self.b.span = stream.load.span;
        self.when(runs, |this| {
            let window = this.window_ahead(inst, stream, index);
            this.copy_async(window, &this.plan.layout(stream.load.results[0]), target);
        });
        None
    }

    pub(super) fn fetch_to_registers(
        &mut self,
        inst: &Inst,
        stream: &Stream,
        index: Value,
        runs: Value,
    ) -> Tile {
        let result = stream.load.results[0];
        let (layout, element) = (self.plan.layout(result), self.plan.element(result));
        self.b.span = stream.load.span;
        let values = self.or_zeros(runs, (element, layout.registers().len()), |this| {
            let window = this.window_ahead(inst, stream, index);
            this.load(window, layout.clone()).values
        });
        Tile { layout, values }
    }

    pub(super) fn window_ahead(&mut self, inst: &Inst, stream: &Stream, index: Value) -> Window {
        let early = self.look_ahead(inst, stream, index);
        let args = self.early(&early, &stream.load.args);
        Window::new(stream.view, &args, self.plan.element(stream.load.results[0]))
    }
}
