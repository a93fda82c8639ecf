//! Reads one GGUF file. No count or offset is trusted until it has been checked against the file's length.

use std::fmt::Display;
use std::path::Path;

use super::{ARRAY_TYPE, MAGIC, VERSION, alignment, with_value_types};
use crate::bytes::Bytes;
use crate::model_file::Metadata;
use crate::tensor::MAX_RANK;
use crate::{Array, Error, Format, Result, Tensor, Value, memory};

/// Limits far above any real file's, so that a damaged count in a large file costs little time or memory.
const MAX_KEYS: usize = 1 << 16;
const MAX_TENSORS: usize = 1 << 16;
const MAX_ARRAY_ITEMS: usize = 1 << 24;
const MAX_NAME_BYTES: usize = 1 << 16;
const MAX_HEADER_BYTES: usize = 1 << 26;

/// More than a key or a tensor takes in memory, apart from its name and value.
const ENTRY_BYTES: usize = 512;

/// `path` is for messages.
pub(super) fn read(path: &Path, file: &Bytes) -> Result<(Metadata, Vec<Tensor>)> {
    let mut header = Header::new(path, file);
    let (tensor_count, key_count) = header.counts()?;

    header.allocate((key_count + tensor_count) * ENTRY_BYTES)?;
    let mut metadata = Metadata::new();
    for index in 0..key_count {
        let key = header.name("key", index)?;
        if metadata.insert(key, header.value()?).is_some() {
            return Err(header.invalid("it appears twice"));
        }
    }
    let mut entries = (0..tensor_count).map(|index| header.entry(index)).collect::<Result<Vec<_>>>()?;

    memory::check_available(path, entries.iter().map(|entry| ENTRY_BYTES + 2 * entry.name.len()).sum())?;
    let alignment = alignment(&metadata).map_err(|cause| Error::invalid(path, cause))?;
    let data_start = header.position.next_multiple_of(alignment);
    entries.sort_by_key(|entry| entry.offset);
    check_offsets(&entries, alignment).map_err(|cause| Error::invalid(path, cause))?;
    let tensor = |Entry { name, shape, format, offset, len }| {
        let start = data_start.saturating_add(offset);
        let bytes = file.slice(start, len).ok_or_else(|| {
            let (end, cut) = (start.saturating_add(len), file.len());
            Error::invalid(
                path,
                format!("tensor `{name}` ({format}) ends at byte {end}, but the file is cut off at {cut}"),
            )
        })?;
        Tensor::from_bytes(&name, &shape, format, bytes).map_err(|cause| cause.in_file(path))
    };
    Ok((metadata, entries.into_iter().map(tensor).collect::<Result<_>>()?))
}

/// The value of `key` in the first bytes of a GGUF file, if they reach that far.
pub fn peek_value(head: &[u8], key: &str) -> Option<Value> {
    let mut header = Header::new(Path::new(""), head);
    let (_, key_count) = header.counts().ok()?;
    let mut entries =
        (0..key_count).map_while(|index| header.name("key", index).ok().zip(header.value().ok()));
    entries.find(|(name, _)| name == key).map(|(_, value)| value)
}

/// What people get in place of a model, from a link to its page, a failed download or a clone.
fn what_else(file: &[u8]) -> &'static str {
    let start = &file[..file.len().min(256)];
    match start.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(start).trim_ascii_start() {
        [b'<', b'!' | b'?' | b'h' | b'H', ..] => ", but a web page: download the file itself",
        text if text.starts_with(b"version https://git-lfs") => ", but a Git LFS pointer: run `git lfs pull`",
        _ => " (for a safetensors model, name its folder)",
    }
}

/// Tensors lie end to end. A gap or an overlap means that the writer gave some type id another block size
/// than ours, and its weights would decode to nonsense.
fn check_offsets(entries: &[Entry], alignment: usize) -> Result<(), String> {
    let mut expected = 0;
    let mut after = String::new();
    for Entry { name, shape, format, offset, len } in entries {
        if *offset != expected {
            return Err(format!(
                "tensor `{name}` has the offset {offset}, but should have {expected}{after}"
            ));
        }
        expected = offset.saturating_add(*len).checked_next_multiple_of(alignment).unwrap_or(usize::MAX);
        after = format!(", after `{name}` ({format} {shape:?})");
    }
    Ok(())
}

/// A tensor as the header describes it.
struct Entry {
    name: String,
    shape: Vec<usize>,
    format: Format,
    offset: usize,
    len: usize,
}

struct Header<'a> {
    path: &'a Path,
    file: &'a [u8],
    position: usize,
    /// What is being read, for error messages.
    field: String,
    /// What is left of the memory that was last found available.
    checked_memory: usize,
}

impl<'a> Header<'a> {
    fn new(path: &'a Path, file: &'a [u8]) -> Self {
        Header { path, file, position: 0, field: "the header".into(), checked_memory: 0 }
    }

    /// Reads the start of the file, and returns the numbers of tensors and of keys.
    fn counts(&mut self) -> Result<(usize, usize)> {
        self.signature()?;
        Ok((self.count("the tensor count", MAX_TENSORS, 1)?, self.count("the key count", MAX_KEYS, 1)?))
    }

    fn invalid(&self, cause: impl Display) -> Error {
        Error::invalid(self.path, format!("{}: {cause}", self.field))
    }

    fn unsupported(&self, cause: impl Display) -> Error {
        Error::unsupported(self.path, format!("{}: {cause}", self.field))
    }

