//! Choosing the next token from its logits.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};

use super::sampling_params::{Penalties, SamplingParams};
use crate::backend::{Draw, NO_TOKEN, Picker};
use crate::{Error, Result};

/// Holds a reply to a grammar.
pub(crate) trait TokenFilter: Send {
    /// Has `pick` choose among the tokens that may come next, and moves on past its choice.
    fn choose(&mut self, logits: &mut [f32], pick: &mut dyn FnMut(&[f32]) -> u32) -> Result<u32>;
}

/// How likely the model found a token of its reply, before penalties, filters and temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// The token that was chosen.
    pub token: u32,
    /// The natural logarithm of its probability.
    pub logprob: f32,
    /// The likeliest tokens in its place with theirs, the likeliest first.
    pub alternatives: Vec<(u32, f32)>,
}

/// A reply's draws. Each depends on the seed and its position alone, so that neither batching nor drafting
/// ahead changes the text.
#[derive(Clone, Copy)]
pub(crate) struct Rng {
    draw: Draw,
    seed: u64,
}

impl Rng {
    pub const GREEDY: Rng = Rng { draw: Draw::GREEDY, seed: 0 };

    pub fn new(options: &SamplingParams) -> Rng {
        let draw = options.settings.draw();
        if draw.is_greedy() || draw.top_k == 1 {
            return Rng::GREEDY;
        }
        Rng { draw, seed: options.seed.unwrap_or_else(|| RandomState::new().hash_one(0)) }
    }

