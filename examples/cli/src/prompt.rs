//! A prompt from standard input, a file and an argument, in that order.

use std::io::{self, BufRead, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::files;

/// How long standard input may stay silent before the user is told.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Prompt {
    /// What to answer, after any piped text. Without it or -f, chat: each line of standard input is a turn
    prompt: Option<String>,
    /// Read the prompt, or its first part, from a file; - is standard input
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Add no piped text to the prompt
    #[arg(long)]
    no_stdin: bool,
}

impl Prompt {
    /// `None` asks for a chat. The parts of a `raw` prompt are joined as they are, and others by an empty line.
    pub fn read(&self, raw: bool) -> Result<Option<String>> {
        if self.prompt.is_none() && self.file.is_none() {
            return Ok(None);
        }
        let is_stdin = |path: &Path| {
            ["-", "/dev/stdin", "/dev/fd/0"].iter().any(|name| path == *name)
                || files::is_same("/dev/stdin".as_ref(), path)
        };
        let file = self.file.as_deref().filter(|path| !is_stdin(path));
        let asks_for_stdin = self.file.is_some() && file.is_none();

        let mut parts = Vec::new();
        if !asks_for_stdin && !self.no_stdin && is_piped()? {
            parts.push(files::read_prompt(None)?);
        }
        if self.file.is_some() {
            let text = files::read_prompt(file)?;
            ensure!(!text.is_empty(), "{}: there is no text", files::name(file));
            parts.push(text);
        }
        if !raw {
            // The newline that ends a file is no part of a message.
            parts.iter_mut().for_each(|part| part.truncate(part.trim_end().len()));
        }
        parts.extend(self.prompt.clone());
        parts.retain(|part| !part.is_empty());
        Ok(Some(parts.join(if raw { "" } else { "\n\n" })))
    }
}

/// Waits until standard input has text or has ended. A pipeline may be slow, and is waited for. But a program
/// that starts this one often leaves it a pipe, and never writes to it or closes it.
fn is_piped() -> Result<bool> {
    if io::stdin().is_terminal() {
        return Ok(false);
    }
    let (sender, has_text) = mpsc::channel();
    let wait = move || sender.send(io::stdin().lock().fill_buf().map(|text| !text.is_empty()));
    std::thread::Builder::new().spawn(wait)?;
    match has_text.recv_timeout(PATIENCE) {
        Err(RecvTimeoutError::Timeout) if is_held_by_caller() => {
            note!(
                "standard input is open but silent, so it is left out; `-f -` waits, and --no-stdin does not"
            );
            Ok(false)
        }
        Err(RecvTimeoutError::Timeout) => {
            note!("waiting for text on standard input; --no-stdin leaves it out");
            has_text.recv()?.context("standard input")
        }
        received => received?.context("standard input"),
    }
}

/// Whether standard input is a socket, or a pipe whose other end an ancestor of this process holds. A shell
/// holds no end of a pipeline.
#[cfg(target_os = "linux")]
fn is_held_by_caller() -> bool {
    use std::fs;
    use std::os::unix::fs::{FileTypeExt, MetadataExt};
    const STDIN: &str = "/proc/self/fd/0";
    let (Ok(metadata), Ok(pipe)) = (fs::metadata(STDIN), fs::read_link(STDIN)) else { return false };
    let parent = |process: &u32| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
    };
    let ancestors = std::iter::successors(Some(std::os::unix::process::parent_id()), parent);
    let mut descriptors =
        ancestors.flat_map(|process| fs::read_dir(format!("/proc/{process}/fd"))).flatten().flatten();
    // The link of a descriptor is writable if the descriptor is.
    let writes_to_pipe = |link: fs::DirEntry| {
        link.path().read_link().is_ok_and(|target| target == pipe)
            && link.metadata().is_ok_and(|link| link.mode() & 0o200 != 0)
    };
    metadata.file_type().is_socket() || descriptors.any(writes_to_pipe)
}

#[cfg(not(target_os = "linux"))]
fn is_held_by_caller() -> bool {
    false
}
