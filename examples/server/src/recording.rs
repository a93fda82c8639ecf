//! Requests as JSON lines, for `benches/replay.py` to replay.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::json::{self, Extended};
use super::worker::Tokens;

const VERSION: u32 = 1;

pub struct Recording {
    path: PathBuf,
    /// `None` after a write has failed, so that a torn line can only be the last.
    file: Mutex<Option<File>>,
}

impl Recording {
    pub fn create(path: &Path) -> Result<Recording> {
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let file = options.write(true).create_new(true).open(path);
        let file = file.with_context(|| format!("cannot create the recording {}", path.display()))?;
        let recording = Recording { path: path.into(), file: Mutex::new(Some(file)) };
        recording.write(json!({"format": "phobos-recording", "version": VERSION}));
        Ok(recording)
    }

    pub fn add(&self, route: &str, body: &RawValue, tokens: Tokens) {
        let Tokens { prompt, generated, .. } = tokens;
        let counts = json!({"path": route, "prompt_tokens": prompt, "completion_tokens": generated});
        self.write(Extended(counts, "body", body));
    }

    fn write(&self, line: impl Serialize) {
        let line = json::text(line) + "\n";
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(Err(error)) = file.as_mut().map(|file| file.write_all(line.as_bytes())) {
            log::warn!("the recording {} ends here: {error}", self.path.display());
            *file = None;
        }
    }
}
