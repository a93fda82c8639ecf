//! What a program decides about its server. The defaults belong to the flags of `phobos serve`.

use std::net::SocketAddr;
use std::time::Duration;

use axum::http::HeaderValue;
use phobos_nn::GenerateOptions;

/// A server's settings.
pub struct Config {
    /// The address and port. Port 0 takes any that is free.
    pub listen: SocketAddr,
    /// Who may use it.
    pub access: Access,
    /// The model's name in answers.
    pub name: String,
    /// The options of a request that sets none.
    pub defaults: GenerateOptions,
    /// The seed of a request that gives none. Without it, each is random.
    pub seed: Option<u64>,
    /// The most requests that run at once, which is at least 1.
    pub parallel: u16,
    /// The most that wait beyond those. More get 429.
    pub queue: u16,
    /// The longest that a stream stays silent.
    pub keep_alive: Duration,
    /// How long a client may take to send a request's headers, or to take any of an answer. A body may take twice
    /// as long.
    pub timeout: Duration,
    /// How long the requests that have come may take, once the server is asked to stop.
    pub drain: Duration,
    /// The memory for recent responses, to which later requests may refer.
    pub store_bytes: usize,
    /// Whether a dashboard takes over the terminal.
    pub dashboard: bool,
}

impl Config {
    /// Running and waiting.
    pub(crate) fn max_requests(&self) -> usize {
        usize::from(self.parallel) + usize::from(self.queue)
    }
}

/// Who may use a server.
#[derive(Default)]
pub struct Access {
    /// Bearer tokens, one of which every route but `/health` requires. With none, no route does.
    pub api_keys: Vec<String>,
    /// The origins of the web pages that may use it, or `*` for all.
    pub origins: Vec<HeaderValue>,
    /// The values of `Host` that it answers to on loopback, besides loopback's own.
    pub hosts: Vec<String>,
}
