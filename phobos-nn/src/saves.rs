//! Sessions in files.
//!
//! After [`MAGIC`] and [`VERSION`] a file is a list of records, each a `u64` length and that many bytes,
//! and then the SHA-256 of all that. Numbers are little-endian. The records are the model's digest, the
//! layout's, the tokens, and the engine's own, which mean something only under the same layout.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use phobos_gguf::ModelFile;
use sha2::{Digest, Sha256};

use crate::error::contain;
use crate::{Error, Model, Result, Session};

const MAGIC: &[u8; 16] = b"Phobos session\n\0";
const VERSION: u32 = 1;
const HEADER_BYTES: u64 = 20;
const DIGEST_BYTES: u64 = 32;

/// What a saved session must agree with.
pub(crate) struct Identity {
    model: [u8; 32],
    layout: [u8; 32],
}

impl Identity {
    /// Training changes a tensor throughout, so a few samples of each tell models apart. `layout` stands for
    /// all else that gives the cache's bytes their meaning.
    pub fn new(file: &ModelFile, layout: &str) -> Result<Identity> {
        const SAMPLE: usize = 256;
        let (mut model, architecture) = (Sha256::new(), file.architecture()?);
        let mut settings: Vec<_> = file.metadata().filter(|(key, _)| key.starts_with(architecture)).collect();
        settings.sort_by_key(|&(key, _)| key);
        let mut tensors: Vec<_> = file.tensors().iter().collect();
        tensors.sort_by_key(|tensor| tensor.name());
        for tensor in tensors {
            let bytes = tensor.bytes();
            model.update(tensor.name());
            model.update((bytes.len() as u64).to_le_bytes());
            for start in [0, bytes.len() / 2, bytes.len().saturating_sub(SAMPLE)] {
                model.update(&bytes[start..bytes.len().min(start + SAMPLE)]);
            }
        }
        let layout = Sha256::digest(format!("{} {layout} {settings:?}", env!("CARGO_PKG_VERSION")));
        Ok(Identity { model: model.finalize().into(), layout: layout.into() })
    }
}

fn refusal(path: &Path, cause: impl ToString) -> Error {
    Error::SavedSession { path: path.into(), cause: cause.to_string() }
}

pub(crate) struct Writer<'a> {
    path: &'a Path,
    file: BufWriter<&'a File>,
    digest: Sha256,
}

impl Writer<'_> {
    fn raw(&mut self, bytes: &[u8]) -> Result<()> {
        self.digest.update(bytes);
        self.file.write_all(bytes).map_err(|error| refusal(self.path, error))
    }

    pub fn record(&mut self, bytes: &[u8]) -> Result<()> {
        self.raw(&(bytes.len() as u64).to_le_bytes())?;
        self.raw(bytes)
    }

    pub fn numbers(&mut self, numbers: &[u32]) -> Result<()> {
        self.record(&numbers.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<_>>())
    }
}

pub(crate) struct Reader<'a> {
    path: &'a Path,
    records: io::Take<BufReader<File>>,
}

impl<'a> Reader<'a> {
    /// Checks the whole file first, so that nothing damaged reaches the device.
    fn open(path: &'a Path) -> io::Result<Reader<'a>> {
        let invalid = |cause: String| Err(io::Error::new(io::ErrorKind::InvalidData, cause));
        let size = std::fs::metadata(path)?.len();
        if size < HEADER_BYTES + DIGEST_BYTES {
            return invalid("this is not a saved session, or it is cut off".into());
        }
        let mut file = BufReader::new(File::open(path)?);
        let (mut magic, mut version, mut stated) = ([0; 16], [0; 4], [0; DIGEST_BYTES as usize]);
        file.read_exact(&mut magic)?;
        file.read_exact(&mut version)?;
        if &magic != MAGIC {
            return invalid("this is not a saved session".into());
        }
        if let version @ (0 | 2..) = u32::from_le_bytes(version) {
            return invalid(format!(
                "it is saved in format {version}, and this version reads format {VERSION}"
            ));
        }
        file.rewind()?;
        let mut digest = Sha256::new();
        io::copy(&mut file.by_ref().take(size - DIGEST_BYTES), &mut digest)?;
        file.read_exact(&mut stated)?;
        if digest.finalize()[..] != stated {
            return invalid("the saved session is damaged or cut off".into());
        }
        file.seek(io::SeekFrom::Start(HEADER_BYTES))?;
        Ok(Reader { path, records: file.take(size - HEADER_BYTES - DIGEST_BYTES) })
    }

    pub fn record(&mut self) -> Result<Vec<u8>> {
        let (mut length, mut bytes) = ([0; 8], Vec::new());
        self.records.read_exact(&mut length).map_err(|error| refusal(self.path, error))?;
        let length = u64::from_le_bytes(length);
        self.records
            .by_ref()
            .take(length)
            .read_to_end(&mut bytes)
            .map_err(|error| refusal(self.path, error))?;
        self.expect(bytes.len() as u64 == length).map(|()| bytes)
    }

    pub fn numbers(&mut self) -> Result<Vec<u32>> {
        Ok(self.record()?.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
    }

    pub fn expect(&self, is_sound: bool) -> Result<()> {
        if is_sound { Ok(()) } else { Err(refusal(self.path, "the saved session is damaged")) }
    }
}

impl Session {
    /// Writes the session's tokens and its part of the cache to a file, whole or not at all, for
    /// [`Model::restore`]. The model's other sessions wait meanwhile.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (path, identity) = (path.as_ref(), self.model.identity());
        contain(|| {
            let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
            let draft = tempfile::NamedTempFile::new_in(folder).map_err(|error| refusal(path, error))?;
            let mut writer = Writer { path, file: BufWriter::new(draft.as_file()), digest: Sha256::new() };
            writer.raw(MAGIC)?;
            writer.raw(&VERSION.to_le_bytes())?;
            writer.record(&identity.model)?;
            writer.record(&identity.layout)?;
            writer.numbers(&self.tokens)?;
            self.model.engine().save(self.sequence, &mut writer)?;
            writer.raw(&writer.digest.clone().finalize())?;
            let written = writer.file.flush().and_then(|()| draft.as_file().sync_all());
            drop(writer);
            written
                .and_then(|()| draft.persist(path).map(drop).map_err(io::Error::from))
                .map_err(|error| refusal(path, error))
        })
    }
}

impl Model {
    /// A new session from a file that [`Session::save`] wrote with the same model.
    ///
    /// If that was on another kind of device, with other options for the cache or in another version of
    /// Phobos, only the tokens are restored, and the model reads them again when it needs them.
    pub fn restore(&self, path: impl AsRef<Path>) -> Result<Session> {
        let (path, identity) = (path.as_ref(), self.identity());
        contain(|| {
            let mut reader = Reader::open(path).map_err(|error| refusal(path, error))?;
            if reader.record()? != identity.model {
                return Err(refusal(
                    path,
                    format!("it was saved with another model than {}", self.info().name),
                ));
            }
            let (layout, tokens) = (reader.record()?, reader.numbers()?);
            reader.expect(self.check_tokens(&tokens).is_ok())?;
            if tokens.len() > self.info().context {
                return Err(Error::ContextExceeded { needed: tokens.len(), context: self.info().context });
            }
            let mut session = self.session();
            let cache = (layout == identity.layout).then_some(&mut reader);
            self.engine().restore(session.sequence, &tokens, cache).map_err(|error| match error {
                // A backend does not know where the bytes that it refuses came from.
                Error::InvalidArgument(cause) => refusal(path, cause),
                error => error,
            })?;
            session.tokens = tokens;
            Ok(session)
        })
    }
}
