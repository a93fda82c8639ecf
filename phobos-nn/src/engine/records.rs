//! The container of a saved session.
//!
//! After [`MAGIC`] and [`VERSION`] a file is a list of records, each a `u64` length and that many bytes, and then the
//! SHA-256 of all that. Numbers are little-endian.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use phobos_gguf::AtomicFile;
use sha2::{Digest, Sha256};

use crate::{Error, Result, host};

const MAGIC: &[u8; 16] = b"Phobos session\n\0";
const VERSION: u32 = 2;
const HEADER_BYTES: u64 = 20;
const DIGEST_BYTES: u64 = 32;

pub(crate) fn refusal(path: &Path, cause: impl ToString) -> Error {
    Error::SavedSession { path: path.into(), cause: cause.to_string() }
}

pub(crate) struct Writer<'a> {
    path: &'a Path,
    file: BufWriter<&'a File>,
    digest: Sha256,
}

impl Writer<'_> {
    /// Writes the file whole or not at all, with the records that `fill` adds.
    pub fn write(path: &Path, fill: impl FnOnce(&mut Writer) -> Result<()>) -> Result<()> {
        let draft = AtomicFile::create(path).map_err(|error| refusal(path, error))?;
        let mut writer = Writer { path, file: BufWriter::new(draft.as_file()), digest: Sha256::new() };
        writer.raw(MAGIC)?;
        writer.raw(&VERSION.to_le_bytes())?;
        fill(&mut writer)?;
        writer.raw(&writer.digest.clone().finalize())?;
        let written = writer.file.flush();
        drop(writer);
        written.and_then(|()| draft.commit()).map_err(|error| refusal(path, error))
    }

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
    pub version: u32,
    records: io::Take<BufReader<File>>,
}

impl<'a> Reader<'a> {
    /// Checks the whole file first, so that nothing damaged reaches the device.
    pub fn open(path: &'a Path) -> io::Result<Reader<'a>> {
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

    pub fn has_more(&self) -> bool {
        self.records.limit() > 0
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
