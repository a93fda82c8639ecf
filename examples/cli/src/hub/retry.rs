//! When a failed request is made again. The counts and waits are those of `huggingface_hub`.

use std::io;
use std::time::Duration;

use anyhow::{Error, Result};
use ureq::http::HeaderMap;

/// Failures in a row after which nothing more is tried.
const MAX_RETRIES: u32 = 5;
const MAX_BACKOFF_SECONDS: u64 = 8;
/// The Hub counts requests in windows of five minutes.
const MAX_WAIT_SECONDS: u64 = 600;

/// Why an attempt stopped, and whether another may do better.
pub enum Failure {
    /// The connection failed, or brought something else than the file.
    Broken(Error),
    /// The server cannot answer now, and may have said for how many seconds.
    Busy(Error, Option<u64>),
    Final(Error),
}

impl From<io::Error> for Failure {
    fn from(local: io::Error) -> Self {
        Self::Final(local.into())
    }
}

/// Counts failures in a row.
#[derive(Default)]
pub struct Retries(u32);

impl Retries {
    /// Sleeps until the next attempt, or fails if there is to be none.
    pub fn wait(&mut self, failure: Failure) -> Result<()> {
        let (error, seconds) = match failure {
            Failure::Broken(error) => (error, 1),
            Failure::Busy(error, asked) => (error, asked.unwrap_or(MAX_BACKOFF_SECONDS.min(1 << self.0))),
            Failure::Final(error) => return Err(error),
        };
        self.0 += 1;
        if seconds > MAX_WAIT_SECONDS {
            return Err(error.context(format!("stopped, and will resume when run again in {seconds} s")));
        }
        if self.0 > MAX_RETRIES {
            return Err(error.context("stopped, and will resume when run again"));
        }
        note!("{error:#}; trying again in {seconds} s");
        std::thread::sleep(Duration::from_secs(seconds));
        Ok(())
    }
}

/// The seconds that a response asks for, in `RateLimit: "api";r=0;t=55` or in `Retry-After: 55`.
pub fn asked_wait(headers: &HeaderMap) -> Option<u64> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let limit = |key: &str| -> Option<u64> {
        header("ratelimit")?.split([';', ',']).find_map(|field| field.trim().strip_prefix(key)?.parse().ok())
    };
    // The window's end is rounded down.
    let reset = limit("t=").filter(|_| limit("r=") == Some(0)).map(|seconds| seconds.saturating_add(1));
    reset.or_else(|| header("retry-after")?.trim().parse().ok())
}
