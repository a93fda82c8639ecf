//! Sessions in files.
//!
//! After [`MAGIC`] and [`VERSION`] a file is a list of records, each a `u64` length and that many bytes,
//! and then the SHA-256 of all that. Numbers are little-endian. The records are the digests of the model's
//! samples and of the layout, the tokens, the digests of the vocabulary and of the weights, and the engine's own,
//! which mean something only under the same layout and weights. A model whose file has changed cannot name
//! its weights, and stops after the vocabulary.
//!
//! Format 1 is the same up to the tokens. It does not say which weights computed its cache, so that is not read.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use phobos_gguf::AtomicFile;
use sha2::{Digest, Sha256};

use crate::error::contain;
use crate::identity::vocabulary_digest;
use crate::{Error, Model, Result, Session, host};

const MAGIC: &[u8; 16] = b"Phobos session\n\0";
const VERSION: u32 = 2;
const HEADER_BYTES: u64 = 20;
const DIGEST_BYTES: u64 = 32;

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
    version: u32,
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
        let version = u32::from_le_bytes(version);
        if !(1..=VERSION).contains(&version) {
            return invalid(format!(
                "it is saved in format {version}, and this version reads formats up to {VERSION}"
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
        Ok(Reader { path, version, records: file.take(size - HEADER_BYTES - DIGEST_BYTES) })
    }

    pub fn record(&mut self) -> Result<Vec<u8>> {
        let (mut length, mut bytes) = ([0; 8], Vec::new());
        self.records.read_exact(&mut length).map_err(|error| refusal(self.path, error))?;
        let length = u64::from_le_bytes(length);
        host::reserve(&mut bytes, length.min(self.records.limit()) as usize, "a saved session")?;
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
    /// [`Model::restore`]. The model's other sessions wait meanwhile. The file holds nothing of theirs, or of
    /// text that this one has forgotten.
    ///
    /// A model's first save or restore also reads all its weights, to tell it from every other model.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (path, identity) = (path.as_ref(), self.model.identity());
        contain(|| {
            self.model.check_process()?;
            host::require_margin(0, "saving a session")?;
            let draft = AtomicFile::create(path).map_err(|error| refusal(path, error))?;
            let mut writer = Writer { path, file: BufWriter::new(draft.as_file()), digest: Sha256::new() };
            writer.raw(MAGIC)?;
            writer.raw(&VERSION.to_le_bytes())?;
            writer.record(&identity.samples)?;
            writer.record(&identity.layout)?;
            writer.numbers(&self.tokens)?;
            writer.record(&vocabulary_digest(self.model.tokenizer()))?;
            match identity.weights() {
                Ok(weights) => {
                    writer.record(&weights)?;
                    self.model.engine().save(self.sequence, self.tokens.len(), &mut writer)?;
                }
                // The conversation is still worth keeping.
                Err(error) => log::warn!("{}: only the tokens are saved, since {error}", path.display()),
            }
            writer.raw(&writer.digest.clone().finalize())?;
            let written = writer.file.flush();
            drop(writer);
            written.and_then(|()| draft.commit()).map_err(|error| refusal(path, error))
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
            self.check_process()?;
            let mut reader = Reader::open(path).map_err(|error| refusal(path, error))?;
            let same = |record: Vec<u8>, digest: &[u8], part: &str| {
                let cause = || {
                    format!("it was saved with another model than {}: the {part} differ", self.info().name)
                };
                if record == digest { Ok(()) } else { Err(refusal(path, cause())) }
            };
            same(reader.record()?, &identity.samples, "weights")?;
            let (layout, tokens) = (reader.record()?, reader.numbers()?);
            if reader.version >= 2 {
                same(reader.record()?, &vocabulary_digest(self.tokenizer()), "vocabularies")?;
            }
            let has_cache = reader.version >= 2 && reader.records.limit() > 0;
            if has_cache {
                same(reader.record()?, &identity.weights()?, "weights")?;
            }
            reader.expect(self.check_tokens(&tokens).is_ok())?;
            if tokens.len() > self.info().context {
                return Err(Error::ContextExceeded { needed: tokens.len(), context: self.info().context });
            }
            let mut session = self.session();
            let cache = (has_cache && layout == identity.layout).then_some(&mut reader);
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
