//! Choosing the next token from its logits.

use std::hash::{BuildHasher, RandomState};

use crate::Result;
use crate::backend::greedy;
use crate::error::require;

const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 1024;

/// How a reply is sampled and when it ends. The call that starts the reply checks the values.
///
/// The steps apply in this order: penalties, top-k, top-p, min-p, temperature.
#[derive(Clone, Debug)]
#[must_use]
pub struct GenerateOptions {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    repeat_penalty: f32,
    frequency_penalty: f32,
    presence_penalty: f32,
    penalty_window: usize,
    seed: Option<u64>,
    pub(crate) max_tokens: usize,
    pub(crate) stops: Vec<String>,
}

impl Default for GenerateOptions {
    fn default() -> Self {
        GenerateOptions {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            repeat_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            penalty_window: 64,
            seed: None,
            max_tokens: usize::MAX,
            stops: Vec::new(),
        }
    }
}

impl GenerateOptions {
    /// The defaults, which each setter names.
    pub fn new() -> Self {
        Self::default()
    }

    /// Divides the logits; 0 always takes the likeliest token. The default is 0.8.
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.temperature = temperature;
        self
    }

    /// Keeps the `k` likeliest tokens; 0 keeps all. The default is 40.
    pub fn top_k(mut self, k: usize) -> Self {
        self.top_k = k;
        self
    }

    /// Keeps the fewest likeliest tokens whose probabilities sum to `p`; 1 keeps all. The default is 0.95.
    pub fn top_p(mut self, p: f32) -> Self {
        self.top_p = p;
        self
    }

    /// Keeps the tokens at least `p` times as likely as the likeliest; 0 keeps all. The default is 0.05.
    pub fn min_p(mut self, p: f32) -> Self {
        self.min_p = p;
        self
    }

    /// Divides a recent token's logit, or multiplies it if negative. The default, 1, changes nothing.
    pub fn repeat_penalty(mut self, penalty: f32) -> Self {
        self.repeat_penalty = penalty;
        self
    }

    /// Subtracted from a recent token's logit for each time that it appeared. The default is 0.
    pub fn frequency_penalty(mut self, penalty: f32) -> Self {
        self.frequency_penalty = penalty;
        self
    }

    /// Subtracted once from a recent token's logit. The default is 0.
    pub fn presence_penalty(mut self, penalty: f32) -> Self {
        self.presence_penalty = penalty;
        self
    }

    /// How many of the last tokens, of prompt and reply alike, count as recent. The default is 64.
    pub fn penalty_window(mut self, tokens: usize) -> Self {
        self.penalty_window = tokens;
        self
    }

    /// Makes sampling repeatable. By default every reply draws a new seed.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// Ends the reply after this many tokens; with 0 the model only reads the prompt. By default the
    /// context is the limit.
    pub fn max_tokens(mut self, tokens: usize) -> Self {
        self.max_tokens = tokens;
        self
    }

    /// Adds a string that ends the reply and is left out of it. There may be 256, of 1 to 1,024 bytes.
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.stops.push(text.into());
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
        for (name, value, range, wording) in [
            ("the temperature", self.temperature, 0.0..=f32::MAX, "0 or more"),
            ("top-p", self.top_p, 0.0..=1.0, "from 0 to 1"),
            ("min-p", self.min_p, 0.0..=1.0, "from 0 to 1"),
            ("the repeat penalty", self.repeat_penalty, 0.01..=100.0, "from 0.01 to 100"),
            ("the frequency penalty", self.frequency_penalty, -100.0..=100.0, "from -100 to 100"),
            ("the presence penalty", self.presence_penalty, -100.0..=100.0, "from -100 to 100"),
        ] {
            require(range.contains(&value), || format!("{name} must be {wording}, not {value}"))?;
        }
        require(self.stops.len() <= MAX_STOPS, || format!("there may be at most {MAX_STOPS} stop strings"))?;
        require(self.stops.iter().all(|stop| (1..=MAX_STOP_BYTES).contains(&stop.len())), || {
            format!("a stop string must be from 1 to {MAX_STOP_BYTES} bytes long")
        })
    }

    fn penalizes(&self) -> bool {
        self.penalty_window > 0
            && (self.repeat_penalty, self.frequency_penalty, self.presence_penalty) != (1.0, 0.0, 0.0)
    }
}

