//! Turns sequences of tokens into passes of a backend, and keeps their KV pages.

use crate::backend::{Backend, Batch, Output, PAGE, PageId, Want};
use crate::error::contain;
use crate::pages::PagePool;
use crate::{Memory, Result};

/// Tokens whose keys and values are in the cache, and the pages that hold them.
#[derive(Default)]
pub(crate) struct Sequence {
    tokens: Vec<u32>,
    pages: Vec<PageId>,
}

impl Sequence {
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }
}

/// One sequence's share of a pass.
pub(crate) struct Extension<'a> {
    pub sequence: &'a mut Sequence,
    pub tokens: &'a [u32],
    /// How many of the last tokens have their output wanted.
    pub wanted: usize,
}

pub(crate) struct Engine {
    backend: Box<dyn Backend>,
    pool: PagePool,
    batch: Batch,
}

impl Engine {
    pub fn new(backend: Box<dyn Backend>, pages: usize) -> Engine {
        Engine { backend, pool: PagePool::new(pages), batch: Batch::default() }
    }

    pub fn memory(&self) -> Memory {
        self.backend.memory()
    }

    /// Extends every sequence in one pass, or none if the pass fails.
    pub fn pass(&mut self, extensions: &mut [Extension], want: Want, output: &mut Output) -> Result<()> {
        let result = contain(|| {
            self.batch.clear();
            for Extension { sequence, tokens, wanted } in extensions.iter_mut() {
                self.make_room(sequence, tokens.len())?;
                self.batch.push_sequence(&sequence.pages, sequence.tokens.len(), tokens);
                let end = self.batch.rows.len() as u32;
                self.batch.wanted.extend(end - *wanted as u32..end);
            }
            self.backend.run(&self.batch, want, output)
        });
        for Extension { sequence, tokens, .. } in extensions {
            match result {
                Ok(()) => sequence.tokens.extend_from_slice(tokens),
                Err(_) => self.truncate(sequence, sequence.tokens.len()),
            }
        }
        result
    }

    /// Keeps the first `length` tokens, and releases the pages that they do not need.
    pub fn truncate(&mut self, sequence: &mut Sequence, length: usize) {
        sequence.tokens.truncate(length);
        for page in sequence.pages.drain(sequence.tokens.len().div_ceil(PAGE)..).rev() {
            self.pool.release(page);
        }
    }

    pub fn fork(&mut self, sequence: &Sequence) -> Sequence {
        sequence.pages.iter().for_each(|&page| self.pool.share(page));
        Sequence { tokens: sequence.tokens.clone(), pages: sequence.pages.clone() }
    }

    /// Gives `sequence` pages of its own for `count` more tokens.
    fn make_room(&mut self, sequence: &mut Sequence, count: usize) -> Result<()> {
        let length = sequence.tokens.len();
        if let Some(partial) = sequence.pages.get_mut(length / PAGE)
            && self.pool.is_shared(*partial)
        {
            let copy = self.pool.allocate()?;
            self.backend.copy_page(*partial, copy).inspect_err(|_| self.pool.release(copy))?;
            self.pool.release(std::mem::replace(partial, copy));
        }
        while sequence.pages.len() * PAGE < length + count {
            sequence.pages.push(self.pool.allocate()?);
        }
        Ok(())
    }
}
