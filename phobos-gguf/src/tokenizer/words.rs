//! The ordinary tokens of a vocabulary, by their bytes.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use super::output::{Encoded, Output};

/// Only ordinary tokens take part in merging, so that no text can spell its way to a control token.
pub(super) struct Words {
    ids: FxHashMap<Box<[u8]>, u32>,
    /// By id, whether a piece with just that token's bytes is known to encode as that token. Nearly all do,
    /// but to prove it for all at load would take longer than most programs ever spend on encoding.
    is_whole: Vec<AtomicBool>,
}

impl Words {
    /// With `all_whole`, a piece that is in the vocabulary is never merged.
    pub fn new(size: usize, all_whole: bool) -> Words {
        let ids = FxHashMap::with_capacity_and_hasher(size, Default::default());
        Words { ids, is_whole: (0..size).map(|_| AtomicBool::new(all_whole)).collect() }
    }

    pub fn add(&mut self, bytes: &[u8], id: u32) {
        self.ids.entry(bytes.into()).or_insert(id);
    }

    pub fn id(&self, bytes: &[u8]) -> Option<u32> {
        self.ids.get(bytes).copied()
    }

    /// Appends the tokens of `piece`, through `merge` unless it is known to be one token.
    pub fn encode(
        &self,
        piece: &[u8],
        out: &mut Output,
        merge: impl FnOnce(&mut Output) -> Encoded,
    ) -> Encoded {
        let Some(id) = self.id(piece) else { return merge(out) };
        let is_whole = &self.is_whole[id as usize];
        if is_whole.load(Relaxed) {
            return out.push(id);
        }
        let start = out.ids.len();
        merge(out)?;
        is_whole.store(out.ids[start..] == [id], Relaxed);
        Ok(())
    }
}
