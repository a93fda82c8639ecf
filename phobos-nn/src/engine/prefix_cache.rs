//! The prefix cache. It lets a prompt start from what any other sequence has computed, even one whose session is gone.
//!
//! A cached prefix keeps its pages until they are needed. Its recurrent state is always its last snapshot,
//! and so falls under the budget of snapshots.

use super::kv_cache::{KvCache, Sequence, SequenceId};
use crate::backend::PAGE;

/// Every prompt is compared with them all.
const MAX_CACHED_PREFIXES: usize = 256;

impl KvCache {
    /// The sequence that has computed the most of `prompt`, unless that is `own`.
    pub(super) fn better_origin(&self, own: SequenceId, prompt: &[u32]) -> Option<SequenceId> {
        let reach = |sequence: &Sequence| self.reach(sequence, common_length(&sequence.tokens, prompt));
        let salt = self[own].salt;
        let candidates =
            self.sequences.iter().filter(|(_, other)| self.shares_prefixes && other.salt == salt);
        let (&best, _) = candidates.max_by_key(|&(&id, sequence)| (reach(sequence), id == own))?;
        (best != own).then_some(best)
    }

    /// Gives `id` what `other` holds, in place of its own. `other` is then gone.
    pub(super) fn replace(&mut self, id: SequenceId, other: SequenceId) {
        self.close(id);
        let sequence = self.sequences.remove(&other);
        self.sequences.extend(sequence.map(|sequence| (id, sequence)));
    }

    /// Takes a sequence that has no job from its session.
    pub(super) fn leave(&mut self, id: SequenceId) {
        if !self.shares_prefixes || self.is_recurrent && !self.takes_snapshots() {
            return self.close(id);
        }
        self.snapshot(id);
        self.get_mut(id).revocable = false;
        let covers = |long: &Sequence, short: &Sequence| {
            self.reach(long, common_length(&long.tokens, &short.tokens[..short.computed])) == short.computed
        };
        let new = &self[id];
        let olds =
            self.prefix_cache.iter().map(|&old| (old, &self[old])).filter(|(_, old)| old.salt == new.salt);
        let redundant: Vec<SequenceId> = if olds.clone().any(|(_, old)| covers(old, new) && !covers(new, old))
        {
            vec![id]
        } else {
            olds.filter(|(_, old)| covers(new, old)).map(|(id, _)| id).collect()
        };
        self.prefix_cache.push(id);
        redundant.into_iter().for_each(|id| self.rewind(id, 0));
        self.trim_prefix_cache();
        if self.prefix_cache.len() > MAX_CACHED_PREFIXES {
            let oldest = self.prefix_cache.remove(0);
            self.close(oldest);
        }
    }

    /// Releases what no prompt could use: all past a cached prefix's last snapshot, and one that is empty.
    pub(super) fn trim_prefix_cache(&mut self) {
        for id in std::mem::take(&mut self.prefix_cache) {
            let sequence = &self[id];
            if sequence.slot != sequence.last_snapshot().map(|(_, slot)| slot) {
                self.return_to_snapshot(id);
            } else if sequence.computed > 0 && sequence.pages.len() == sequence.computed.div_ceil(PAGE) {
                // Nearly all are so, and every request's end waits for this.
                self.prefix_cache.push(id);
                continue;
            }
            self.rewind(id, self[id].computed);
            if self[id].computed == 0 { self.close(id) } else { self.prefix_cache.push(id) }
        }
    }

    /// The pages in all, those that sessions hold, and those that only cached prefixes do.
    pub(super) fn page_counts(&self) -> [usize; 3] {
        let mut is_held = vec![false; self.pages.size()];
        for (_, sequence) in self.sequences.iter().filter(|(id, _)| !self.prefix_cache.contains(id)) {
            sequence.pages.iter().for_each(|&page| is_held[page as usize] = true);
        }
        let held = is_held.into_iter().filter(|&is_held| is_held).count();
        [self.pages.size(), held, self.pages.size() - self.pages.available() - held]
    }
}

/// Whole pages are compared first, which is many times faster.
fn common_length(a: &[u32], b: &[u32]) -> usize {
    let whole = PAGE * a.chunks_exact(PAGE).zip(b.chunks_exact(PAGE)).take_while(|(a, b)| a == b).count();
    whole + a[whole..].iter().zip(&b[whole..]).take_while(|(a, b)| a == b).count()
}
