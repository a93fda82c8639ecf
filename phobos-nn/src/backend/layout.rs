//! What the bytes of a backend's KV pages and state slots mean, as far as saving them needs to know.

use std::sync::Arc;

use crate::backend::{Held, PAGE};

/// Given a page and how many of its positions count, or a slot and its sequence's length, zeroes all bytes that
/// those positions do not need. Pages and slots are not cleared between owners, so the rest can spell out another
/// conversation.
pub(crate) type Scrub = Arc<dyn Fn(Held, usize, &mut [u8]) + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Layout {
    /// Differs between backends that lay out the same model's pages or slots differently.
    pub name: String,
    pub scrub: Scrub,
}

/// Scrubs a page that is a series of arrays of [`PAGE`] positions, in which a position has each of `pitches` bytes.
pub(crate) fn scrub_page(mut page: &mut [u8], pitches: &[usize], positions: usize) {
    for &pitch in pitches {
        let Some(array) = page.split_off_mut(..PAGE * pitch) else { break };
        array[positions * pitch..].fill(0);
    }
    page.fill(0);
}

#[cfg(test)]
impl Layout {
    /// For a test's backend, which is never saved.
    pub fn unsaved() -> Layout {
        Layout { name: String::new(), scrub: Arc::new(|_, _, bytes| bytes.fill(0)) }
    }
}
