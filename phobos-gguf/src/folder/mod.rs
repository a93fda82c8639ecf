//! Presents a Hugging Face folder as the GGUF that llama.cpp's converter would make of it.

mod config;
mod vocabulary;
mod weights;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::bytes::Bytes;
use crate::model_file::Metadata;
use crate::{Error, ModelFile, Result};

/// The limit on each JSON or template file. The largest vocabularies take about 35 MB.
const MAX_TEXT_BYTES: usize = 1 << 28;

pub(crate) fn open(path: &Path) -> Result<ModelFile> {
    let folder = Folder(path);
    let config = config::Config::read(&folder)?;
    let mut metadata = Metadata::new();
    config.describe(&folder, &mut metadata);
    vocabulary::describe(&folder, &config, &mut metadata)?;
    let mut tensors = weights::read(&folder, &config)?;
    tensors.extend(config.rope_divisors(&folder)?);
    ModelFile::new(path, metadata, tensors)
}

struct Folder<'a>(&'a Path);

impl Folder<'_> {
    fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// A text file that may be absent, without its byte-order mark.
    fn text(&self, name: &str) -> Result<Option<String>> {
        let path = self.path(name);
        let bytes = match Bytes::map(&path) {
            Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            result => result?,
        };
        if bytes.len() > MAX_TEXT_BYTES {
            return Err(Error::invalid(
                &path,
                format!("the file is over the limit of {MAX_TEXT_BYTES} bytes"),
            ));
        }
        let text =
            str::from_utf8(&bytes).map_err(|cause| Error::invalid(&path, format!("not UTF-8: {cause}")))?;
        Ok(Some(text.trim_start_matches('\u{FEFF}').into()))
    }

    fn optional_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text: String| {
            serde_json::from_str(&text).map_err(|cause| {
                let kind = if cause.is_data() { "" } else { "not valid JSON: " };
                Error::invalid(&self.path(name), format!("{kind}{cause}"))
            })
        };
        self.text(name)?.map(parse).transpose()
    }

    fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.optional_json(name)?.ok_or_else(|| {
            Error::invalid(
                self.0,
                format!("the folder has no {name} (for a GGUF model, name the file itself)"),
            )
        })
    }
}
