//! Moves a sequence's pages and state between the device and a file.
//!
//! The records are: the sequence's tokens; whether its last position is revocable, and the lengths at which it has a
//! state, of which the last is its own; those states; and its pages.

use super::driver::{Driver, do_chores};
use super::{Engine, SequenceId};
use crate::Result;
use crate::backend::{Held, PAGE};
use crate::error::contain;
use crate::saves::{Reader, Writer};

impl Engine {
    pub fn save(&self, id: SequenceId, writer: &mut Writer) -> Result<()> {
        self.borrow_driver(|driver| {
            // Others may release what this lists, but nothing is written to it while the driver is here.
            let sequence = self.shared.lock().schedule.cache[id].clone();
            // A chat template may rewrite the last turn, so the snapshot before that goes along.
            let snapshot = sequence.last_snapshot().filter(|&(length, _)| length < sequence.computed);
            let lengths = snapshot.iter().map(|&(length, _)| length).chain([sequence.computed]);
            let heading = [usize::from(sequence.revocable)].into_iter().chain(lengths);
            writer.numbers(&sequence.tokens)?;
            writer.numbers(&heading.map(|number| number as u32).collect::<Vec<_>>())?;
            let states = snapshot
                .map(|(_, slot)| slot)
                .into_iter()
                .chain(sequence.slot.filter(|_| sequence.computed > 0));
            let pages = &sequence.pages[..sequence.computed.div_ceil(PAGE)];
            let mut held = states.map(Held::Slot).chain(pages.iter().copied().map(Held::Page));
            held.try_for_each(|held| writer.record(&driver.backend.read(held)?))
        })
    }

    /// Gives an empty sequence `tokens`, and with a `reader` what had been computed of them.
    pub fn restore(&self, id: SequenceId, tokens: &[u32], reader: Option<&mut Reader>) -> Result<()> {
        let Some(reader) = reader else {
            self.shared.lock().schedule.cache.get_mut(id).tokens = tokens.to_vec();
            return Ok(());
        };
        let (held, heading) = (reader.numbers()?, reader.numbers()?);
        let lengths: Vec<usize> = heading.iter().skip(1).map(|&length| length as usize).collect();
        let fits = lengths.last().is_some_and(|&computed| computed <= held.len());
        reader.expect(held.starts_with(tokens) && fits && lengths.is_sorted_by(|a, b| a < b))?;
        self.shared.lock().schedule.cache.get_mut(id).tokens = held;

        self.borrow_driver(|driver| {
            for &length in lengths.iter().filter(|&&length| length > 0) {
                let mut state = self.shared.lock();
                state.schedule.cache.slot_refusal = None;
                if state.schedule.cache.takes_snapshots() {
                    state.schedule.cache.snapshot(id);
                }
                if state.schedule.cache.lacks_slots([id].into_iter()) {
                    drop(state);
                    driver.add_slot(&self.shared);
                    state = self.shared.lock();
                }
                let cache = &mut state.schedule.cache;
                cache.reserve(id, length)?;
                let sequence = cache.get_mut(id);
                (sequence.computed, sequence.revocable) = (length, heading[0] == 1);
                let (slot, mut chores) = (sequence.slot, std::mem::take(&mut cache.chores));
                drop(state);
                do_chores(&mut *driver.backend, &mut chores)?;
                if let Some(slot) = slot {
                    driver.backend.write(Held::Slot(slot), &reader.record()?)?;
                }
            }
            let pages = self.shared.lock().schedule.cache[id].pages.clone();
            pages.into_iter().try_for_each(|page| driver.backend.write(Held::Page(page), &reader.record()?))
        })
    }

    /// Lends `work` the driver, once the device has done all that was planned.
    pub(super) fn borrow_driver(&self, work: impl FnOnce(&mut Driver) -> Result<()>) -> Result<()> {
        let mut state = self.shared.lock();
        state.borrowers += 1;
        let mut driver = loop {
            match state.driver.take() {
                Some(driver) => break driver,
                None => state = self.shared.wait(state, None),
            }
        };
        state.borrowers -= 1;
        drop(state);
        driver.catch_up(&self.shared);
        let result = contain(|| work(&mut driver));
        let mut state = self.shared.lock();
        state.note_memory(&*driver.backend);
        state.streams = driver.backend.streams();
        state.driver = Some(driver);
        self.shared.announce(&state);
        result
    }
}
