//! Fetching one file: into `PATH.part`, from wherever an earlier try got to, and renamed once it is whole.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use ureq::http::StatusCode;

use super::client::{Client, RemoteFile};
use super::retry::{Failure, Retries};
use crate::terminal::{Progress, Unit};

/// How much of a file's start is checked before the rest is fetched.
const HEAD_BYTES: u64 = 1 << 18;

pub struct Download<'a> {
    pub client: &'a Client,
    pub commit: &'a str,
    pub file: &'a RemoteFile,
    /// May refuse the file by its first bytes.
    pub check_head: fn(&[u8]) -> Result<()>,
}

impl Download<'_> {
    pub fn save(&self, path: &Path) -> Result<()> {
        if path.metadata().is_ok_and(|kept| self.file.size().is_none_or(|size| size == kept.len())) {
            return (self.check_head)(&head(&mut File::open(path)?)?);
        }
        let partial_path = path.with_added_extension("part");
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let mut partial =
            File::options().read(true).write(true).create(true).truncate(false).open(&partial_path)?;
        let mut progress = Progress::new(format!("downloading {}", self.file.name), Unit::Bytes);
        loop {
            let is_resumed = partial.metadata()?.len() > 0;
            self.complete(&mut partial, &mut progress)?;
            let Some(expected) = self.file.sha256() else { break };
            if sha256(&mut partial)?.eq_ignore_ascii_case(expected) {
                break;
            }
            partial.set_len(0)?;
            ensure!(is_resumed, "the download does not match its checksum, and was discarded");
            note!("{}: what an earlier run left is damaged, so the download starts again", self.file.name);
        }
        partial.sync_all()?;
        Ok(fs::rename(&partial_path, path)?)
    }

    fn complete(&self, partial: &mut File, progress: &mut Progress) -> Result<()> {
        let (mut furthest, mut retries) = (0, Retries::default());
        while let Err(failure) = self.resume(partial, progress) {
            let len = partial.metadata()?.len();
            if len > furthest {
                (furthest, retries) = (len, Retries::default());
            }
            retries.wait(failure)?;
        }
        Ok(())
    }

    fn resume(&self, partial: &mut File, progress: &mut Progress) -> Result<(), Failure> {
        let broken = |cause: String| Err(Failure::Broken(anyhow!(cause)));
        let listed = self.file.size();
        if listed.is_some_and(|size| partial.metadata().is_ok_and(|partial| partial.len() > size)) {
            partial.set_len(0)?;
        }
        // The last byte is asked for again, since an empty range would be an error.
        let wanted = partial.metadata()?.len().saturating_sub(1);
        let response = self.client.fetch(self.commit, self.file, wanted)?;
        let header = |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok());
        let is_range = response.status() == StatusCode::PARTIAL_CONTENT;
        let is_elsewhere =
            header("content-range").is_some_and(|range| !range.contains(&format!(" {wanted}-")));
        if response.status() == StatusCode::RANGE_NOT_SATISFIABLE || is_range && is_elsewhere {
            partial.set_len(0)?;
            return broken(format!("the server cannot go on from byte {wanted}"));
        }
        let mut done = if is_range { wanted } else { 0 };
        let announced = response.body().content_length().map(|rest| done.saturating_add(rest));
        let mut body = response.into_body().into_reader();

        // What has been fetched stays, until the response is known to be the file.
        let mut buffer = Vec::new();
        let mut read = |buffer: &mut Vec<u8>| {
            buffer.clear();
            body.by_ref().take(HEAD_BYTES).read_to_end(buffer).map_err(|error| Failure::Broken(error.into()))
        };
        let mut outcome = read(&mut buffer);
        if !is_range && is_web_page(&buffer) {
            return broken("the server sent a web page in place of the file".into());
        }
        if let Some((announced, listed)) = announced.zip(listed).filter(|(a, b)| !is_range && a != b) {
            return broken(format!("the server sends {announced} bytes, but lists {listed}"));
        }
        partial.set_len(done)?;

        let mut is_checked = false;
        loop {
            partial.seek(io::SeekFrom::End(0))?;
            partial.write_all(&buffer)?;
            done += buffer.len() as u64;
            progress.set(done, listed.or(announced));
            if !std::mem::replace(&mut is_checked, true) {
                (self.check_head)(&head(partial)?).map_err(Failure::Final)?;
            }
            if outcome? == 0 || listed.is_some_and(|size| done > size) {
                break;
            }
            outcome = read(&mut buffer);
        }
        match listed {
            Some(size) if done != size => broken(format!("the server sent {done} bytes, but lists {size}")),
            _ => Ok(()),
        }
    }
}

fn head(file: &mut File) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    file.rewind()?;
    file.take(HEAD_BYTES).read_to_end(&mut head).map(|_| head)
}

/// A proxy, or a network that wants a login, answers with a page of its own and a status of 200.
fn is_web_page(body: &[u8]) -> bool {
    let text = body.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(body).trim_ascii_start();
    let starts_with =
        |tag: &&str| text.get(..tag.len()).is_some_and(|start| start.eq_ignore_ascii_case(tag.as_bytes()));
    ["<!doctype html", "<html"].iter().any(starts_with)
}

fn sha256(file: &mut File) -> io::Result<String> {
    file.rewind()?;
    let mut digest = ring::digest::Context::new(&ring::digest::SHA256);
    let mut buffer = vec![0; 1 << 18];
    while let len @ 1.. = file.read(&mut buffer)? {
        digest.update(&buffer[..len]);
    }
    Ok(digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
