//! Loads, stores, atomics and asynchronous copies, with their checks.
//!
//! A copy moves its bytes at once. Its stamp is what keeps them out of reach until its wait.

use super::clock::{GridTimes, Stamp, Via};
use super::fault::{Fault, Outcome};
use super::lanes::*;
use super::program::Effect;
use super::shadow::{Accessor, Hazard, PIECE};
use super::storage::Storage;
use super::warp::{State, Turn};
use crate::ir::{Access, Atomic, Base, Order, Place, Scalar};

/// A tensor or shared buffer, as part of its storage.
#[derive(Clone, Copy, Default)]
pub(super) struct Window {
    /// `None` for the block's shared memory.
    pub allocation: Option<usize>,
    pub start: usize,
    pub bytes: usize,
    /// Data that no launch of the chain writes cannot race, and needs no shadow.
    pub may_race: bool,
}

impl Window {
    pub fn range(&self) -> std::ops::Range<usize> {
        self.start..self.start + self.bytes
    }
}

/// Where each lane's access starts in the storage of a tensor or buffer.
pub(super) struct Located {
    pub base: Base,
    pub window: Window,
    pub at: [usize; LANES],
}

impl Located {
    /// How far an address is from the start of the tensor or buffer.
    fn offset(&self, at: usize) -> isize {
        at.wrapping_sub(self.window.start) as isize
    }

    /// A fault of the first of `lanes`, at this address.
    #[cold]
    pub fn fault(&self, at: usize, lanes: Mask, cause: String) -> Box<Fault> {
        Box::new(Fault { byte: Some((self.base, self.offset(at))), ..*Fault::new(lanes, cause) })
    }

    /// The addresses of `lanes`, each with the run of neighbours that share it.
    #[inline]
    pub fn runs(&self, lanes: Mask) -> impl Iterator<Item = (usize, Mask)> {
        let mut left = lanes;
        std::iter::from_fn(move || {
            let (at, before) = (self.at[lanes_of(left).next()?], left);
            left &= left - 1;
            while left != 0 && self.at[left.trailing_zeros() as usize % LANES] == at {
                left &= left - 1;
            }
            Some((at, before & !left))
        })
    }
}

/// Up to [`PIECE`] bytes on their way through a copy, and which of them have been written.
#[derive(Clone, Copy)]
pub(super) struct Piece([u8; PIECE], u16);

impl Piece {
    pub const ZEROS: Piece = Piece([0; PIECE], u16::MAX);
}

fn acquires(order: Order) -> bool {
    matches!(order, Order::Acquire | Order::AcquireRelease)
}

fn releases(order: Order) -> bool {
    matches!(order, Order::Release | Order::AcquireRelease)
}

/// Copies an access's bytes with a move of fixed size, rather than a call.
#[inline(always)]
fn move_bytes(to: &mut [u8], from: &[u8], bytes: usize) {
    match bytes {
        1 => to[0] = from[0],
        2 => to[..2].copy_from_slice(&from[..2]),
        4 => to[..4].copy_from_slice(&from[..4]),
        8 => to[..8].copy_from_slice(&from[..8]),
        _ => to[..PIECE].copy_from_slice(&from[..PIECE]),
    }
}

/// The register that holds each word of some scalars, in the order of memory.
fn word_slots(slots: &[Slot], ty: Scalar) -> impl Iterator<Item = usize> {
    slots.iter().flat_map(move |&slot| slot as usize..slot as usize + ty.bytes().div_ceil(4) as usize)
}

/// A turn's storage for a window, borrowed apart from its other fields.
macro_rules! storage {
    ($turn:expr, $window:expr) => {
        match $window.allocation {
            Some(index) => &mut $turn.grid.memory[index].storage,
            None => &mut $turn.block.shared,
        }
    };
}

impl Turn<'_, '_> {
    pub fn window(&self, base: Base) -> Window {
        match base {
            Base::Tensor(index) => self.grid.tensors[index],
            Base::Constant(index) => self.grid.constant(index),
            // Only an address tells which of a table's tensors is meant.
            Base::Entry(_) | Base::Anywhere => Window::default(),
            Base::Shared(buffer) => {
                let buffer = &self.grid.program.kernel.shared[buffer];
                let (start, bytes) = (buffer.offset as usize, buffer.bytes as usize);
                Window { allocation: None, start, bytes, may_race: true }
            }
        }
    }

