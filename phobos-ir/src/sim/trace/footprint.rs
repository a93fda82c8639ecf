//! Sets of bytes in one memory.

use std::ops::Range;

/// Its first byte, the bytes of each piece, the number of pieces, and the distance between their starts.
/// A tile of a matrix is one run.
pub(super) type Run = [usize; 4];

#[derive(Default)]
pub(super) struct Footprint {
    ranges: Vec<Range<usize>>,
    /// How many of them there were when they were last sorted and joined.
    tidied: usize,
}

impl Footprint {
    pub fn add(&mut self, bytes: Range<usize>) {
        match self.ranges.last_mut() {
            Some(last) if (last.start..=last.end).contains(&bytes.start) => {
                last.end = last.end.max(bytes.end)
            }
            _ => self.ranges.push(bytes),
        }
        if self.ranges.len() > 2 * self.tidied + 1024 {
            self.join(0);
        }
    }

    pub fn absorb(&mut self, other: Footprint) {
        other.ranges.into_iter().for_each(|bytes| self.add(bytes));
    }

    /// Sorts the ranges, and joins those with at most `gap` bytes between them.
    fn join(&mut self, gap: usize) {
        self.ranges.sort_unstable_by_key(|range| range.start);
        self.ranges.dedup_by(|next, last| {
            let meets = next.start <= last.end + gap;
            last.end = last.end.max(if meets { next.end } else { 0 });
            meets
        });
        self.tidied = self.ranges.len();
    }

    /// At most `most` runs that cover the set, and whether they cover nothing else.
    pub fn runs(&mut self, most: usize) -> (Vec<Run>, bool) {
        self.join(0);
        let (mut cover, mut gap) = (Footprint { ranges: self.ranges.clone(), tidied: 0 }, 0);
        loop {
            let runs = cover.exact_runs();
            if runs.len() <= most {
                return (runs, gap == 0);
            }
            gap = (2 * gap).max(4);
            cover.join(gap);
        }
    }

    fn exact_runs(&self) -> Vec<Run> {
        let mut runs = Vec::<Run>::new();
        for range in &self.ranges {
            match runs.last_mut() {
                Some([first, bytes, count, stride])
                    if *bytes == range.len() && (*count == 1 || range.start == *first + *count * *stride) =>
                {
                    (*stride, *count) = ((range.start - *first) / *count, *count + 1);
                }
                _ => runs.push([range.start, range.len(), 1, 0]),
            }
        }
        runs
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn runs_cover_the_bytes_and_say_when_they_cover_more(
            accesses in proptest::collection::vec((0..2000usize, 1..17usize), 0..100),
            most in 1..100usize,
        ) {
            let (mut footprint, mut bytes) = (Footprint::default(), BTreeSet::new());
            for (at, length) in accesses {
                footprint.add(at..at + length);
                bytes.extend(at..at + length);
            }
            let (runs, exact) = footprint.runs(most);
            let pieces = runs.iter().flat_map(|&[first, length, count, stride]| {
                (0..count).flat_map(move |piece| first + piece * stride..first + piece * stride + length)
            });
            let covered = BTreeSet::from_iter(pieces);
            prop_assert!(runs.len() <= most && covered.is_superset(&bytes));
            prop_assert_eq!(exact, covered == bytes);
        }
    }
}
