//! The one buffer through which the host describes a pass to the kernels, and they answer.
//!
//! `kernels/pass.ph` is the other side. Where each section starts depends only on the number of rows, so a
//! recorded pass can be replayed with other tokens, positions and pages.

use std::ops::Range;

use phobos_ir::device::Region;

use crate::backend::{Batch, PAGE};
use crate::{Error, Result};

/// The most rows that one warp of `attend_prompt.ph` takes.
const RUN: usize = 16;

/// The sections, as ranges of 32-bit words.
pub(super) struct Brief {
    /// Set by a kernel whose wait has expired.
    pub failed: Range<usize>,
    /// A `u64` for each row, from `greedy.ph`.
    pub best: Range<usize>,
    pub places: Range<usize>,
    pub wanted: Range<usize>,
    /// Room for a run to each row.
    pub runs: Range<usize>,
    /// The page tables start here, and have the rest of the buffer.
    pub tables: usize,
}

impl Brief {
    pub fn new(rows: usize) -> Brief {
        let mut end: usize = 0;
        let [failed, best, places, wanted, runs, tables] =
            [1, 2 * rows, 4 * rows, rows, 2 * rows, 0].map(|words| {
                let start = end.next_multiple_of(4);
                end = start + words;
                start..end
            });
        Brief { failed, best, places, wanted, runs, tables: tables.start }
    }

    /// Sequences that share a prefix list its pages again, so the tables may be longer than the pool.
    pub fn capacity(max_rows: usize, pages: usize) -> usize {
        const SPARE_ENTRIES: usize = 1 << 18;
        4 * (Brief::new(max_rows).tables + (max_rows * pages).min(pages + SPARE_ENTRIES))
    }

    pub fn region(buffer: Region, words: Range<usize>) -> Region {
        buffer.part(4 * words.start, 4 * words.len())
    }

    /// Describes `batch` in `words`, with the answers cleared. Returns the words used and the number of runs.
    pub fn write(&self, batch: &Batch, words: &mut [u32]) -> Result<(usize, usize)> {
        words[..self.tables].fill(0);
        words[self.wanted.start..][..batch.wanted.len()].copy_from_slice(&batch.wanted);
        let (mut row, mut runs, mut end) = (0, 0, self.tables);
        for rows in batch.rows.chunk_by(|a, b| a.sequence == b.sequence) {
            let table = batch.page_table(rows[0].sequence);
            let room = words.get_mut(end..end + table.len());
            room.ok_or_else(|| {
                Error::InvalidArgument("these sequences are too many and too long for one pass".into())
            })?
            .copy_from_slice(table);
            for run in rows.chunks(RUN) {
                words[self.runs.start + 2 * runs..][..2].copy_from_slice(&[row as u32, run.len() as u32]);
                runs += 1;
                for place in run {
                    let page = table[place.position as usize / PAGE];
                    let line = [place.token, place.position, page, (end - self.tables) as u32];
                    words[self.places.start + 4 * row..][..4].copy_from_slice(&line);
                    row += 1;
                }
            }
            end += table.len();
        }
        Ok((end, runs))
    }

    /// The token that `greedy.ph` chose for a row of the head.
    pub fn token(&self, words: &[u32], row: usize) -> Result<u32> {
        // The ranks of finite logits lie between those of the two infinities.
        const FINITE: Range<u32> = !f32::NEG_INFINITY.to_bits() + 1..f32::INFINITY.to_bits() | 1 << 31;
        let at = self.best.start + 2 * row;
        if FINITE.contains(&words[at + 1]) { Ok(!words[at]) } else { Err(Error::InvalidLogits) }
    }
}