    fn name(&self, base: Base) -> String {
        let kernel = &self.grid.program.kernel;
        match base {
            Base::Tensor(index) => format!("`{}`", kernel.contract.tensor_name(index)),
            Base::Entry(index) => format!("a tensor of `{}`", kernel.contract.parameters[index].name),
            Base::Anywhere => "an allocation".to_owned(),
            Base::Constant(_) => "a constant".to_owned(),
            Base::Shared(buffer) => format!("shared `{}`", kernel.shared[buffer].name),
        }
    }

    pub fn describe(&self, target: &Located, at: usize) -> String {
        format!("byte {} of {}", target.offset(at), self.name(target.base))
    }

    /// Checks that `lanes` each address `bytes` inside the tensor or buffer, at a multiple of `alignment`.
    pub fn locate(
        &self,
        place: Place,
        offset: Slot,
        lanes: Mask,
        bytes: usize,
        alignment: usize,
    ) -> Outcome<Located> {
        let (mut window, file) = (self.window(place.base), &self.warp.registers);
        let offsets = match place.base {
            Base::Tensor(_) | Base::Constant(_) | Base::Entry(_) | Base::Anywhere => {
                let (offsets, mut start) = (i64::read(file, offset), 0);
                if let (Base::Entry(_) | Base::Anywhere, Some(lane)) = (place.base, lanes_of(lanes).next()) {
                    (window, start) = self.grid.entry(offsets[lane].wrapping_add(place.displacement));
                }
                each(|lane| offsets[lane].wrapping_add(place.displacement.wrapping_sub(start)))
            }
            Base::Shared(_) => {
                let offsets = i32::read(file, offset);
                each(|lane| offsets[lane].wrapping_add(place.displacement as i32).into())
            }
        };
        let at = each(|lane| window.start.wrapping_add(offsets[lane] as usize));
        let located = Located { base: place.base, window, at };
        let starts = (window.bytes + 1).saturating_sub(bytes) as u64;
        let overruns = |lane: usize| offsets[lane] as u64 >= starts;
        match lanes_of(lanes).find(|&lane| overruns(lane) | (at[lane] & alignment.wrapping_sub(1) != 0)) {
            None => Ok(located),
            Some(lane) => {
                let what = format!("{bytes} bytes at {}", self.describe(&located, at[lane]));
                let cause = match overruns(lane) {
                    true => format!("overrun: {what}, which has {} bytes", window.bytes),
                    false => format!("misaligned access: {what} must start at a multiple of {alignment}"),
                };
                Err(located.fault(at[lane], 1 << lane, cause))
            }
        }
    }

    /// Checks that each lane's positions along an axis lie in the view that they subscript.
    pub fn check_bounds(&self, effect: &Effect) -> Outcome {
        for lane in lanes_of(self.warp.active) {
            let [first, length, start, extent] = [0, 1, 2, 3].map(|arg| self.operand(effect.args[arg], lane));
            let at = first - start;
            if at < 0 || at + length > extent {
                let cause = format!(
                    "overrun: {length} elements at {at} of a view, which has {extent} along that axis"
                );
                return Err(Fault::new(1 << lane, cause));
            }
        }
        Ok(())
    }

    #[cold]
    pub fn conflict(&self, target: &Located, at: usize, by: &Accessor, found: (Hazard, Stamp)) -> Box<Fault> {
        let (hazard, earlier) = found;
        let what =
            format!("{} {}", if by.stamp.wrote { "writes" } else { "reads" }, self.describe(target, at));
        let cause = match hazard {
            Hazard::Race => format!("race: {what}"),
            Hazard::NotReadOnly => format!("{what} as read-only, but it is written while the kernel runs"),
            Hazard::Unfenced => {
                let access = if earlier.wrote { "write" } else { "read" };
                format!("{what} with no async fence since an ordinary {access}")
            }
        };
        Box::new(Fault { earlier: Some((hazard, earlier)), ..*target.fault(at, by.lanes, cause) })
    }

    #[cold]
    fn unwritten(&self, target: &Located, at: usize, lanes: Mask) -> Box<Fault> {
        target.fault(at, lanes, format!("reads unwritten memory at {}", self.describe(target, at)))
    }

