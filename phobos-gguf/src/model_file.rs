use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::bytes::Bytes;
use crate::{Error, FromValue, Result, Tensor, Value, Watch, folder, gguf, memory};

pub(crate) type Metadata = BTreeMap<String, Value>;

/// A model's metadata and tensors, in GGUF's conventions whatever they were read from. Cloning it is cheap.
#[derive(Clone)]
pub struct ModelFile(Arc<Contents>);

#[derive(Clone)]
struct Contents {
    path: PathBuf,
    metadata: Metadata,
    tensors: Vec<Tensor>,
    positions: HashMap<String, usize>,
    watch: Watch,
}

impl ModelFile {
    /// Opens a GGUF file, any shard of a split one, or a folder with `config.json` and safetensors.
    ///
    /// Weights are mapped, not read. Replacing or deleting the files is safe, and a reader of tensors guards
    /// against a change in place with [`watch`](Self::watch).
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if path.is_dir() { folder::open(path) } else { gguf::open(path) }
    }

    /// Opens the GGUF that lies `offset` bytes into a larger file, and is at most `length` bytes long.
    ///
    /// It is mapped as in [`ModelFile::open`]. Unless `offset` is a multiple of 4, tensors are copied when read.
    pub fn open_part(path: impl AsRef<Path>, offset: u64, length: u64) -> Result<Self> {
        let path = path.as_ref();
        let (whole, guard) = Watch::map(path)?;
        let rest = (whole.len() as u64).checked_sub(offset);
        let part = rest.and_then(|rest| whole.slice(offset as usize, rest.min(length) as usize));
        let past_the_end = || format!("the offset {offset} is past the file's end, at {}", whole.len());
        gguf::open_embedded(path, &part.ok_or_else(|| Error::invalid(path, past_the_end()))?, &guard.0)
    }

    /// Reads the GGUF in `buffer`, which it keeps, and calls `<buffer>` in messages.
    ///
    /// Unless the buffer starts at a multiple of 4, tensors are copied when read.
    pub fn from_bytes(buffer: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        gguf::open_embedded(Path::new("<buffer>"), &Bytes::given(buffer), &Watch::default())
    }

    pub(crate) fn new(path: &Path, metadata: Metadata, tensors: Vec<Tensor>, watch: Watch) -> Result<Self> {
        let mut positions = HashMap::with_capacity(tensors.len());
        for (position, tensor) in tensors.iter().enumerate() {
            if positions.insert(tensor.name().to_owned(), position).is_some() {
                return Err(Error::invalid(path, format!("tensor `{}` appears twice", tensor.name())));
            }
        }
        Ok(Self(Arc::new(Contents { path: path.into(), metadata, tensors, positions, watch })))
    }

    pub(crate) fn into_metadata(self) -> Metadata {
        Arc::unwrap_or_clone(self.0).metadata
    }

    /// A handle that notices when the mapped files are changed in place.
    pub fn watch(&self) -> Watch {
        self.0.watch.clone()
    }

    /// Fails, naming this file, unless `bytes` can be allocated now. A reader calls it before it builds
    /// something whose size the file sets, since an allocation that fails would abort the process.
    pub fn check_memory(&self, bytes: usize) -> Result<()> {
        memory::check_available(self.path(), bytes)
    }

    /// The path that was opened.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// `general.architecture`, which prefixes the keys that describe the network.
    pub fn architecture(&self) -> Result<&str> {
        self.get("general.architecture")
    }

    /// The value of a key that must be present.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| self.invalid(format!("the key `{key}` is missing")))
    }

    /// The value of a key that may be absent. A value of the wrong type is still an error.
    pub fn optional<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.0.metadata.get(key) else { return Ok(None) };
        if let Value::Array(array) = value {
            // The converted copy, which grows by doubling.
            self.check_memory(2 * array.len() * size_of::<u64>())?;
        }
        let wrong_type = || self.invalid(format!("the key `{key}` must be {}, but is {value}", T::EXPECTED));
        T::from_value(value).map(Some).ok_or_else(wrong_type)
    }

    /// Every key and its value, sorted by key.
    pub fn metadata(&self) -> impl ExactSizeIterator<Item = (&str, &Value)> {
        self.0.metadata.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// A tensor that must be present.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        self.optional_tensor(name).ok_or_else(|| self.invalid(format!("tensor `{name}` is missing")))
    }

    /// A tensor that may be absent.
    pub fn optional_tensor(&self, name: &str) -> Option<Tensor> {
        self.0.positions.get(name).map(|&position| self.0.tensors[position].clone())
    }

    /// Every tensor, in the order of the files.
    pub fn tensors(&self) -> &[Tensor] {
        &self.0.tensors
    }

    /// An error that names this file, for a fault that a reader finds in its contents.
    pub fn invalid(&self, cause: impl ToString) -> Error {
        Error::invalid(self.path(), cause)
    }

    /// An error that names this file, for something in it that a reader does not support.
    pub fn unsupported(&self, cause: impl ToString) -> Error {
        Error::unsupported(self.path(), cause)
    }
}

impl fmt::Debug for ModelFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ModelFile").field(&self.path()).finish()
    }
}
