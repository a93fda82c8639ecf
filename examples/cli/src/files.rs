//! The commands' input and output files. Every error names its file.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

/// The limit on a prompt or a file to tokenize.
pub const MAX_TEXT_BYTES: u64 = 1 << 28;

/// The bytes of a text file or else of standard input, without a byte-order mark.
pub fn read_text(path: Option<&Path>) -> Result<Vec<u8>> {
    let read = || {
        let source: Box<dyn Read> = match path {
            Some(path) => Box::new(File::open(path)?),
            None => Box::new(io::stdin()),
        };
        let mut text = Vec::new();
        source.take(MAX_TEXT_BYTES + 1).read_to_end(&mut text)?;
        ensure!(text.len() as u64 <= MAX_TEXT_BYTES, "the text is over the limit of {MAX_TEXT_BYTES} bytes");
        ensure!(
            !matches!(text[..], [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..]),
            "the text is UTF-16: save it as UTF-8"
        );
        Ok(text.strip_prefix("\u{FEFF}".as_bytes()).map(<[u8]>::to_vec).unwrap_or(text))
    };
    read().with_context(|| path.map_or("standard input".into(), |path| path.display().to_string()))
}

/// A prompt from a file, with the same line ends whichever editor saved it.
pub fn read_prompt(path: &Path) -> Result<String> {
    let text = String::from_utf8(read_text(Some(path))?)
        .with_context(|| format!("{}: not UTF-8", path.display()))?;
    ensure!(!text.is_empty(), "{}: the file is empty", path.display());
    Ok(text.replace("\r\n", "\n"))
}

/// Hands the tensors of a safetensors file to `take`.
pub fn read_tensors<T>(path: &Path, take: impl FnOnce(&SafeTensors<'_>) -> Result<T>) -> Result<T> {
    let read = || take(&SafeTensors::deserialize(&fs::read(path)?).context("not a whole safetensors file")?);
    read().with_context(|| path.display().to_string())
}

pub fn write_tensors(path: &Path, tensors: Vec<(&str, TensorView<'_>)>) -> Result<()> {
    write(path, &safetensors::serialize(tensors, None)?)
}

/// Replaces the file atomically. A device or a pipe, such as `/dev/stdout`, is written to instead.
pub fn write(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || -> io::Result<()> {
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            return fs::write(path, contents);
        }
        // A symbolic link stays one.
        let path = path.canonicalize().unwrap_or(path.into());
        let folder = path.parent().unwrap_or(&path);
        let mut file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
        file.write_all(contents)?;
        file.as_file().sync_all()?;
        file.persist(&path)?;
        Ok(())
    };
    write().with_context(|| path.display().to_string())
}