    pub fn accessor(&self, lanes: Mask, stamp: Stamp) -> Accessor<'_> {
        Accessor { view: &self.warp.view, history: self.grid.history, lanes, stamp }
    }

    pub fn storage(&self, window: Window) -> &Storage {
        window.allocation.map_or(&self.block.shared, |index| &self.grid.memory[index].storage)
    }

    #[inline(always)]
    fn trace(&mut self, target: &Located, at: usize, bytes: usize, wrote: bool) {
        if let Some(recorder) = &mut self.grid.recorder {
            recorder.touch(target.base, at - target.window.start, bytes, wrote);
        }
    }

    /// Checks a read by `lanes` for races, and records it.
    #[inline(always)]
    fn note_read(&mut self, from: &Located, at: usize, bytes: usize, lanes: Mask, stamp: Stamp) -> Outcome {
        self.trace(from, at, bytes, false);
        if !from.window.may_race {
            return Ok(());
        }
        let by = Accessor { view: &self.warp.view, history: self.grid.history, lanes, stamp };
        let checked = storage!(self, from.window).shadow.read(at, bytes, &by);
        checked.map_err(|found| self.conflict(from, at, &by, found))
    }

    /// Checks a read whose bytes reach registers.
    #[inline]
    pub fn read(&mut self, from: &Located, at: usize, bytes: usize, lanes: Mask, stamp: Stamp) -> Outcome {
        self.note_read(from, at, bytes, lanes, stamp)?;
        match self.storage(from.window).is_written(at, bytes) {
            true => Ok(()),
            false => Err(self.unwritten(from, at, lanes)),
        }
    }

    /// Checks and makes a write. One that is `exclusive` races even with a write of the same bits.
    #[inline]
    pub fn write(
        &mut self,
        (to, at): (&Located, usize),
        new: &[u8],
        exclusive: bool,
        lanes: Mask,
        stamp: Stamp,
    ) -> Outcome {
        self.trace(to, at, new.len(), true);
        let by = Accessor { view: &self.warp.view, history: self.grid.history, lanes, stamp };
        let (storage, bytes) = (storage!(self, to.window), new.len());
        let old = &mut storage.bytes[at..at + bytes];
        if let Err(found) = storage.shadow.write(at, bytes, (!exclusive).then_some([old, new]), &by) {
            return Err(self.conflict(to, at, &by, found));
        }
        if stamp.via.is_strong() && old != new {
            self.grid.signals += 1;
        }
        move_bytes(old, new, bytes);
        storage.set_written(at, bytes, u16::MAX);
        Ok(())
    }

    pub fn load(&mut self, effect: &Effect, place: Place, access: Access) -> Outcome {
        let (active, size) = (self.warp.active, effect.ty.bytes() as usize);
        let bytes = size * effect.results.len();
        let from = self.locate(place, effect.args[0], active, bytes, bytes)?;
        let via = match access {
            Access::Plain => Via::Plain,
            Access::ReadOnly | Access::Stream => Via::ReadOnly,
            Access::Ordered(_) => Via::Ordered,
        };
        let stamp = self.warp.stamp(via, false, 0);
        if from.window.may_race || self.grid.recorder.is_some() {
            for (at, lanes) in from.runs(active) {
                self.note_read(&from, at, bytes, lanes, Stamp { lanes, ..stamp })?;
            }
        }
        let storage = self.storage(from.window);
        if let Some(lane) = lanes_of(active).find(|&lane| !storage.is_written(from.at[lane], bytes)) {
            return Err(self.unwritten(&from, from.at[lane], 1 << lane));
        }
        // Inactive lanes read what the first active one does, which keeps the loops free of branches.
        let first = from.at[active.trailing_zeros() as usize];
        let starts = each(|lane| if active >> lane & 1 != 0 { from.at[lane] } else { first });
        let memory = &storage!(self, from.window).bytes;
        let (words, mask) = (memory.as_chunks::<4>().0, effect.ty.mask() as u32);
        for (index, slot) in word_slots(&effect.results, effect.ty).enumerate() {
            let register = &mut self.warp.registers[slot];
            *register = match size {
                4.. => each(|lane| u32::from_le_bytes(words[starts[lane] / 4 + index])),
                _ => each(|lane| {
                    let at = starts[lane] + index * size;
                    u32::from_le_bytes(words[at / 4]) >> (at % 4 * 8) & mask
                }),
            };
            if effect.ty == Scalar::Bool {
                *register = each(|lane| (register[lane] != 0).into());
            }
        }
        if let Access::Ordered(order) = access {
            for (at, lanes) in from.runs(active) {
                (at..at + bytes).step_by(size).for_each(|at| self.observe(&from, at, lanes, order));
            }
            self.poll(&from);
        }
        Ok(())
    }

    pub fn store(&mut self, effect: &Effect, place: Place, access: Access) -> Outcome {
        let (active, size, values) = (self.warp.active, effect.ty.bytes() as usize, &effect.args[1..]);
        let bytes = size * values.len();
        let to = self.locate(place, effect.args[0], active, bytes, bytes)?;
        // Each word goes in whole, over the spare bytes of the one before.
        let mut data = [[0; PIECE]; LANES];
        for (index, slot) in word_slots(values, effect.ty).enumerate() {
            for (data, word) in data.iter_mut().zip(&self.warp.registers[slot]) {
                data[index * size.min(4)..][..4].copy_from_slice(&word.to_le_bytes());
            }
        }
        let via = if matches!(access, Access::Ordered(_)) { Via::Ordered } else { Via::Plain };
        let stamp = self.warp.stamp(via, true, 0);
        for lane in lanes_of(active) {
            let lanes = 1 << lane;
            self.write((&to, to.at[lane]), &data[lane][..bytes], false, lanes, Stamp { lanes, ..stamp })?;
        }
        if let Access::Ordered(order) = access {
            let published = self.warp.view.publish(self.warp.with_exited(active), releases(order));
            for at in to.runs(active).flat_map(|(at, _)| (at..at + bytes).step_by(size)) {
                let key = self.key(&to, at);
                if !published.is_empty() {
                    self.grid.published.insert(key, published.clone());
                } else if !self.grid.published.is_empty() {
                    self.grid.published.remove(&key);
                }
            }
        }
        self.grid.progress += 1;
        Ok(())
    }

    pub fn atomic(&mut self, effect: &Effect, place: Place, atomic: Atomic, order: Order) -> Outcome {
        let (active, ty, bytes) = (self.warp.active, effect.ty, effect.ty.bytes() as usize);
        let target = self.locate(place, effect.args[0], active, bytes, bytes)?;
        let (mut found, signals) = ([0; LANES], self.grid.signals);
        for lane in lanes_of(active) {
            let (at, storage, mut old) = (target.at[lane], self.storage(target.window), [0; 8]);
            if !storage.is_written(at, bytes) {
                return Err(self.unwritten(&target, at, 1 << lane));
            }
            move_bytes(&mut old, &storage.bytes[at..], bytes);
            found[lane] = u64::from_le_bytes(old);
            let operand = |index: usize| self.warp.bits(effect.args[index], ty, lane);
            let new = combine(atomic, ty, found[lane], operand(1), operand(effect.args.len() - 1));
            let stamp = self.warp.stamp(Via::Atomic, true, 1 << lane);
            self.write((&target, at), &new.to_le_bytes()[..bytes], true, 1 << lane, stamp)?;
        }
        for (word, slot) in word_slots(&effect.results, ty).enumerate() {
            self.warp.registers[slot] = each(|lane| (found[lane] >> (32 * word)) as u32);
        }
        let published = self.warp.view.publish(self.warp.with_exited(active), releases(order));
        for (at, lanes) in target.runs(active) {
            if !published.is_empty() {
                let key = self.key(&target, at);
                self.grid.published.entry(key).or_default().merge(&published);
            }
            self.observe(&target, at, lanes, order);
        }
        if self.grid.signals == signals {
            self.poll(&target);
        } else {
            self.grid.progress += 1;
        }
        Ok(())
    }

    fn key(&self, target: &Located, at: usize) -> Address {
        match target.window.allocation {
            Some(allocation) => Address::Global { allocation, at },
            None => Address::Shared { block: self.warp.view.block, at },
        }
    }

    fn observe(&mut self, from: &Located, at: usize, lanes: Mask, order: Order) {
        if let Some(published) = self.grid.published.get(&self.key(from, at)) {
            self.warp.view.observe(self.warp.with_exited(lanes), published, acquires(order));
        }
    }

    /// Puts the warp to sleep if a loop has brought it back to a strong read that nothing can have changed.
    fn poll(&mut self, from: &Located) {
        let warp = &mut *self.warp;
        if warp.counter <= std::mem::replace(&mut warp.last_poll, warp.counter) {
            let poll = (warp.counter, from.at[warp.active.trailing_zeros() as usize], self.grid.signals);
            if warp.loop_poll.replace(poll) == Some(poll) {
                warp.state = State::Polling(self.grid.signals);
            }
        }
    }

    /// Reads for a copy, which passes on unwritten bytes as they are.
    pub fn fetch(
        &mut self,
        from: &Located,
        at: usize,
        bytes: usize,
        lane: usize,
        stamp: Stamp,
    ) -> Outcome<Piece> {
        self.note_read(from, at, bytes, 1 << lane, stamp)?;
        let (storage, mut data) = (self.storage(from.window), [0; PIECE]);
        move_bytes(&mut data, &storage.bytes[at..], bytes);
        Ok(Piece(data, storage.written(at, bytes)))
    }

    pub fn deliver(
        &mut self,
        to: (&Located, usize),
        piece: Piece,
        bytes: usize,
        lane: usize,
        stamp: Stamp,
    ) -> Outcome {
        let stamp = Stamp { wrote: true, ..stamp };
        self.write(to, &piece.0[..bytes], stamp.via == Via::BulkCopy, 1 << lane, stamp)?;
        storage!(self, to.0.window).set_written(to.1, bytes, piece.1);
        Ok(())
    }

    pub fn copy_async(&mut self, effect: &Effect, to: Place, from: Place, bytes: usize) -> Outcome {
        let active = self.warp.active;
        let wanted = effect.args.get(2).map(|&slot| true_lanes(&self.warp.registers[slot as usize]));
        let reading = active & wanted.unwrap_or(ALL_LANES);
        let to = self.locate(to, effect.args[0], active, bytes, bytes)?;
        let from = self.locate(from, effect.args[1], reading, bytes, bytes)?;
        for lane in lanes_of(active) {
            let (agent, epoch) = (self.warp.view.copies, self.warp.groups[lane] + 1);
            let stamp = Stamp { agent, epoch, ..self.warp.stamp(Via::AsyncCopy, false, 1 << lane) };
            let piece = match reading >> lane & 1 {
                0 => Piece::ZEROS,
                _ => self.fetch(&from, from.at[lane], bytes, lane, stamp)?,
            };
            self.deliver((&to, to.at[lane]), piece, bytes, lane, stamp)?;
        }
        Ok(())
    }

    pub fn copy_bulk(&mut self, effect: &Effect, to: Place, from: Place, mbarrier: Place) -> Outcome {
        for lane in lanes_of(self.warp.active) {
            let size = self.warp.registers[effect.args[3] as usize][lane] as i32;
            let Some(bytes) = usize::try_from(size).ok().filter(|bytes| bytes.is_multiple_of(PIECE)) else {
                let cause = format!("a bulk copy's size must be a multiple of {PIECE} bytes, not {size}");
                return Err(Fault::new(1 << lane, cause));
            };
            let to = self.locate(to, effect.args[0], 1 << lane, bytes, PIECE)?;
            let from = self.locate(from, effect.args[1], 1 << lane, bytes, PIECE)?;
            let stamp = self.count_bulk_copy(mbarrier, effect.args[2], lane, bytes)?;
            for done in (0..bytes).step_by(PIECE) {
                let piece = self.fetch(&from, from.at[lane] + done, PIECE, lane, stamp)?;
                self.deliver((&to, to.at[lane] + done), piece, PIECE, lane, stamp)?;
            }
        }
        Ok(())
    }
}

/// Where a strong write left what it released.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Address {
    Global { allocation: usize, at: usize },
    Shared { block: u32, at: usize },
}

pub(super) type Published = std::collections::BTreeMap<Address, GridTimes>;

/// What an atomic leaves in memory. `last` is its last operand, which differs for `CompareSwap`.
fn combine(atomic: Atomic, ty: Scalar, old: u64, operand: u64, last: u64) -> u64 {
    match atomic {
        Atomic::Add if ty.is_float() => ty.float_bits(ty.float(old) + ty.float(operand)),
        Atomic::Add => old.wrapping_add(operand),
        Atomic::Min => ty.integer(old).min(ty.integer(operand)) as u64,
        Atomic::Max => ty.integer(old).max(ty.integer(operand)) as u64,
        Atomic::And => old & operand,
        Atomic::Or => old | operand,
        Atomic::Xor => old ^ operand,
        Atomic::CompareSwap if old != operand => old,
        Atomic::Swap | Atomic::CompareSwap => last,
    }
}