    /// Accounts for an allocation that is about to be made.
    fn allocate(&mut self, bytes: usize) -> Result<()> {
        const STEP: usize = 1 << 20;
        const ALLOCATOR_OVERHEAD: usize = 32;
        let bytes = bytes + ALLOCATOR_OVERHEAD;
        if bytes > self.checked_memory {
            self.checked_memory = bytes.max(STEP);
            memory::check_available(self.path, self.checked_memory)?;
        }
        self.checked_memory -= bytes;
        Ok(())
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let bytes = (self.file[self.position..].get(..len))
            .ok_or_else(|| self.invalid(format!("the file is cut off at byte {}", self.file.len())))?;
        self.position += len;
        if self.position > MAX_HEADER_BYTES {
            return Err(self.invalid(format!("the header is over the limit of {MAX_HEADER_BYTES} bytes")));
        }
        Ok(bytes)
    }

    fn read<T: Field>(&mut self) -> Result<T> {
        T::read(self)
    }

    /// A size or offset. One that this machine cannot address saturates, and fails the next bounds check.
    fn size(&mut self) -> Result<usize> {
        Ok(self.read::<u64>()?.try_into().unwrap_or(usize::MAX))
    }

    /// The number of items that follow, each of at least `item_bytes`.
    fn count(&mut self, what: &str, limit: usize, item_bytes: usize) -> Result<usize> {
        let count = self.size()?;
        if count > limit {
            return Err(self.invalid(format!("{what} is {count}, over the limit of {limit}")));
        }
        if count > (self.file.len() - self.position) / item_bytes {
            let len = self.file.len();
            return Err(self.invalid(format!("{what} is {count}, but the file is cut off at byte {len}")));
        }
        Ok(count)
    }

    fn signature(&mut self) -> Result<()> {
        if self.take(MAGIC.len())? != MAGIC {
            return Err(Error::invalid(self.path, format!("not a GGUF file{}", what_else(self.file))));
        }
        match self.read::<u32>()? {
            2..=VERSION => Ok(()),
            other if other.swap_bytes() <= VERSION && other != 0 => {
                Err(self.unsupported("big-endian GGUF is not supported"))
            }
            other => {
                Err(self.unsupported(format!("GGUF version {other} is not supported (supported: 2, 3)")))
            }
        }
    }

    /// The name of a key or tensor, which later errors then cite.
    fn name(&mut self, kind: &str, index: usize) -> Result<String> {
        self.field = format!("{kind} {index}");
        let len = self.count("the length of its name", MAX_NAME_BYTES, 1)?;
        self.allocate(len)?;
        let name = str::from_utf8(self.take(len)?).map_err(|_| self.invalid("its name is not UTF-8"))?;
        if name.is_empty() {
            return Err(self.invalid("its name is empty"));
        }
        self.field = format!("{kind} `{}`", name.escape_debug());
        Ok(name.into())
    }

    fn value(&mut self) -> Result<Value> {
        let id = self.read::<u32>()?;
        let (id, is_array) = if id == ARRAY_TYPE { (self.read()?, true) } else { (id, false) };
        macro_rules! read_by_id {
            ($($variant:ident = $id:literal),*) => {
                match id {
                    $($id if is_array => Ok(Value::Array(Array::$variant(self.array()?))),
                    $id => Ok(Value::$variant(self.read()?)),)*
                    ARRAY_TYPE => Err(self.unsupported("arrays of arrays are not supported")),
                    _ => Err(self.invalid(format!("the value type {id} is unknown"))),
                }
            };
        }
        with_value_types!(read_by_id)
    }

    fn array<T: Field>(&mut self) -> Result<Vec<T>> {
        let len = self.count("the array's length", MAX_ARRAY_ITEMS, T::MIN_BYTES)?;
        self.allocate(len * size_of::<T>())?;
        let mut items = Vec::with_capacity(len);
        for _ in 0..len {
            items.push(self.read()?);
        }
        Ok(items)
    }

    fn entry(&mut self, index: usize) -> Result<Entry> {
        let name = self.name("tensor", index)?;
        let rank = self.read::<u32>()? as usize;
        if rank > MAX_RANK {
            return Err(self.invalid(format!("it has {rank} dimensions, over the limit of {MAX_RANK}")));
        }
        let mut shape = (0..rank).map(|_| self.size()).collect::<Result<Vec<_>>>()?;
        shape.resize(rank.max(1), 1);
        let format = Format::from_id(self.read()?).map_err(|cause| self.unsupported(cause))?;
        let len =
            Tensor::byte_len_of(&name, &shape, format).map_err(|cause| Error::invalid(self.path, cause))?;
        Ok(Entry { name, shape, format, offset: self.size()?, len })
    }
}

trait Field: Sized {
    const MIN_BYTES: usize = size_of::<Self>();

    fn read(header: &mut Header<'_>) -> Result<Self>;
}

macro_rules! number_fields {
    ($($type:ty),*) => {$(
        impl Field for $type {
            fn read(header: &mut Header<'_>) -> Result<Self> {
                Ok(Self::from_le_bytes(bytemuck::pod_read_unaligned(header.take(size_of::<Self>())?)))
            }
        }
    )*};
}
number_fields!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64);

impl Field for bool {
    fn read(header: &mut Header<'_>) -> Result<Self> {
        Ok(header.read::<u8>()? != 0)
    }
}

impl Field for String {
    const MIN_BYTES: usize = size_of::<u64>();

    fn read(header: &mut Header<'_>) -> Result<Self> {
        let len = header.count("a string's length", MAX_HEADER_BYTES, 1)?;
        let bytes = header.take(len)?;
        // U+FFFD takes three bytes for one, in a string that grows by doubling.
        header.allocate(if str::from_utf8(bytes).is_ok() { len } else { 6 * len })?;
        Ok(String::from_utf8_lossy(bytes).into_owned())
    }
}
