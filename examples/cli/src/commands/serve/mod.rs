//! An OpenAI-compatible server.
//!
//! A request passes the `guard`, and one of its `routes` reads it in a dialect of `openai`. A `worker` thread
//! pulls its reply from a session of its own, and the SDK batches the sessions and shares their prefixes.

mod activity;
mod dashboard;
mod error;
mod guard;
mod openai;
mod recording;
mod routes;
mod worker;

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::serve::ListenerExt;
use clap::builder::BoolishValueParser;
use clap::value_parser;
use phobos_nn::{GenerateOptions, LoadOptions, Model, ModelInfo};
use tokio::net::TcpListener;
use tokio::sync::{Notify, Semaphore};

use self::activity::Activity;
use self::dashboard::Dashboard;
use self::guard::Guard;
use self::recording::Recording;
use super::run::Sampling;
use crate::options::{self, Loading, With};

/// Agents need more than the SDK's default context, but it must not crowd the weights off a small card.
const CONTEXTS: [usize; 3] = [32_768, 16_384, 8192];
const MOST_KV_BYTES: u64 = 2 << 30;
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
    /// How many full contexts the KV cache holds; all requests share it
    #[arg(long, value_name = "N", default_value_t = 1)]
    sequences: usize,
    /// Whether the model thinks, where a request does not say [default: as its template says]
    #[arg(long, value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    thinking: Option<bool>,
    /// The longest that a stream stays silent
    #[arg(long, value_name = "MS", default_value_t = 5000, value_parser = value_parser!(u32).range(1..))]
    keep_alive: u32,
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
    activity: Activity,
    recording: Option<Recording>,
    /// Told when the user quits the dashboard.
    quit: Notify,
}

impl Serve {
    pub fn run(self) -> Result<()> {
        let most = usize::from(self.parallel + self.queue);
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(HTTP_THREADS)
            .max_blocking_threads(most)
            .enable_all()
            .build()?;
        // These come before the load, which takes long.
        let listener = runtime.block_on(TcpListener::bind(self.listen));
        let listener = listener.with_context(|| format!("cannot listen on {}", self.listen))?;
        let path = self.loading.locate()?;
        let recording = self.record.as_deref().map(Recording::create).transpose()?;

        let options = self.loading.options()?.sequences(self.sequences).share_prefixes(true);
        let context = self.loading.sizing.ctx.map_or_else(|| default_context(&path, &options), Ok)?;
        let model = options::load(&path, options.context(context))?;
        let server = Arc::new(Server {
            name: self.name.unwrap_or_else(|| self.loading.model_name()),
            defaults: self.sampling.options().with(self.thinking, GenerateOptions::thinking),
            seed: self.sampling.seed,
            keep_alive: Duration::from_millis(self.keep_alive.into()),
            places: Arc::new(Semaphore::new(most)),
            turns: Semaphore::new(self.parallel.into()),
            activity: Activity::new(),
            recording,
            quit: Notify::new(),
            model,
        });

        let address = listener.local_addr()?;
        let router = self.guard.protect(routes::router(server.clone()), address);
        let stop = runtime.block_on(async { stop_signals() })?;
        let has_dashboard = !self.no_dashboard && std::io::stdout().is_terminal();
        let _dashboard = has_dashboard.then(|| Dashboard::show(server.clone(), address)).transpose()?;
        let device = &server.model.device().description;
        note!("serving {} with a context of {context} on {device} at http://{address}/v1", server.name);
        let result = runtime.block_on(serve(listener, router, &server, stop));
        // Dropping the requests that are left cancels their work.
        drop(runtime);
        result
    }
}

fn default_context(path: &Path, options: &LoadOptions) -> Result<usize> {
    let mut context = 0;
    for choice in CONTEXTS {
        let info = ModelInfo::read(path, &options.clone().sequences(1).context(choice))?;
        context = choice.min(info.trained_context);
        if info.kv_cache_bytes <= MOST_KV_BYTES {
            break;
        }
    }
    Ok(context)
}

/// The first request to stop drains, and the second does not wait.
async fn serve(
    listener: TcpListener,
    router: axum::Router,
    server: &Server,
    mut signal: impl AsyncFnMut(),
) -> Result<()> {
    let (drain, draining) = tokio::sync::oneshot::channel::<()>();
    // Otherwise a token waits for the one before it to be acknowledged.
    let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
    let serving = axum::serve(listener, router).with_graceful_shutdown(async { _ = draining.await });
    let mut asked_to_stop = async || {
        tokio::select! {
            () = signal() => {}
            () = server.quit.notified() => {}
        }
    };
    let stopping = async {
        asked_to_stop().await;
        note!("finishing the requests that have come; ask again to stop at once");
        drop(drain);
        asked_to_stop().await;
    };
    tokio::select! {
        result = serving.into_future() => Ok(result?),
        () = stopping => Ok(()),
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
