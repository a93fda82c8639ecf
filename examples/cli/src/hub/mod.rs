//! Turns a Hugging Face name into a local path, downloading the model the first time.
//!
//! Each commit of a repository gets a folder of its own, `OWNER/NAME@COMMIT`, so that a resumed download never
//! mixes two versions. When all files are there, `OWNER/NAME@QUANT.ref` records what to open, and from then
//! on no network is needed.

mod client;
mod download;
mod environment;
mod retry;
mod selection;

use std::fmt;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use phobos_gguf::{ModelFile, Value, peek_value};

use crate::files;
use client::Client;
use download::Download;
pub use selection::is_read;

/// What a model is fetched for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// To read its metadata, which any architecture allows.
    Read,
    /// To run it, so one that cannot run is refused before its weights are fetched.
    Run,
    /// The same, and a damaged copy is fetched again.
    Pull,
}

/// `owner/name`, or `owner/name:QUANT` for one of a repository's GGUF files.
pub struct Name<'a> {
    owner: &'a str,
    repository: &'a str,
    quant: Option<&'a str>,
}

impl<'a> Name<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (text, quant) = text.split_once(':').map_or((text, None), |(text, quant)| (text, Some(quant)));
        let (owner, repository) = text.split_once('/')?;
        let is_word = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric())
                && word.chars().all(|char| char.is_ascii_alphanumeric() || "-_.".contains(char))
        };
        [owner, repository].into_iter().chain(quant).all(is_word).then_some(Self { owner, repository, quant })
    }

    /// The path of the model under `models`, downloaded if it is not there yet.
    pub fn fetch(&self, models: &Path, purpose: Purpose) -> Result<PathBuf> {
        let owner_folder = models.join(self.owner);
        let variant = self.quant.unwrap_or("default").to_ascii_lowercase();
        let record = owner_folder.join(format!("{}@{variant}.ref", self.repository));
        let recorded = fs::read_to_string(&record).ok().map(|entry| owner_folder.join(entry));
        let is_damaged = |path: &Path| {
            matches!(
                ModelFile::open(path),
                Err(phobos_gguf::Error::Invalid { .. } | phobos_gguf::Error::Io { .. })
            )
        };
        if let Some(path) =
            recorded.filter(|path| path.exists() && !(purpose == Purpose::Pull && is_damaged(path)))
        {
            return Ok(path);
        }

        let client = Client::new(&format!("{}/{}", self.owner, self.repository))?;
        let listing = client.list()?;
        let selection = selection::select(&listing.files, self.quant)?;
        let mut entry = format!("{}@{:.12}", self.repository, listing.commit);
        let folder = owner_folder.join(&entry);
        let _lock = lock(&folder).with_context(|| folder.display().to_string())?;
        let check_head = if purpose == Purpose::Read { |_: &[u8]| Ok(()) } else { check_architecture };
        let mut is_checked = false;
        for file in &selection.files {
            // The settings and the vocabulary come first, and are read before the weights are missed.
            if selection::is_weights(&file.name)
                && !std::mem::replace(&mut is_checked, true)
                && let Err(error @ phobos_gguf::Error::Unsupported { .. }) = ModelFile::open(&folder)
            {
                return Err(error.into());
            }
            let download = Download { client: &client, commit: &listing.commit, file, check_head };
            download.save(&folder.join(&file.name)).with_context(|| file.name.clone())?;
        }
        if selection.is_gguf {
            entry = format!("{entry}/{}", selection.files[0].name);
        }
        files::write(&record, entry.as_bytes())?;
        Ok(owner_folder.join(entry))
    }
}

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.repository)?;
        self.quant.map_or(Ok(()), |quant| write!(f, ":{quant}"))
    }
}

fn check_architecture(head: &[u8]) -> Result<()> {
    if let Some(Value::String(name)) = peek_value(head, "general.architecture")
        && !phobos_nn::architectures().any(|known| known == name)
    {
        let supported = Vec::from_iter(phobos_nn::architectures()).join(", ");
        bail!("the architecture `{}` is not supported (supported: {supported})", name.escape_debug());
    }
    Ok(())
}

/// Creates `folder`, and keeps other processes from downloading into it until the result is dropped.
fn lock(folder: &Path) -> std::io::Result<File> {
    fs::create_dir_all(folder)?;
    let lock = File::create(folder.join(".lock"))?;
    if lock.try_lock().is_err() {
        note!("waiting for another download into {}", folder.display());
        lock.lock()?;
    }
    Ok(lock)
}
