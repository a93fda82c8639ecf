//! The one buffer through which the host describes a pass to the kernels, and they answer.
//!
//! `kernels/pass.ph` is the other side. Where each section starts depends only on the number of rows, so a
//! recorded pass can be replayed with other tokens, positions and pages.

use std::ops::Range;

use phobos_ir::device::Region;

use super::slots::CHUNK;
use crate::backend::{Batch, PAGE, REVOCABLE_ROWS, STEADY_ROWS};
use crate::sampling::Draw;
use crate::{Error, Result};

/// The most rows that are stepped in one pass.
const MOST_STEPPED: usize = REVOCABLE_ROWS;

/// The columns of `draws` in `sample.ph`.
const DRAW_WORDS: usize = 5;

/// All that a pass's launches depend on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    pub rows: usize,
    /// How many of the first rows mix with their sequences in the kernels of decode: all the rows of a small
    /// pass, and in a larger one those that are alone in their sequence.
    pub stepped: usize,
    /// The sequences of the other rows, and the chunks that a delta net cuts them into.
    pub prompts: usize,
    pub chunks: usize,
}

impl Shape {
    pub fn of(batch: &Batch) -> Shape {
        let rows = batch.rows.len();
        if rows <= STEADY_ROWS {
            return Shape { rows, stepped: rows, ..Shape::default() };
        }
        let stepped = batch.spans.iter().take(MOST_STEPPED).take_while(|span| span.rows.len() == 1).count();
        Shape {
            rows,
            stepped,
            prompts: batch.spans.len() - stepped,
            chunks: batch.spans[stepped..].iter().map(|span| span.rows.len().div_ceil(CHUNK)).sum(),
        }
    }

    /// The largest pass of each kind that a stage may treat differently.
    pub fn samples(max_rows: usize) -> impl Iterator<Item = Shape> {
        let decode =
            [1, STEADY_ROWS, 32, MOST_STEPPED].map(|rows| Shape { rows, stepped: rows, ..Shape::default() });
        decode.into_iter().chain([128, max_rows].map(|rows| Shape {
            rows,
            stepped: 0,
            prompts: rows,
            chunks: rows,
        }))
    }
}

/// The sections, as ranges of 32-bit words.
pub(super) struct Brief {
    /// Set by a kernel whose wait has expired.
    pub failed: Range<usize>,
    /// How many words are in use.
    pub length: Range<usize>,
    /// How each answer is sampled. Zeros take the likeliest token.
    pub draws: Range<usize>,
    /// A `u64` for each row, from `greedy.ph`.
    pub best: Range<usize>,
    pub places: Range<usize>,
    pub wanted: Range<usize>,
    /// These three have room for two words to each row, which `Slots::describe` writes.
    pub slots: Range<usize>,
    pub spans: Range<usize>,
    pub chunks: Range<usize>,
    /// The page tables start here, and have the rest of the buffer.
    pub tables: usize,
}

impl Brief {
    pub fn new(rows: usize) -> Brief {
        let mut end: usize = 0;
        let [failed, length, draws, best, places, wanted, slots, spans, chunks, tables] =
            [1, 1, DRAW_WORDS * rows, 2 * rows, 4 * rows, rows, 2 * rows, 2 * rows, 2 * rows, 0].map(
                |words| {
                    let start = end.next_multiple_of(4);
                    end = start + words;
                    start..end
                },
            );
        Brief { failed, length, draws, best, places, wanted, slots, spans, chunks, tables: tables.start }
    }

    /// Sequences that share a prefix list its pages again, so the tables may be longer than the pool.
    pub fn capacity(max_rows: usize, pages: usize) -> usize {
        const SPARE_ENTRIES: usize = 1 << 18;
        4 * (Brief::new(max_rows).tables + (max_rows * pages).min(pages + SPARE_ENTRIES)).next_multiple_of(64)
    }

    /// The section that a kernel's parameter names, whichever record it is a field of.
    pub fn section(&self, parameter: &str) -> Option<Range<usize>> {
        Some(match parameter.rsplit('.').next()? {
            "failed" => self.failed.clone(),
            "places" => self.places.clone(),
            "slots" => self.slots.clone(),
            "spans" => self.spans.clone(),
            "chunks" => self.chunks.clone(),
            "tables" => self.tables..usize::MAX,
            _ => return None,
        })
    }

    pub fn region(buffer: Region, words: Range<usize>) -> Region {
        buffer.part(4 * words.start, words.len().saturating_mul(4))
    }

    /// Describes `batch` in `words`, with the answers cleared.
    pub fn write(&self, batch: &Batch, words: &mut [u32]) -> Result<()> {
        words[..self.tables].fill(0);
        words[self.wanted.start..][..batch.wanted.len()].copy_from_slice(&batch.wanted);
        let (mut row, mut end) = (0, self.tables);
        for rows in batch.rows.chunk_by(|a, b| a.sequence == b.sequence) {
            let table = batch.page_table(rows[0].sequence);
            let room = words.get_mut(end..end + table.len());
            room.ok_or_else(|| {
                Error::InvalidArgument("these sequences are too many and too long for one pass".into())
            })?
            .copy_from_slice(table);
            for place in rows {
                let page = table[place.position as usize / PAGE];
                let line = [place.token, place.position, page, (end - self.tables) as u32];
                words[self.places.start + 4 * row..][..4].copy_from_slice(&line);
                row += 1;
            }
            end += table.len();
        }
        words[self.length.start] = end as u32;
        Ok(())
    }

    pub fn set_draw(&self, words: &mut [u32], answer: u32, draw: &Draw) {
        let &Draw { temperature, top_k, top_p, min_p, point } = draw;
        let line = [temperature.to_bits(), top_k, top_p.to_bits(), min_p.to_bits(), point.to_bits()];
        words[self.draws.start + DRAW_WORDS * answer as usize..][..DRAW_WORDS].copy_from_slice(&line);
    }

    /// Has `receive.ph` take a row's token from an answer of the previous pass.
    pub fn set_fed(&self, words: &mut [u32], row: u32, answer: u32) {
        words[self.places.start + 4 * row as usize] = !answer;
    }
}