#[derive(Clone, Copy)]
struct Candidate {
    token: u32,
    logit: f32,
}

pub(crate) struct Sampler {
    options: GenerateOptions,
    random: SplitMix64,
    // Kept between tokens for their capacity.
    recent: Vec<u32>,
    candidates: Vec<Candidate>,
}

impl Sampler {
    pub fn new(options: &GenerateOptions) -> Sampler {
        let random = SplitMix64(options.seed.unwrap_or_else(|| RandomState::new().hash_one(0)));
        Sampler { options: options.clone(), random, recent: Vec::new(), candidates: Vec::new() }
    }

    /// Whether the choice is always the largest logit, which the device can find by itself.
    pub fn is_plain_greedy(&self) -> bool {
        (self.options.temperature == 0.0 || self.options.top_k == 1) && !self.options.penalizes()
    }

    pub fn sample(&mut self, logits: &[f32], history: &[u32]) -> Result<u32> {
        // Refuses the logits that the greedy route refuses.
        greedy(logits)?;
        self.candidates.clear();
        self.candidates.extend((0..).zip(logits).map(|(token, &logit)| Candidate { token, logit }));
        if self.options.penalizes() {
            self.penalize(history);
        }
        self.keep_likeliest();
        Ok(self.draw())
    }

    fn penalize(&mut self, history: &[u32]) {
        let GenerateOptions { repeat_penalty, frequency_penalty, presence_penalty, .. } = self.options;
        self.recent.clear();
        self.recent.extend(history.iter().rev().take(self.options.penalty_window));
        self.recent.sort_unstable();
        for run in self.recent.chunk_by(|a, b| a == b) {
            let logit = &mut self.candidates[run[0] as usize].logit;
            *logit = if *logit > 0.0 { *logit / repeat_penalty } else { *logit * repeat_penalty };
            *logit -= run.len() as f32 * frequency_penalty + presence_penalty;
        }
    }

    /// Leaves at least one candidate, the likeliest first.
    fn keep_likeliest(&mut self) {
        let GenerateOptions { temperature, top_k, top_p, min_p, .. } = self.options;
        let candidates = &mut self.candidates;
        let by_rank = |a: &Candidate, b: &Candidate| b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token));
        let top_k = if temperature == 0.0 { 1 } else { top_k };
        if (1..candidates.len()).contains(&top_k) {
            candidates.select_nth_unstable_by(top_k, by_rank);
            candidates.truncate(top_k);
        }
        let best = candidates.iter().map(|candidate| candidate.logit).fold(f32::NEG_INFINITY, f32::max);
        let weight = |candidate: &Candidate| f64::from((candidate.logit - best).exp());
        let mut mass_left = f64::from(top_p) * candidates.iter().map(weight).sum::<f64>();
        // Both filters keep a prefix of the ranking, so min-p can go first and leave less to sort.
        let floor = best + min_p.ln();
        candidates.retain(|candidate| candidate.logit == best || candidate.logit >= floor);
        candidates.sort_unstable_by(by_rank);
        let last = candidates.iter().position(|candidate| {
            mass_left -= weight(candidate);
            top_p < 1.0 && mass_left <= 0.0
        });
        candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
    }

    fn draw(&mut self) -> u32 {
        let best = self.candidates[0];
        if self.candidates.len() == 1 {
            return best.token;
        }
        let temperature = self.options.temperature;
        let weight = |candidate: &Candidate| f64::from(((candidate.logit - best.logit) / temperature).exp());
        let mut point = self.random.next_unit() * self.candidates.iter().map(weight).sum::<f64>();
        let chosen = self.candidates.iter().find(|candidate| {
            point -= weight(candidate);
            point < 0.0
        });
        chosen.unwrap_or(&best).token
    }
}

