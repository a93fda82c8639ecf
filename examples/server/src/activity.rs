//! What the server is doing, for the log, `/metrics` and the dashboard. None of it quotes a request.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use phobos_nn::Model;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::error::ApiError;
use super::worker::Tokens;

/// A request that has yet to end.
#[derive(Clone)]
pub struct Live {
    pub route: &'static str,
    pub came: Instant,
    /// When it left the queue.
    pub started: Option<Instant>,
    pub first_token: Option<Instant>,
    pub tokens: Tokens,
    /// The part of those that the totals have.
    counted: Tokens,
}

#[derive(Clone, Default)]
pub struct Snapshot {
    /// By their numbers.
    pub live: BTreeMap<u64, Live>,
    pub requests: u64,
    /// Of all requests. A prompt counts once it has been read.
    pub totals: Tokens,
}

struct Shared {
    now: Mutex<Snapshot>,
    outcomes: Family<[(&'static str, &'static str); 2], Counter>,
    queue_wait: Histogram,
    first_token: Histogram,
    per_token: Histogram,
    whole: Histogram,
}

#[derive(Clone)]
pub struct Activity(Arc<Shared>);

impl Activity {
    pub fn new() -> Activity {
        let from = |least_seconds| Histogram::new(exponential_buckets(least_seconds, 2.0, 16));
        Activity(Arc::new(Shared {
            now: Mutex::default(),
            outcomes: Family::default(),
            queue_wait: from(0.005),
            first_token: from(0.005),
            per_token: from(0.000_25),
            whole: from(0.02),
        }))
    }

    fn now(&self) -> MutexGuard<'_, Snapshot> {
        self.0.now.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn snapshot(&self) -> Snapshot {
        self.now().clone()
    }

    pub fn enter(&self, route: &'static str) -> Entry {
        let mut now = self.now();
        now.requests += 1;
        let (number, tokens) = (now.requests, Tokens::default());
        now.live.insert(
            number,
            Live { route, came: Instant::now(), started: None, first_token: None, tokens, counted: tokens },
        );
        Entry { activity: self.clone(), number, outcome: Cell::new("disconnected") }
    }

    /// In the OpenMetrics text format.
    pub fn metrics(&self, model: &Model) -> String {
        let (mut registry, Snapshot { live, totals, .. }) =
            (Registry::with_prefix("phobos"), self.snapshot());
        let (kv, experts) = (model.cache_use(), model.expert_cache().unwrap_or_default());
        let running = live.values().filter(|request| request.started.is_some()).count();
        registry.register("requests", "Requests that have ended", self.0.outcomes.clone());
        for (name, help, histogram) in [
            ("queue_wait_seconds", "Time in the queue", &self.0.queue_wait),
            ("time_to_first_token_seconds", "Time from a request to its first token", &self.0.first_token),
            ("time_per_token_seconds", "A request's mean time between tokens", &self.0.per_token),
            ("request_duration_seconds", "Time from a request to its whole answer", &self.0.whole),
        ] {
            registry.register(name, help, histogram.clone());
        }
        for (name, help, count) in [
            ("prompt_tokens", "Tokens of prompts", totals.prompt as u64),
            ("cached_tokens", "Those that were not read again", totals.cached as u64),
            ("generated_tokens", "Tokens of answers", totals.generated as u64),
            ("expert_hits", "Picks of experts that were on the device", experts.hits),
            ("expert_misses", "Picks of the others", experts.misses),
            ("expert_copied_bytes", "Experts copied to the device", experts.bytes_copied),
        ] {
            registry.register(name, help, ConstCounter::new(count));
        }
        for (name, help, value) in [
            ("requests_running", "Requests that are being answered", running),
            ("requests_waiting", "Requests in the queue", live.len() - running),
            ("kv_capacity_tokens", "The size of the KV cache", kv.capacity),
            ("kv_held_tokens", "The part that running requests hold", kv.held),
            ("kv_reusable_tokens", "The part that earlier requests have left", kv.reusable),
            ("device_memory_bytes", "What the model holds on its device", model.memory().total() as usize),
            ("expert_cache_slots", "The experts that the device has room for", experts.slots),
        ] {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).expect("a string takes any text");
        text
    }
}

/// One request's place in the activity. Unless it is told otherwise before it is dropped, the client has left.
pub struct Entry {
    activity: Activity,
    number: u64,
    outcome: Cell<&'static str>,
}

impl Entry {
    /// The first call takes the request out of the queue.
    pub fn update(&self, tokens: Tokens) {
        let Snapshot { live, totals, .. } = &mut *self.activity.now();
        let Some(request) = live.get_mut(&self.number) else { return };
        request.started.get_or_insert_with(Instant::now);
        if tokens.generated > request.tokens.generated {
            request.first_token.get_or_insert_with(|| Instant::now() - tokens.writing);
            totals.prompt += tokens.prompt - request.counted.prompt;
            totals.cached += tokens.cached - request.counted.cached;
            totals.generated += tokens.generated - request.counted.generated;
            request.counted = tokens;
        }
        request.tokens = tokens;
    }

    pub fn succeed(&self) {
        self.outcome.set("ok");
    }

    pub fn fail(&self, error: &ApiError) {
        self.outcome.set(error.code);
        if error.status.is_server_error() {
            log::warn!("request {}: {}", self.number, error.message);
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let Some(request) = self.activity.now().live.remove(&self.number) else { return };
        let (Live { route, came, started, first_token, tokens, .. }, shared) = (request, &self.activity.0);
        let (outcome, seconds) = (self.outcome.get(), came.elapsed().as_secs_f64());
        shared.outcomes.get_or_create(&[("route", route), ("outcome", outcome)]).inc();
        started.inspect(|&started| shared.queue_wait.observe((started - came).as_secs_f64()));
        first_token.inspect(|&first| shared.first_token.observe((first - came).as_secs_f64()));
        if let Some(first) = first_token.filter(|_| tokens.generated > 1) {
            shared.per_token.observe(first.elapsed().as_secs_f64() / (tokens.generated - 1) as f64);
        }
        if outcome == "ok" {
            shared.whole.observe(seconds);
        }
        let Tokens { prompt, cached, generated, .. } = tokens;
        note!(
            "{} {route} {outcome}: {prompt} in, {cached} cached, {generated} out, {seconds:.2} s",
            self.number
        );
    }
}
