//! An OpenAI-compatible server.
//!
//! A request comes over one of the `connections` and passes the `guard`. One of the `routes` reads its `body`, in a
//! dialect of `openai`. A `worker` thread pulls its reply from a session of its own, and the SDK batches the sessions
//! and shares their prefixes.

mod activity;
mod body;
mod connections;
mod dashboard;
mod error;
mod guard;
mod json;
mod openai;
mod recording;
mod routes;
mod store;
mod worker;

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use clap::value_parser;
use phobos_nn::{GenerateOptions, LoadOptions, Model, ModelInfo};
use tokio::net::TcpListener;
use tokio::sync::{Notify, Semaphore};

use self::activity::Activity;
use self::body::Bodies;
use self::connections::Connections;
use self::dashboard::Dashboard;
use self::guard::Guard;
use self::recording::Recording;
use self::store::Store;
use super::run::Sampling;
use crate::options::{self, Loading, With};

/// Agents need more than the SDK's default context, but it must not crowd the weights off a small card.
const CONTEXTS: [usize; 3] = [32_768, 16_384, 8192];
const MAX_KV_BYTES: u64 = 2 << 30;
/// Of the device's memory that is free after the weights. The rest is for passes, and for other programs.
const CACHE_SHARE: f32 = 0.5;
/// Requests of a batch start and end together, and on one thread each would wait for the others.
const HTTP_THREADS: usize = 4;

#[derive(clap::Args)]
pub struct Serve {
    /// The address and port. Port 0 takes any that is free
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// The model's name in answers [default: its file's]. Requests may give any
    #[arg(long)]
    name: Option<String>,
    /// The most requests that run at once
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = value_parser!(u16).range(1..=1024))]
    parallel: u16,
    /// The most that wait beyond those; more get 429
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = value_parser!(u16).range(..=4096))]
    queue: u16,
    /// How many full contexts the KV cache holds; all requests share it [default: what half of the free memory
    /// holds, from 1 to --parallel]
    #[arg(long, value_name = "N")]
    sequences: Option<usize>,
    /// Whether the model thinks, where a request does not say [default: as its template says]
    #[arg(long, value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    thinking: Option<bool>,
    /// The longest that a stream stays silent
    #[arg(long, value_name = "MS", default_value_t = 5000, value_parser = value_parser!(u32).range(1..))]
    keep_alive: u32,
    /// Close a connection that takes this long to send a request's headers, or to take any of an answer. A body
    /// may take twice as long
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
    /// When asked to stop, wait this long for the requests that have come
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    drain: u32,
    /// The memory for recent responses, to which later requests may refer; 0 keeps none
    #[arg(long, value_name = "SIZE", default_value = "256MiB")]
    store: ByteSize,
    /// Write every request, prompts included, to this new file, for benches/replay.py to replay
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// Write plain logs even to a terminal
    #[arg(long)]
    no_dashboard: bool,
    #[command(flatten)]
    guard: Guard,
    #[command(flatten)]
    loading: Loading,
    #[command(flatten)]
    sampling: Sampling,
}

/// What all requests share.
struct Server {
    model: Model,
    name: String,
    defaults: GenerateOptions,
    seed: Option<u64>,
    keep_alive: Duration,
    /// A place for each request that runs or waits, and a turn for each that runs.
    places: Arc<Semaphore>,
    turns: Semaphore,
    bodies: Bodies,
    store: Store,
    activity: Activity,
    recording: Option<Recording>,
    /// Told when the user quits the dashboard.
    quit: Notify,
}

