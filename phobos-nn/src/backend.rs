//! The seam between the engine, which decides what to compute, and a device, which computes it.

use std::ops::Range;

use crate::{Error, Memory, Result};

/// The positions in one page of the KV cache.
pub(crate) const PAGE: usize = 64;

/// A page's index in the pool. It names the same page in every KV layer.
pub(crate) type PageId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Row {
    /// Which of the batch's sequences the row extends.
    pub sequence: u32,
    pub position: u32,
    pub token: u32,
}

/// The input of one pass. The engine guarantees that:
/// - there are between 1 and [`Backend::max_rows`] rows, and every token is in the vocabulary;
/// - the rows of a sequence are adjacent, at consecutive positions, and sequences count up from 0;
/// - a sequence's page table covers its last row, and all its earlier positions have been written;
/// - no other sequence holds a page that a row writes to;
/// - `wanted` rises, and is empty exactly when the pass wants [`Want::Nothing`].
///
/// A page is not cleared between owners, so it may hold anything, NaN included, past a sequence's end.
#[derive(Debug, Default)]
pub(crate) struct Batch {
    pub rows: Vec<Row>,
    /// The indices of the rows whose output is wanted.
    pub wanted: Vec<u32>,
    /// Every sequence's page table, end to end.
    pages: Vec<PageId>,
    tables: Vec<Range<usize>>,
}

impl Batch {
    pub fn clear(&mut self) {
        self.rows.clear();
        self.wanted.clear();
        self.pages.clear();
        self.tables.clear();
    }

    /// Adds a sequence that continues with `tokens` from position `start`.
    pub fn push_sequence(&mut self, page_table: &[PageId], start: usize, tokens: &[u32]) {
        let sequence = self.sequences() as u32;
        self.tables.push(self.pages.len()..self.pages.len() + page_table.len());
        self.pages.extend_from_slice(page_table);
        let positions = start as u32..;
        self.rows.extend(positions.zip(tokens).map(|(position, &token)| Row { sequence, position, token }));
    }

    pub fn sequences(&self) -> usize {
        self.tables.len()
    }

    /// Position `p` of the sequence is slot `p % PAGE` of page `page_table[p / PAGE]`.
    pub fn page_table(&self, sequence: u32) -> &[PageId] {
        &self.pages[self.tables[sequence as usize].clone()]
    }
}

/// What a pass hands back for each wanted row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Want {
    /// Its logits, in [`Output::logits`].
    Logits,
    /// Its likeliest token as [`greedy`] defines it, chosen on the device, in [`Output::tokens`].
    Greedy,
    /// The pass only fills the KV cache.
    Nothing,
}

/// The result of a pass, which replaces the field that it wants. Kept between passes for its capacity.
#[derive(Debug, Default)]
pub(crate) struct Output {
    /// `[wanted rows, vocabulary]`.
    pub logits: Vec<f32>,
    pub tokens: Vec<u32>,
}

/// A model's graph made ready on one device, with a pool of f16 KV pages whose size is fixed.
pub(crate) trait Backend: Send {
    /// Runs one pass, and returns when the device has finished it.
    fn run(&mut self, batch: &Batch, want: Want, output: &mut Output) -> Result<()>;

    /// The most rows in a batch. All of them may be wanted, and each may be its own sequence.
    fn max_rows(&self) -> usize;

    /// Copies a page's keys and values, in every layer.
    fn copy_page(&mut self, from: PageId, to: PageId) -> Result<()>;

    fn memory(&self) -> Memory;

    /// Names the device for a person, as in `NVIDIA H100 80GB HBM3 (sm_90)`.
    fn describe(&self) -> String;
}

/// The token with the largest logit, and the lowest id among equals.
///
/// Fails if any logit is NaN, or the largest is infinite.
pub(crate) fn greedy(logits: &[f32]) -> Result<u32> {
    let mut best = (0, f32::NEG_INFINITY);
    for (token, &logit) in (0..).zip(logits) {
        if logit.is_nan() {
            return Err(Error::InvalidLogits);
        }
        if logit > best.1 {
            best = (token, logit);
        }
    }
    if best.1.is_finite() { Ok(best.0) } else { Err(Error::InvalidLogits) }
}
