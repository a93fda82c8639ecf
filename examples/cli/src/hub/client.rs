//! The two requests that a download needs: list a repository, and fetch a file from some offset on.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Component, Path};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::terminal::{Progress, Unit};

const TIMEOUT: Duration = Duration::from_secs(60);
/// Attempts in a row that may bring nothing new before a download is given up.
const ATTEMPTS: u32 = 3;
const PATH_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

#[derive(Deserialize)]
pub struct Listing {
    #[serde(rename = "sha")]
    pub commit: String,
    #[serde(rename = "siblings")]
    pub files: Vec<RemoteFile>,
}

#[derive(Deserialize)]
pub struct RemoteFile {
    #[serde(rename = "rfilename")]
    pub name: String,
    lfs: Option<Checksum>,
}

#[derive(Deserialize)]
struct Checksum {
    sha256: String,
}

/// Why an attempt stopped, and whether another may do better.
enum Failure {
    Passing(anyhow::Error),
    Final(anyhow::Error),
}

impl From<io::Error> for Failure {
    fn from(local: io::Error) -> Self {
        Self::Final(local.into())
    }
}

pub struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    repository: String,
}

impl Client {
    pub fn new(repository: &str) -> Self {
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but aws-lc is a far larger build"
        )]
        let cryptography = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(cryptography.into());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("phobos/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Large files redirect to a storage host, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(TIMEOUT))
            .timeout_per_read(Some(TIMEOUT));
        let variable = |name| {
            std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        Self {
            agent: config.build().into(),
            endpoint: variable("HF_ENDPOINT")
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .into(),
            token: variable("HF_TOKEN"),
            repository: repository.into(),
        }
    }

    pub fn list(&self) -> Result<Listing> {
        let mut response = (self.get(&format!("api/models/{}/revision/main?blobs=true", self.repository), 0))
            .map_err(|(Failure::Passing(error) | Failure::Final(error))| error)?;
        let listing: Listing = serde_json::from_slice(&response.body_mut().read_to_vec()?)
            .with_context(|| format!("{} did not answer with a list of files", self.endpoint))?;
        // The commit and the names become local paths.
        let stays_inside =
            |name: &str| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(
            listing.commit.chars().all(|char| char.is_ascii_hexdigit()),
            "{:?} is no commit",
            listing.commit
        );
        if let Some(file) = listing.files.iter().find(|file| !stays_inside(&file.name)) {
            bail!("the file name {:?} leads outside the repository", file.name);
        }
        Ok(listing)
    }

    /// Downloads into `PATH.part`, from wherever an earlier try got to, and renames that once it is whole.
    pub fn download(&self, commit: &str, file: &RemoteFile, path: &Path) -> Result<()> {
        if path.exists() {
            return Ok(());
        }
        let source =
            format!("{}/resolve/{commit}/{}", self.repository, utf8_percent_encode(&file.name, PATH_ESCAPES));
        let partial_path = path.with_added_extension("part");
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let mut partial =
            File::options().read(true).write(true).create(true).truncate(false).open(&partial_path)?;
        let mut progress = Progress::new(format!("downloading {}", file.name), Unit::Bytes);
        let (mut furthest, mut failures) = (0, 0);
        while let Err(failure) = self.resume(&source, &mut partial, &mut progress) {
            let len = partial.metadata()?.len();
            failures = if len > furthest { 0 } else { failures + 1 };
            furthest = furthest.max(len);
            match failure {
                Failure::Passing(_) if failures < ATTEMPTS => {
                    std::thread::sleep(Duration::from_millis(500) * failures)
                }
                Failure::Passing(error) => {
                    return Err(error.context("stopped, and will resume when run again"));
                }
                Failure::Final(error) => return Err(error),
            }
        }
        if let Some(expected) = &file.lfs
            && !sha256(&mut partial)?.eq_ignore_ascii_case(&expected.sha256)
        {
            fs::remove_file(&partial_path)?;
            bail!("the download does not match its checksum, and was discarded");
        }
        partial.sync_all()?;
        Ok(fs::rename(&partial_path, path)?)
    }

    fn resume(&self, source: &str, partial: &mut File, progress: &mut Progress) -> Result<(), Failure> {
        // The last byte is asked for again, since an empty range would be an error.
        let wanted = partial.metadata()?.len().saturating_sub(1);
        let response = self.get(source, wanted)?;
        let mut done = if response.status() == StatusCode::PARTIAL_CONTENT { wanted } else { 0 };
        partial.set_len(done)?;
        partial.seek(io::SeekFrom::End(0))?;

        let total = response.body().content_length().map(|rest| done.saturating_add(rest));
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; 1 << 18];
        loop {
            progress.set(done, total);
            match body.read(&mut buffer).map_err(|error| Failure::Passing(error.into()))? {
                0 => return Ok(()),
                len => {
                    partial.write_all(&buffer[..len])?;
                    done += len as u64;
                }
            }
        }
    }

    fn get(&self, path: &str, offset: u64) -> Result<Response<Body>, Failure> {
        let mut request = self.agent.get(format!("{}/{path}", self.endpoint));
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if offset > 0 {
            request = request.header("Range", format!("bytes={offset}-"));
        }
        let response = request
            .call()
            .with_context(|| format!("cannot reach {}", self.endpoint))
            .map_err(Failure::Passing)?;
        let answer = format!("{} answered {}", self.endpoint, response.status());
        match response.status().as_u16() {
            200 | 206 => Ok(response),
            401 | 403 | 404 => Err(Failure::Final(anyhow!(
                "{answer}: check the name, and set HF_TOKEN for a private or gated model"
            ))),
            408 | 429 | 500.. => Err(Failure::Passing(anyhow!(answer))),
            _ => Err(Failure::Final(anyhow!(answer))),
        }
    }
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