impl Serve {
    pub fn run(mut self) -> Result<()> {
        limit_malloc_arenas();
        let most = usize::from(self.parallel + self.queue);
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(HTTP_THREADS)
            .max_blocking_threads(most)
            .enable_all()
            .build()?;
        // These come before the load, which takes long.
        let listener = runtime.block_on(TcpListener::bind(self.listen));
        let listener = listener.with_context(|| format!("cannot listen on {}", self.listen))?;
        let address = listener.local_addr()?;
        self.guard.prepare(address)?;
        let path = self.loading.locate()?;
        let recording = self.record.as_deref().map(Recording::create).transpose()?;

        let options = self.loading.options()?.share_prefixes(true);
        let context = self.loading.sizing.ctx.map_or_else(|| default_context(&path, &options), Ok)?;
        let options = match self.sequences {
            Some(sequences) => options.sequences(sequences),
            None => options.sequences(self.parallel.into()).cache_share(CACHE_SHARE),
        };
        let model = options::load(&path, options.context(context))?;
        let [timeout, drain] = [self.timeout, self.drain].map(|seconds| Duration::from_secs(seconds.into()));
        let server = Arc::new(Server {
            name: self.name.unwrap_or_else(|| self.loading.model_name()),
            defaults: self.sampling.options().with(self.thinking, GenerateOptions::thinking),
            seed: self.sampling.seed,
            keep_alive: Duration::from_millis(self.keep_alive.into()),
            places: Arc::new(Semaphore::new(most)),
            turns: Semaphore::new(self.parallel.into()),
            bodies: Bodies::new(2 * timeout),
            store: Store::new(self.store.as_u64() as usize),
            activity: Activity::new(),
            recording,
            quit: Notify::new(),
            model,
        });

        let connections = Connections::new(self.guard.protect(routes::router(server.clone())), timeout);
        let stop = runtime.block_on(async { stop_signals() })?;
        let has_dashboard = !self.no_dashboard && std::io::stdout().is_terminal();
        let _dashboard = has_dashboard.then(|| Dashboard::show(server.clone(), address)).transpose()?;
        let device = &server.model.device().description;
        note!("serving {} with a context of {context} on {device} at http://{address}/v1", server.name);
        runtime.block_on(serve(listener, &connections, &server, drain, stop));
        // Dropping the requests that are left cancels their work.
        drop(runtime);
        Ok(())
    }
}

fn default_context(path: &Path, options: &LoadOptions) -> Result<usize> {
    let mut context = 0;
    for choice in CONTEXTS {
        let info = ModelInfo::read(path, &options.clone().sequences(1).context(choice))?;
        context = choice.min(info.trained_context);
        if info.kv_cache_bytes <= MAX_KV_BYTES {
            break;
        }
    }
    Ok(context)
}

/// glibc reserves 64 MiB of address space for each thread's arena, up to eight arenas a core. Under `ulimit -v`,
/// those of the workers would leave none for anything else.
fn limit_malloc_arenas() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: the first call writes to `limit` alone, and the second takes no pointer.
        unsafe {
            if libc::getrlimit(libc::RLIMIT_AS, &mut limit) == 0 && limit.rlim_cur != libc::RLIM_INFINITY {
                libc::mallopt(libc::M_ARENA_MAX, 8);
            }
        }
    }
}

/// The first request to stop drains for at most `drain`, and the second does not wait.
async fn serve(
    listener: TcpListener,
    connections: &Connections,
    server: &Server,
    drain: Duration,
    mut signal: impl AsyncFnMut(),
) {
    let mut asked_to_stop = async || {
        tokio::select! {
            () = signal() => {}
            () = server.quit.notified() => {}
        }
    };
    tokio::select! {
        () = connections.accept(listener) => {}
        () = asked_to_stop() => {}
    }
    let seconds = drain.as_secs();
    note!("finishing the requests that have come, for up to {seconds} s; ask again to stop at once");
    tokio::select! {
        () = connections.drain() => {}
        () = tokio::time::sleep(drain) => log::warn!("the requests that are left after {seconds} s are cut off"),
        () = asked_to_stop() => {}
    }
}

/// Returns what waits for the next of them.
fn stop_signals() -> std::io::Result<impl AsyncFnMut()> {
    #[cfg(unix)]
    let (mut first, mut second) = {
        use tokio::signal::unix::{SignalKind, signal};
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)
    };
    #[cfg(windows)]
    let (mut first, mut second) = (tokio::signal::windows::ctrl_c()?, tokio::signal::windows::ctrl_break()?);
    Ok(async move || {
        tokio::select! {
            _ = first.recv() => {}
            _ = second.recv() => {}
        }
    })
}
