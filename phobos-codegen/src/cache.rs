//! Compiled kernels on disk: a folder for each chip, and a file for each kernel.
//!
//! An entry is a line with the format's version and a checksum of the rest, a line with the contract as
//! JSON, and the PTX. The first two are PTX comments, so that `ptxas` takes the file as it is.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::{env, fs};

use phobos_ir::device::Code;
use phobos_ir::{Chip, Contract};
use sha2::{Digest, Sha256};

const HEADER: &str = "// phobos kernel, format 1, sha256 ";
const FOLDER_NAME: &str = "kernel-cache";

/// Names one kernel, as this compiler builds it for one chip.
pub(crate) struct Key {
    chip: Chip,
    pub hash: String,
}

impl Key {
    pub fn new(identity: &str, chip: Chip) -> Self {
        let epoch = phobos_ir::env::KERNEL_CACHE_EPOCH.parse::<String>().filter(|epoch| !epoch.is_empty());
        let compiler = epoch.as_deref().unwrap_or(env!("COMPILER_FINGERPRINT"));
        let mut hash = checksum(&format!("{compiler}\0{chip}\0{identity}"));
        hash.truncate(32);
        Self { chip, hash }
    }

    fn path(&self, folder: &Path) -> PathBuf {
        folder.join(self.chip.name()).join(format!("{}.ptx", self.hash))
    }
}

/// The default holds nothing.
#[derive(Debug, Default)]
pub(crate) struct Cache {
    /// Searched first, and never written.
    shipped: Option<PathBuf>,
    writable: Option<PathBuf>,
    warning: Warning,
}

/// A folder that cannot be written is reported once, not for every kernel.
#[derive(Debug)]
struct Warning(Once);

impl Default for Warning {
    fn default() -> Self {
        Self(Once::new())
    }
}

impl Cache {
    /// An empty path turns caching off.
    pub fn at(folder: PathBuf) -> Self {
        Self { writable: (!folder.as_os_str().is_empty()).then_some(folder), ..Self::default() }
    }

    pub fn from_environment() -> Self {
        phobos_ir::env::KERNEL_CACHE_DIR.path().map(Self::at).unwrap_or_else(|| Self {
            shipped: env::current_exe().ok().map(|binary| binary.with_file_name(FOLDER_NAME)),
            writable: env::home_dir().map(|home| home.join(".phobos").join(FOLDER_NAME)),
            ..Self::default()
        })
    }

    pub fn find(&self, key: &Key) -> Option<Code> {
        self.shipped.iter().chain(&self.writable).find_map(|folder| {
            let path = key.path(folder);
            let code = decode(&fs::read(&path).ok()?);
            if code.is_none() {
                log::warn!("ignoring the damaged cache entry {}", path.display());
            }
            code
        })
    }

    /// A failure costs only a later compile, so it is a warning.
    pub fn store(&self, key: &Key, contract: &Contract, ptx: &str) {
        let Some(folder) = &self.writable else { return };
        let write = || {
            let body = format!("// {}\n{ptx}", serde_json::to_string(contract)?);
            write_atomically(&key.path(folder), &format!("{HEADER}{}\n{body}", checksum(&body)))
        };
        if let Err(error) = write() {
            self.warning.0.call_once(|| log::warn!("cannot cache kernels in {}: {error}", folder.display()));
        }
    }
}

fn decode(entry: &[u8]) -> Option<Code> {
    let (sum, body) = str::from_utf8(entry).ok()?.strip_prefix(HEADER)?.split_once('\n')?;
    let (contract, ptx) = body.strip_prefix("// ").filter(|_| sum == checksum(body))?.split_once('\n')?;
    Some(Code::Ptx { text: ptx.to_owned(), contract: serde_json::from_str(contract).ok()? })
}

fn checksum(text: &str) -> String {
    format!("{:x}", Sha256::digest(text))
}

pub(crate) fn write_atomically(path: &Path, text: &str) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    // tempfile's own files are private to their owner, and a cache may be shipped to other users.
    let mut file = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
    file.write_all(text.as_bytes())?;
    file.persist(path)?;
    Ok(())
}
