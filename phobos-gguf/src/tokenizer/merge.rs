//! Merging neighbouring symbols into tokens: always the best-ranked pair next, and the leftmost of equals.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use rustc_hash::FxHashMap;

/// Up to this many symbols, a scan for the best pair is faster than a queue.
const SHORT: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Merge {
    /// Lower goes first.
    pub rank: u32,
    pub token: u32,
}

const NO_MERGE: Merge = Merge { rank: u32::MAX, token: 0 };

#[derive(Default)]
pub(super) struct Merges(FxHashMap<u64, Merge>);

impl Merges {
    /// Keeps the first merge that is given for a pair.
    pub fn add(&mut self, left: u32, right: u32, merge: Merge) {
        self.0.entry(pair(left, right)).or_insert(merge);
    }

    /// Merges `symbols` in place, and returns how many are left at its start.
    pub fn apply(&self, symbols: &mut [u32]) -> usize {
        match symbols.len() {
            length @ ..=1 => length,
            ..=SHORT => self.apply_by_scanning(symbols),
            _ => self.apply_by_rank(symbols),
        }
    }

    fn get(&self, left: u32, right: u32) -> Merge {
        self.0.get(&pair(left, right)).copied().unwrap_or(NO_MERGE)
    }

    fn apply_by_scanning(&self, symbols: &mut [u32]) -> usize {
        let mut merges = [NO_MERGE; SHORT];
        let mut pairs = symbols.len() - 1;
        for at in 0..pairs {
            merges[at] = self.get(symbols[at], symbols[at + 1]);
        }
        loop {
            let (mut at, mut best) = (0, NO_MERGE);
            for (place, merge) in merges[..pairs].iter().enumerate() {
                if merge.rank < best.rank {
                    (at, best) = (place, *merge);
                }
            }
            if best.rank == NO_MERGE.rank {
                return pairs + 1;
            }
            symbols.copy_within(at + 1..pairs + 1, at);
            merges.copy_within(at + 1..pairs, at);
            symbols[at] = best.token;
            pairs -= 1;
            for at in at.saturating_sub(1)..pairs.min(at + 1) {
                merges[at] = self.get(symbols[at], symbols[at + 1]);
            }
        }
    }

    /// Takes all the pairs of one rank in a sweep from the left. The queue holds ranks and not places, so the
    /// vocabulary bounds its depth, and the time is linear in the text.
    fn apply_by_rank(&self, symbols: &mut [u32]) -> usize {
        let end = symbols.len();
        // How far it is to the next symbol and to the one before. No token is long enough to overflow them.
        let (mut ahead, mut behind) = (vec![1u32; end], vec![1u32; end]);
        let mut merges = vec![NO_MERGE; end];
        let mut waiting = BTreeMap::<u32, Vec<usize>>::new();
        for at in 0..end - 1 {
            merges[at] = self.get(symbols[at], symbols[at + 1]);
            if merges[at].rank != NO_MERGE.rank {
                waiting.entry(merges[at].rank).or_default().push(at);
            }
        }

        // A merge can make a pair that ranks no worse than itself, which must not wait for the sweep to end.
        let mut urgent = BinaryHeap::new();
        while let Some((sweep, mut places)) = waiting.pop_first() {
            places.sort();
            let mut places = places.into_iter().map(|at| Reverse((sweep, at)));
            while let Some(Reverse((rank, at))) = urgent.pop().or_else(|| places.next()) {
                // Either symbol may have been merged since the pair was queued.
                if merges[at].rank != rank {
                    continue;
                }
                let absorbed = at + ahead[at] as usize;
                symbols[at] = merges[at].token;
                ahead[at] += ahead[absorbed];
                (merges[absorbed], merges[at]) = (NO_MERGE, NO_MERGE);

                let next = at + ahead[at] as usize;
                let mut queue = |left: usize, right: usize| {
                    merges[left] = self.get(symbols[left], symbols[right]);
                    match merges[left].rank {
                        rank if rank == NO_MERGE.rank => {}
                        rank if rank <= sweep => urgent.push(Reverse((rank, left))),
                        rank => waiting.entry(rank).or_default().push(left),
                    }
                };
                if at > 0 {
                    queue(at - behind[at] as usize, at);
                }
                if next < end {
                    behind[next] = ahead[at];
                    queue(at, next);
                }
            }
        }

        let (mut kept, mut at) = (0, 0);
        while at < end {
            symbols[kept] = symbols[at];
            (kept, at) = (kept + 1, at + ahead[at] as usize);
        }
        kept
    }
}

fn pair(left: u32, right: u32) -> u64 {
    u64::from(left) << 32 | u64::from(right)
}
