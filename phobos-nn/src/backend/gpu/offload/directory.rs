//! Which expert each slot holds, and which are worth keeping.

use std::collections::BinaryHeap;
use std::ops::Range;

/// A use counts for half after this many tokens.
const HALF_LIFE: f32 = 128.0;
/// The score of a slot that holds nothing. It is low enough to make a copy worth a wait even on a slow link.
const EMPTY: f32 = -16.0;

/// An expert's number among those of all layers.
pub(super) type Key = usize;

pub(super) struct Directory {
    /// The experts of one layer.
    count: usize,
    /// By slot.
    holders: Vec<Option<Key>>,
    /// By key.
    slots: Vec<Option<u32>>,
    /// By key, the count of its uses, decayed. It predicts those of the next 200 tokens or so.
    scores: Vec<f32>,
    /// Kept for its capacity.
    lowest: BinaryHeap<(bool, i32, usize)>,
}

impl Directory {
    pub fn new(layers: usize, count: usize) -> Directory {
        let (slots, scores) = (vec![None; layers * count], vec![0.0; layers * count]);
        Directory { count, holders: Vec::new(), slots, scores, lowest: BinaryHeap::with_capacity(count + 1) }
    }

    pub fn experts(&self) -> usize {
        self.slots.len()
    }

    /// Slots that go must be empty.
    pub fn resize(&mut self, slots: usize) {
        self.holders.resize(slots, None);
    }

    pub fn holder(&self, slot: usize) -> Option<Key> {
        self.holders[slot]
    }

    pub fn holds(&self, key: Key) -> bool {
        self.slots[key].is_some()
    }

    /// Gives a slot to an expert, which leaves any other. Returns the one that had it.
    pub fn assign(&mut self, slot: usize, key: Option<Key>) -> Option<Key> {
        let evicted = std::mem::replace(&mut self.holders[slot], key);
        evicted.into_iter().for_each(|evicted| self.slots[evicted] = None);
        if let Some(old) = key.and_then(|key| self.slots[key].replace(slot as u32)) {
            self.holders[old as usize] = None;
        }
        evicted
    }

    /// Lets a pass's time go by, and returns what each of its picks counts for. However long a prefill is, it
    /// counts as one half-life at the most, so that what the replies use is not forgotten.
    pub fn start_pass(&mut self, rows: usize) -> f32 {
        let tokens = HALF_LIFE.min(rows as f32);
        let decay = (-tokens / HALF_LIFE).exp2();
        // Subnormal numbers are slow.
        self.scores.iter_mut().for_each(|score| *score = (*score * decay).max(1e-9));
        tokens / rows as f32
    }

    pub fn note_use(&mut self, key: Key, weight: f32) {
        self.scores[key] += weight;
    }

    pub fn score(&self, key: Key) -> f32 {
        self.scores[key]
    }

    pub fn slot_score(&self, slot: usize) -> f32 {
        self.holders[slot].map_or(EMPTY, |key| self.scores[key])
    }

    /// Sets `victims` to the `most` slots that the running `layer` may best take, the best first. None is its
    /// own, so the choice need not wait for its picks. A prefill will use nearly every expert of the later layers,
    /// so it `spares_later` ones if it can.
    pub fn find_victims(&mut self, layer: usize, most: usize, spares_later: bool, victims: &mut Vec<usize>) {
        let (own, mut lowest) =
            (layer * self.count..(layer + 1) * self.count, std::mem::take(&mut self.lowest));
        for (slot, holder) in self.holders.iter().enumerate() {
            if holder.is_some_and(|key| own.contains(&key)) {
                continue;
            }
            // The bits of scores are in their order, since all but one are positive.
            let score = self.slot_score(slot).to_bits() as i32;
            let rank = (spares_later && holder.is_some_and(|key| key >= own.end), score, slot);
            if lowest.len() < most {
                lowest.push(rank);
            } else if let Some(mut highest) = lowest.peek_mut().filter(|highest| rank < **highest) {
                *highest = rank;
            }
        }
        victims.clear();
        victims.extend(std::iter::from_fn(|| lowest.pop()).map(|(.., slot)| slot));
        victims.reverse();
        self.lowest = lowest;
    }

    /// Before the slots from `end` go: each whose expert is worth more than one that stays, with that one.
    pub fn rescues(&self, end: usize) -> Vec<[usize; 2]> {
        let ranked = |slots: Range<usize>| {
            let mut slots = Vec::from_iter(slots);
            slots.sort_by(|&a, &b| self.slot_score(a).total_cmp(&self.slot_score(b)));
            slots
        };
        let pairs = ranked(end..self.holders.len()).into_iter().rev().zip(ranked(0..end));
        pairs.take_while(|&(from, to)| self.slot_score(from) > self.slot_score(to)).map(Into::into).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three layers of two experts. Slot `i` holds key `i`, which has `uses[i]`, and the last slot is empty.
    fn directory(uses: [f32; 6]) -> Directory {
        let mut directory = Directory::new(3, 2);
        directory.resize(7);
        for (key, uses) in uses.into_iter().enumerate() {
            directory.assign(key, Some(key));
            directory.note_use(key, uses);
        }
        directory
    }

    fn victims(directory: &mut Directory, layer: usize, most: usize, spares_later: bool) -> Vec<usize> {
        let mut victims = Vec::new();
        directory.find_victims(layer, most, spares_later, &mut victims);
        victims
    }

    #[test]
    fn victims_are_empty_or_little_used_and_never_the_layers_own() {
        let mut directory = directory([5.0, 4.0, 0.0, 0.0, 1.0, 9.0]);
        assert_eq!(victims(&mut directory, 1, 3, false), [6, 4, 1]);
        assert_eq!(victims(&mut directory, 1, 9, true), [6, 1, 0, 4, 5]);
        assert_eq!(victims(&mut directory, 1, 0, false), [0; 0]);
    }

    #[test]
    fn a_recent_use_outweighs_several_old_ones() {
        let mut directory = directory([3.0, 0.0, 9.0, 9.0, 9.0, 9.0]);
        (0..256).for_each(|_| _ = directory.start_pass(1));
        directory.note_use(1, 1.0);
        assert_eq!(victims(&mut directory, 2, 3, false), [6, 0, 1]);
    }

    #[test]
    fn a_long_prompt_counts_as_one_half_life() {
        let mut directory = directory([8.0; 6]);
        assert_eq!((directory.start_pass(2048), directory.score(0)), (1.0 / 16.0, 4.0));
    }

    #[test]
    fn shrinking_keeps_the_most_used() {
        let mut directory = directory([5.0, 1.0, 2.0, 3.0, 1.5, 9.0]);
        assert_eq!(directory.rescues(3), [[5, 1], [3, 2]]);
        assert_eq!(directory.assign(1, Some(5)), Some(1));
        assert_eq!((directory.holder(5), directory.holds(5), directory.holds(1)), (None, true, false));
    }
}