    /// SplitMix64, spelled out here so that a seed gives the same draws in every release.
    pub fn at(&self, position: usize) -> Draw {
        let mut bits = self.seed.wrapping_add((position as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        Draw { point: ((bits ^ (bits >> 31)) >> 40) as f32 / (1 << 24) as f32, ..self.draw }
    }
}

/// Samples a reply that needs its logits on the host: for biases, penalties, a grammar, or to note log-probabilities.
pub(crate) struct Sampler {
    biases: Vec<(u32, f32)>,
    penalties: Option<Penalties>,
    /// How many alternatives to note, if log-probabilities are wanted.
    logprobs: Option<usize>,
    recent: VecDeque<u32>,
    guide: Option<Box<dyn TokenFilter>>,
    /// Why it gave [`NO_TOKEN`], unless the logits were the cause.
    pub failure: Option<Error>,
    /// Of the tokens sampled since it was last emptied.
    pub noted: Vec<Logprobs>,
    // Kept between tokens for their capacity.
    sorted: Vec<u32>,
    picker: Picker,
}

impl Sampler {
    /// `None` if the device can sample this reply by itself.
    pub fn new(
        options: &SamplingParams,
        prompt: &[u32],
        guide: Option<Box<dyn TokenFilter>>,
    ) -> Option<Sampler> {
        let (penalties, logprobs) = (options.settings.penalties(), options.logprobs);
        let window = penalties.map_or(0, |penalties| penalties.window);
        let changes_logits = !options.biases.is_empty() || penalties.is_some() || guide.is_some();
        (changes_logits || logprobs.is_some()).then(|| Sampler {
            guide,
            failure: None,
            biases: options.biases.clone(),
            penalties,
            logprobs,
            recent: prompt[prompt.len().saturating_sub(window)..].iter().copied().collect(),
            noted: Vec::new(),
            sorted: Vec::new(),
            picker: Picker::default(),
        })
    }

    /// Chooses the reply's next token, and leaves `logits` penalised and masked.
    pub fn sample(&mut self, logits: &mut [f32], draw: Draw) -> u32 {
        let plain = self.logprobs.map(|count| (count, logits.to_vec()));
        self.biases.iter().for_each(|&(token, bias)| logits[token as usize] += bias);
        if let Some(penalties) = self.penalties {
            self.penalize(logits, penalties);
        }
        let mut pick = |logits: &[f32]| self.picker.pick(logits, draw);
        let token = match &mut self.guide {
            None => pick(logits),
            Some(guide) => guide.choose(logits, &mut pick).unwrap_or_else(|error| {
                self.failure = Some(error);
                NO_TOKEN
            }),
        };
        if let Some((count, logits)) = plain.filter(|_| token != NO_TOKEN) {
            self.note(&logits, token, count);
        }
        self.recent.push_back(token);
        if self.recent.len() > self.penalties.map_or(0, |penalties| penalties.window) {
            self.recent.pop_front();
        }
        token
    }

    fn penalize(&mut self, logits: &mut [f32], Penalties { repeat, frequency, presence, .. }: Penalties) {
        self.sorted.clear();
        self.sorted.extend(&self.recent);
        self.sorted.sort_unstable();
        for run in self.sorted.chunk_by(|a, b| a == b) {
            let logit = &mut logits[run[0] as usize];
            *logit = if *logit > 0.0 { *logit / repeat } else { *logit * repeat };
            *logit -= run.len() as f32 * frequency + presence;
        }
    }

    fn note(&mut self, logits: &[f32], token: u32, alternatives: usize) {
        let top = self.picker.top(logits, alternatives.max(1));
        let best = top[0].logit;
        let log_total = logits.iter().map(|logit| f64::from((logit - best).exp())).sum::<f64>().ln() as f32;
        let logprob = |token: u32| logits[token as usize] - best - log_total;
        let alternatives = top.iter().take(alternatives).map(|top| (top.token, logprob(top.token))).collect();
        self.noted.push(Logprobs { token, logprob: logprob(token), alternatives });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::GenerateOptions;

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
            let (rng, mut picker) = (Rng::new(&options.sampling), Picker::default());
            let mut counts = [0.0f64; 5];
            for position in 0..20_000 {
                counts[picker.pick(&logits, rng.at(position)) as usize] += 1.0;
            }
            for (count, weight) in counts.iter().zip(weights) {
                let expected = weight / weights.iter().sum::<f64>();
                assert!((count / 20_000.0 - expected).abs() < 0.015, "{options:?}: {counts:?}");
                assert_eq!(*count == 0.0, weight == 0.0, "{options:?}: {counts:?}");
            }
        }
    }

    #[test]
    fn the_top_tokens_are_those_of_a_full_sort_with_ties_and_masks() {
        let logit = |token: u32| if token % 7 == 3 { f32::NEG_INFINITY } else { (token.pow(2) % 101) as f32 };
        let logits: Vec<f32> = (0..500).map(logit).collect();
        let mut ranked: Vec<u32> = (0..500).filter(|&token| logit(token).is_finite()).collect();
        ranked.sort_by(|&a, &b| logit(b).total_cmp(&logit(a)));
        for count in [1, 2, 40, 250, 499, 500, usize::MAX] {
            let mut picker = Picker::default();
            assert!(
                picker.top(&logits, count).iter().map(|each| &each.token).eq(ranked.iter().take(count)),
                "{count}"
            );
        }
    }

    #[test]
    fn penalties_lower_the_tokens_in_the_window() {
        let options =
            unfiltered().repeat_penalty(2.0).frequency_penalty(0.25).presence_penalty(1.0).penalty_window(3);
        let mut sampler = Sampler::new(&options.sampling, &[2, 0, 1, 0], None).unwrap();
        for (token, penalized) in [(2, [0.5, -9.25, 4.0, 4.0]), (3, [0.75, -9.25, 0.75, 4.0])] {
            let mut logits = [4.0, -4.0, 4.0, 4.0];
            assert_eq!((sampler.sample(&mut logits, Draw::GREEDY), logits), (token, penalized));
        }
    }

    #[test]
    fn log_probabilities_are_those_before_any_penalty() {
        let mut sampler =
            Sampler::new(&unfiltered().presence_penalty(9.0).logprobs(2).sampling, &[1], None).unwrap();
        sampler.sample(&mut [0.1f32, 0.6, 0.3].map(|p| p.ln() + 5.0), Draw::GREEDY);
        let Logprobs { token, logprob, ref alternatives } = sampler.noted[0];
        let percent = |&(token, logprob): &(u32, f32)| (token, (100.0 * logprob.exp()).round());
        assert_eq!(percent(&(token, logprob)), (2, 30.0));
        assert_eq!(alternatives.iter().map(percent).collect::<Vec<_>>(), [(1, 60.0), (2, 30.0)]);
    }

    #[test]
    fn a_bias_moves_or_bans_a_token_and_an_entry_takes_only_what_it_holds() {
        let options = unfiltered().logit_bias(0, f32::NEG_INFINITY).logit_bias(2, 1.5).logprobs(20);
        let (mut sampler, mut logits) =
            (Sampler::new(&options.sampling, &[], None).unwrap(), vec![0.0; 5000]);
        logits[..3].copy_from_slice(&[9.0, 2.0, 1.0]);
        assert_eq!(sampler.sample(&mut logits, Draw::GREEDY), 2);
        let alternatives = &sampler.noted[0].alternatives;
        assert_eq!((alternatives[0].0, alternatives.capacity()), (0, 20));
    }

    #[test]
    fn a_seed_repeats_its_draws() {
        let draws = |options: GenerateOptions| {
            let rng = Rng::new(&options.sampling);
            (0..32).map(|position| Picker::default().pick(&[0.0; 100], rng.at(position))).collect::<Vec<_>>()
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
            (unfiltered().logit_bias(10, 1.0), "token 10"),
            (unfiltered().logit_bias(1, f32::NAN), "logit bias"),
        ] {
            assert!(options.check(10).unwrap_err().to_string().contains(name), "{name}");
        }
    }
}
