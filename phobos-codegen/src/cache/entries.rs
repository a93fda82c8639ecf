//! Lists what Phobos has put in a cache folder, and nothing else that is there.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use phobos_ir::Chip;

use super::{Cache, HASH_DIGITS, KERNEL, SIGNATURE, UNFINISHED, WINNER, header_start, open};
use crate::Error;

/// A file that has been unfinished for this long has lost its writer.
const ABANDONED: Duration = Duration::from_secs(3600);

/// A file of the cache. Removing it is safe at any time, even while other processes use the cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CacheEntry {
    /// The file.
    pub path: PathBuf,
    /// The chip whose folder it is in.
    pub chip: Chip,
    /// The kernel's name, if the entry still tells it.
    pub kernel: Option<String>,
    /// It holds a tuner's winner, and not a compiled kernel.
    pub is_winner: bool,
    /// Whether this compiler can use it.
    pub state: EntryState,
    /// The file's size.
    pub bytes: u64,
    /// When the file was written.
    pub written: SystemTime,
}

/// Whether a [`CacheEntry`] can be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EntryState {
    /// It is sound, and this compiler's.
    Current,
    /// Another version of the compiler made it.
    Stale,
    /// It is cut off or altered.
    Damaged,
}

impl Cache {
    pub fn entries(&self) -> Result<Vec<CacheEntry>, Error> {
        let mut entries = Vec::new();
        let Some(folder) = &self.writable else { return Ok(entries) };
        for chip in Chip::all() {
            let folder = folder.join(chip.name());
            let list = || fs::read_dir(&folder)?.map(|file| Ok(file?.path())).collect::<io::Result<Vec<_>>>();
            for path in unless_missing(&folder, list())? {
                entries.extend(unless_missing(&path, examine(&path, chip))?);
            }
        }
        Ok(entries)
    }
}

/// Another process may remove a file at any moment.
fn unless_missing<T: Default>(path: &Path, result: io::Result<T>) -> Result<T, Error> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        result => result.map_err(|error| Error::file(path, error)),
    }
}

/// A file is ours if both its name and its first bytes say so.
fn examine(path: &Path, chip: Chip) -> io::Result<Option<CacheEntry>> {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let (hash, extension) = name.split_once('.').unwrap_or_default();
    let is_finished = hash.len() == HASH_DIGITS
        && hash.bytes().all(|digit| digit.is_ascii_hexdigit())
        && [KERNEL, WINNER].contains(&extension);
    let metadata = fs::symlink_metadata(path)?;
    let written = metadata.modified()?;
    let is_abandoned = name.starts_with(UNFINISHED) && written.elapsed().is_ok_and(|age| age > ABANDONED);
    if !metadata.is_file() || !(is_finished || is_abandoned) {
        return Ok(None);
    }
    let contents = fs::read(path)?;
    // An entry that a crash cut short agrees as far as it goes.
    let starts_like = |start: &str| contents.iter().zip(start.as_bytes()).all(|(a, b)| a == b);
    let state = match open(hash, &contents) {
        Some(_) => EntryState::Current,
        None if is_abandoned || starts_like(&header_start()) => EntryState::Damaged,
        None if starts_like(SIGNATURE) => EntryState::Stale,
        None => return Ok(None),
    };
    let kernel = String::from_utf8_lossy(&contents).lines().nth(1).and_then(|line| {
        let fields: serde_json::Value = serde_json::from_str(line.trim_start_matches("// ")).ok()?;
        fields["name"].as_str().map(String::from)
    });
    let (path, is_winner, bytes) = (path.into(), extension == WINNER, metadata.len());
    Ok(Some(CacheEntry { path, chip, kernel, is_winner, state, bytes, written }))
}
