//! Shared, immutable bytes: part of a mapped file or of the caller's buffer, or our own, perhaps computed on first use.

use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::{Arc, LazyLock};

#[derive(Clone)]
pub(crate) struct Bytes {
    store: Arc<Store>,
    range: Range<usize>,
}

/// Our buffers are held as words, so that they can be viewed as `f32`.
enum Store {
    Mapped(memmap2::Mmap),
    Given(Box<dyn AsRef<[u8]> + Send + Sync>),
    Owned(Vec<u32>),
    Lazy(LazyLock<Vec<u32>, Box<dyn FnOnce() -> Vec<u32> + Send>>),
}

impl Bytes {
    pub(crate) fn map(file: &File) -> io::Result<Self> {
        // SAFETY: the map is only read, and readers notice a change to the file through its `Watch`.
        let map = unsafe { memmap2::Mmap::map(file) }?;
        Ok(Self { range: 0..map.len(), store: Arc::new(Store::Mapped(map)) })
    }

    pub(crate) fn given(buffer: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self { range: 0..buffer.as_ref().len(), store: Arc::new(Store::Given(Box::new(buffer))) }
    }

    /// `len` bytes, written now by `fill`, if there is memory for them.
    pub(crate) fn filled(len: usize, fill: impl FnOnce(&mut [u8])) -> Option<Self> {
        Some(Self { store: Arc::new(Store::Owned(words(len, fill)?())), range: 0..len })
    }

    /// `len` bytes, written by `fill` when they are first read. They are allocated now, since a read cannot
    /// fail, but their pages stay untouched.
    pub(crate) fn lazy(len: usize, fill: impl FnOnce(&mut [u8]) + Send + 'static) -> Option<Self> {
        Some(Self { store: Arc::new(Store::Lazy(LazyLock::new(Box::new(words(len, fill)?)))), range: 0..len })
    }

    /// The length, which unlike the slice's does not compute lazy bytes.
    pub(crate) fn len(&self) -> usize {
        self.range.len()
    }

    /// The `len` bytes from `start`, if they are all there.
    pub(crate) fn slice(&self, start: usize, len: usize) -> Option<Self> {
        let start = self.range.start.checked_add(start)?;
        let end = start.checked_add(len).filter(|&end| end <= self.range.end)?;
        Some(Self { store: self.store.clone(), range: start..end })
    }

    /// Only a hint, so a refusal is ignored.
    pub(crate) fn release_pages(&self) {
        #[cfg(unix)]
        if let Store::Mapped(map) = &*self.store {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the map is of a file and is never written, so its pages come back as they were.
            _ = unsafe { map.unchecked_advise_range(advice, self.range.start, self.range.len()) };
        }
    }

    /// The same bytes at a multiple of four, copied only if they are not there already.
    pub(crate) fn aligned(self) -> Option<Self> {
        let base =
            if let Store::Given(buffer) = &*self.store { (**buffer).as_ref().as_ptr().addr() } else { 0 };
        if (base + self.range.start).is_multiple_of(align_of::<u32>()) {
            return Some(self);
        }
        Self::lazy(self.len(), move |out| out.copy_from_slice(&self))
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let all: &[u8] = match &*self.store {
            Store::Mapped(map) => map,
            Store::Given(buffer) => (**buffer).as_ref(),
            Store::Owned(words) => bytemuck::cast_slice(words),
            Store::Lazy(words) => bytemuck::cast_slice(words),
        };
        &all[self.range.clone()]
    }
}

/// Allocates `len` bytes, and returns the function that fills them.
fn words(len: usize, fill: impl FnOnce(&mut [u8])) -> Option<impl FnOnce() -> Vec<u32>> {
    let mut words: Vec<u32> = bytemuck::try_zeroed_vec(len.div_ceil(size_of::<u32>())).ok()?;
    Some(move || {
        fill(&mut bytemuck::cast_slice_mut(&mut words)[..len]);
        words
    })
}

/// Looks before opening, since opening a named pipe would wait for a writer.
pub(crate) fn open_regular(path: &Path) -> io::Result<File> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file"));
    }
    File::open(path)
}
