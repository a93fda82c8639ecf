//! Drawing a token from a row of logits, as every backend must.

use std::cmp::Ordering;

use super::NO_TOKEN;

/// All that picks one token from a row of logits, on the host or in `kernels/sampling/sample.ph`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Draw {
    /// 0 takes the likeliest token, whatever the rest says.
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    /// In `[0, 1)`: how far through the kept tokens' probability, from the likeliest down, the pick lies.
    pub point: f32,
}

impl Draw {
    pub const GREEDY: Draw = Draw { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, point: 0.0 };

    pub fn is_greedy(&self) -> bool {
        self.temperature == 0.0
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    pub token: u32,
    pub logit: f32,
}

fn by_rank(a: &Candidate, b: &Candidate) -> Ordering {
    b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
}

/// Carries out draws on the host. Kept between tokens for its capacity.
#[derive(Debug, Default)]
pub(crate) struct Picker {
    candidates: Vec<Candidate>,
}

impl Picker {
    /// Gives [`NO_TOKEN`] where [`greedy`] does.
    pub fn pick(&mut self, logits: &[f32], draw: Draw) -> u32 {
        let likeliest = greedy(logits);
        if likeliest == NO_TOKEN || draw.is_greedy() {
            return likeliest;
        }
        let best = logits[likeliest as usize];
        self.keep_top(logits, draw.top_k as usize);
        self.filter(best, draw);
        let weight = |candidate: &Candidate| f64::from(((candidate.logit - best) / draw.temperature).exp());
        let mut point = f64::from(draw.point) * self.candidates.iter().map(weight).sum::<f64>();
        let chosen = self.candidates.iter().find(|candidate| {
            point -= weight(candidate);
            point < 0.0
        });
        chosen.map_or(likeliest, |chosen| chosen.token)
    }

    /// The `count` likeliest of the possible tokens, the likeliest first.
    pub fn top(&mut self, logits: &[f32], count: usize) -> &[Candidate] {
        self.keep_top(logits, count);
        self.candidates.sort_unstable_by(by_rank);
        &self.candidates
    }

    /// Leaves the `count` likeliest of the possible tokens in any order, or all of them for 0.
    fn keep_top(&mut self, logits: &[f32], count: usize) {
        let count = if (1..logits.len()).contains(&count) { count } else { logits.len() };
        let thin_out = |candidates: &mut Vec<Candidate>| {
            let best_loser = candidates.select_nth_unstable_by(count, by_rank).1.logit;
            candidates.truncate(count);
            best_loser
        };
        self.candidates.clear();
        self.candidates.reserve(logits.len().min(2 * count));
        // The bar soon rises so far that a token costs one comparison.
        let mut bar = f32::MIN;
        for (token, &logit) in (0..).zip(logits) {
            if logit >= bar {
                self.candidates.push(Candidate { token, logit });
                if self.candidates.len() == 2 * count {
                    bar = thin_out(&mut self.candidates);
                }
            }
        }
        if self.candidates.len() > count {
            thin_out(&mut self.candidates);
        }
    }

    /// Leaves at least one candidate, the likeliest first.
    fn filter(&mut self, best: f32, Draw { top_p, min_p, .. }: Draw) {
        let candidates = &mut self.candidates;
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
}

/// The token with the largest logit, and the lowest id among equals, or else [`NO_TOKEN`].
pub(crate) fn greedy(logits: &[f32]) -> u32 {
    let mut best = (0, f32::NEG_INFINITY);
    for (token, &logit) in (0..).zip(logits) {
        if logit.is_nan() {
            return NO_TOKEN;
        }
        if logit > best.1 {
            best = (token, logit);
        }
    }
    if best.1.is_finite() { best.0 } else { NO_TOKEN }
}
