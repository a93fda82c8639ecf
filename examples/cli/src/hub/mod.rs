//! Turns a Hugging Face name into a local path, downloading the model the first time.
//!
//! Each commit of a repository gets a folder of its own, `OWNER/NAME@COMMIT`, so that a resumed download never
//! mixes two versions. When all files are there, `OWNER/NAME@QUANT.ref` records what to open, and from then
//! on no network is needed.

mod client;
mod selection;

use std::fmt;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::files;
use client::Client;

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
    pub fn fetch(&self, models: &Path) -> Result<PathBuf> {
        let owner_folder = models.join(self.owner);
        let variant = self.quant.unwrap_or("default").to_ascii_lowercase();
        let record = owner_folder.join(format!("{}@{variant}.ref", self.repository));
        let recorded = fs::read_to_string(&record).ok().map(|entry| owner_folder.join(entry));
        if let Some(path) = recorded.filter(|path| path.exists()) {
            return Ok(path);
        }

        let client = Client::new(&format!("{}/{}", self.owner, self.repository));
        let listing = client.list()?;
        let selection = selection::select(&listing.files, self.quant)?;
        let mut entry = format!("{}@{:.12}", self.repository, listing.commit);
        let folder = owner_folder.join(&entry);
        let _lock = lock(&folder).with_context(|| folder.display().to_string())?;
        for file in &selection.files {
            client
                .download(&listing.commit, file, &folder.join(&file.name))
                .with_context(|| file.name.clone())?;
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