/// Spelled out here so that a seed gives the same text in every release.
struct SplitMix64(u64);

impl SplitMix64 {
    /// A uniform value in `[0, 1)`.
    fn next_unit(&mut self) -> f64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mut bits = self.0;
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        ((bits ^ (bits >> 31)) >> 11) as f64 / (1u64 << 53) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unfiltered() -> GenerateOptions {
        GenerateOptions::new().temperature(1.0).top_k(0).top_p(1.0).min_p(0.0).seed(7)
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let logits = [0.1f32, 0.4, 0.0, 0.2, 0.3].map(f32::ln);
        for (options, weights) in [
            (unfiltered(), [1.0, 4.0, 0.0, 2.0, 3.0]),
            (unfiltered().temperature(0.5), [1.0, 16.0, 0.0, 4.0, 9.0]),
            (unfiltered().temperature(1e-30), [0.0, 1.0, 0.0, 0.0, 0.0]),
            (unfiltered().top_k(2), [0.0, 4.0, 0.0, 0.0, 3.0]),
            (unfiltered().top_p(0.75), [0.0, 4.0, 0.0, 2.0, 3.0]),
            (unfiltered().top_p(0.0), [0.0, 1.0, 0.0, 0.0, 0.0]),
            (unfiltered().min_p(0.6), [0.0, 4.0, 0.0, 0.0, 3.0]),
            // Top-p measures against what top-k left, and not against what min-p leaves.
            (unfiltered().top_k(3).top_p(0.75), [0.0, 4.0, 0.0, 0.0, 3.0]),
            (unfiltered().min_p(0.6).top_p(0.5), [0.0, 4.0, 0.0, 0.0, 3.0]),
        ] {
            let mut sampler = Sampler::new(&options);
            let mut counts = [0.0f64; 5];
            for _ in 0..20_000 {
                counts[sampler.sample(&logits, &[]).unwrap() as usize] += 1.0;
            }
            for (count, weight) in counts.iter().zip(weights) {
                let expected = weight / weights.iter().sum::<f64>();
                assert!((count / 20_000.0 - expected).abs() < 0.015, "{options:?}: {counts:?}");
                assert_eq!(*count == 0.0, weight == 0.0, "{options:?}: {counts:?}");
            }
        }
    }

    #[test]
    fn penalties_lower_the_tokens_in_the_window() {
        let options =
            unfiltered().repeat_penalty(2.0).frequency_penalty(0.25).presence_penalty(1.0).penalty_window(3);
        let mut sampler = Sampler::new(&options);
        sampler.sample(&[4.0, -4.0, 4.0, 4.0], &[2, 0, 1, 0]).unwrap();
        let ranked: Vec<_> = sampler.candidates.iter().map(|c| (c.token, c.logit)).collect();
        assert_eq!(ranked, [(2, 4.0), (3, 4.0), (0, 0.5), (1, -9.25)]);
    }

    #[test]
    fn a_seed_repeats_its_draws() {
        let draws = |options: GenerateOptions| {
            let mut sampler = Sampler::new(&options);
            (0..32).map(|_| sampler.sample(&[0.0; 100], &[]).unwrap()).collect::<Vec<_>>()
        };
        assert_eq!(draws(unfiltered()), draws(unfiltered()));
        assert_ne!(draws(unfiltered()), draws(unfiltered().seed(8)));
        assert_ne!(draws(GenerateOptions::new()), draws(GenerateOptions::new()));
    }

    #[test]
    fn values_out_of_range_are_refused_by_name() {
        for (options, name) in [
            (unfiltered().temperature(-1.0), "temperature"),
            (unfiltered().temperature(f32::NAN), "temperature"),
            (unfiltered().top_p(1.5), "top-p"),
            (unfiltered().min_p(-0.1), "min-p"),
            (unfiltered().repeat_penalty(0.0), "repeat penalty"),
            (unfiltered().presence_penalty(f32::INFINITY), "presence penalty"),
            (unfiltered().stop(""), "stop string"),
        ] {
            assert!(options.check().unwrap_err().to_string().contains(name), "{name}");
        }
    }
}
