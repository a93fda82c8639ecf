//! Shared, immutable bytes: part of a mapped file, an owned buffer, or a buffer computed on first use.

use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct Bytes {
    store: Arc<Store>,
    range: Range<usize>,
}

/// Buffers are held as words, so that they can be viewed as `f32`.
enum Store {
    Mapped(memmap2::Mmap),
    Owned(Vec<u32>),
    Lazy(LazyLock<Vec<u32>, Box<dyn FnOnce() -> Vec<u32> + Send>>),
}

impl Bytes {
    pub(crate) fn map(path: &Path) -> Result<Self> {
        let map = open_regular(path)
            // SAFETY: the map is only read. `ModelFile::open` states that the file must not change while open.
            .and_then(|file| unsafe { memmap2::Mmap::map(&file) })
            .map_err(|cause| Error::io(path, cause))?;
        Ok(Self { range: 0..map.len(), store: Arc::new(Store::Mapped(map)) })
    }

    /// `len` bytes, written now by `fill`.
    pub(crate) fn filled(len: usize, fill: impl FnOnce(&mut [u8])) -> Self {
        Self { store: Arc::new(Store::Owned(words(len, fill))), range: 0..len }
    }

    /// `len` bytes, written by `fill` when they are first read.
    pub(crate) fn lazy(len: usize, fill: impl FnOnce(&mut [u8]) + Send + 'static) -> Self {
        Self {
            store: Arc::new(Store::Lazy(LazyLock::new(Box::new(move || words(len, fill))))),
            range: 0..len,
        }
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

    /// The same bytes at a multiple of four, copied only if they are not there already.
    pub(crate) fn aligned(self) -> Self {
        if self.range.start.is_multiple_of(align_of::<u32>()) {
            return self;
        }
        Self::lazy(self.len(), move |out| out.copy_from_slice(&self))
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let all: &[u8] = match &*self.store {
            Store::Mapped(map) => map,
            Store::Owned(words) => bytemuck::cast_slice(words),
            Store::Lazy(words) => bytemuck::cast_slice(words),
        };
        &all[self.range.clone()]
    }
}

fn words(len: usize, fill: impl FnOnce(&mut [u8])) -> Vec<u32> {
    let mut words = vec![0; len.div_ceil(size_of::<u32>())];
    fill(&mut bytemuck::cast_slice_mut(&mut words)[..len]);
    words
}

/// Looks before opening, since opening a named pipe would wait for a writer.
fn open_regular(path: &Path) -> io::Result<File> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file"));
    }
    File::open(path)
}
