//! Holds a target to known logits, or to the CPU's f32 mode.

use std::path::Path;
use std::sync::{Arc, Mutex};

use phobos_nn::{Model, Session};
use phobos_testkit::tiny::Tiny;
use safetensors::SafeTensors;

use crate::{TOLERANCE, assert_close, cpu, some_tokens, targets};

/// Rounding moves a router's scores by about 1e-3, so it cannot close this gap.
const CLEAR_MARGIN: f32 = 0.02;

/// Tokens, and the logits after each.
pub struct Expected {
    pub tokens: Vec<u32>,
    pub logits: Vec<f32>,
    pub tolerance: f64,
}

/// Scores `count` tokens on every target, in batches of each size, and compares with the CPU's f32 mode.
pub fn check(tiny: &Tiny, count: usize, batches: &[usize], case: &str) {
    check_file(&tiny.save(), count, batches, case);
}

pub fn check_file(path: &Path, count: usize, batches: &[usize], case: &str) {
    let mut expected = Expected::from_oracle(path, count);
    for target in targets() {
        expected.tolerance = target.tolerance(path);
        let model = target.load(path);
        batches.iter().for_each(|&batch| expected.check(&model, count, batch, case));
    }
}

impl Expected {
    /// A token that brings a router near a tie is passed over, since another choice of experts would be as
    /// right there, and would change every later position too.
    pub fn from_oracle(path: &Path, count: usize) -> Expected {
        let least = Arc::new(Mutex::new(f32::INFINITY));
        let watched = least.clone();
        let watch = move |_, margin: f32| {
            let mut least = watched.lock().unwrap();
            *least = least.min(margin);
        };
        let options = cpu().threads(1).cpu_oracle(true).context(count).sequences(2).watch_routers(watch);
        let mut session = Model::load_with(path, &options).unwrap().session();
        let mut logits = Vec::new();
        for token in some_tokens(100 * count, 1) {
            let mut trial = session.fork();
            let row = trial.score(&[token], 1).unwrap();
            if std::mem::replace(&mut *least.lock().unwrap(), f32::INFINITY) > CLEAR_MARGIN {
                session = trial;
                logits.extend(row);
            }
            if session.tokens().len() == count {
                return Expected { tokens: session.tokens().into(), logits, tolerance: TOLERANCE };
            }
        }
        panic!("nearly every token brings a router near a tie");
    }

    /// From a safetensors file with `tokens` and `logits`.
    pub fn read(path: &Path) -> Expected {
        let bytes = std::fs::read(path).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        Expected {
            tokens: bytemuck::pod_collect_to_vec(file.tensor("tokens").unwrap().data()),
            logits: bytemuck::pod_collect_to_vec(file.tensor("logits").unwrap().data()),
            tolerance: TOLERANCE,
        }
    }

    /// A new session reads the first `count` tokens, `batch` at a time.
    pub fn check(&self, model: &Model, count: usize, batch: usize, case: &str) {
        self.check_next(&mut model.session(), count, batch, case);
    }

    /// `session` reads its next `count` tokens, `batch` at a time.
    pub fn check_next(&self, session: &mut Session, count: usize, batch: usize, case: &str) {
        let (start, width) = (session.tokens().len(), self.width());
        let case = format!(
            "{case}, from {start} in batches of {batch}, on {}",
            session.model().device().description
        );
        let logits = session.score(&self.tokens[start..start + count], batch);
        let logits = logits.unwrap_or_else(|error| panic!("{case}: {error}"));
        assert_close(&logits, &self.logits[start * width..][..count * width], width, self.tolerance, &case);
    }

    /// Sessions that have read `starts` tokens take `steps` passes together, for tokens and for logits in turn.
    pub fn check_together(&self, model: &Model, starts: &[usize], steps: usize, case: &str) {
        let case = format!("{case}, {} sequences", starts.len());
        let mut sessions: Vec<Session> = starts.iter().map(|_| model.session()).collect();
        for (session, &start) in sessions.iter_mut().zip(starts).filter(|(_, start)| **start > 0) {
            session.feed(&self.tokens[..start]).unwrap();
        }
        let (case, width) = (format!("{case}, on {}", model.device().description), self.width());
        for step in 0..steps {
            let positions = starts.iter().map(|start| start + step);
            let tokens: Vec<u32> = positions.clone().map(|position| self.tokens[position]).collect();
            if step % 2 == 0 {
                let next = Session::feed_each(&mut sessions, &tokens).unwrap();
                positions.zip(next).for_each(|(position, next)| self.check_choice(position, next, &case));
            } else {
                let expected = positions.flat_map(|position| &self.logits[position * width..][..width]);
                let logits = Session::score_each(&mut sessions, &tokens).unwrap();
                assert_close(&logits, &expected.copied().collect::<Vec<_>>(), width, self.tolerance, &case);
            }
        }
    }

    /// `token` must be the likeliest after `position`, or within rounding of it.
    pub fn check_choice(&self, position: usize, token: u32, case: &str) {
        let logits = &self.logits[position * self.width()..][..self.width()];
        let best = logits.iter().copied().fold(f32::MIN, f32::max);
        let rms = (logits.iter().map(|logit| logit * logit).sum::<f32>() / logits.len() as f32).sqrt();
        let gap = best - logits[token as usize];
        assert!(
            gap <= 4.0 * self.tolerance as f32 * rms,
            "{case}: the token after {position} is {gap} below the best"
        );
    }

    fn width(&self) -> usize {
        self.logits.len() / self.tokens.len()
    }
}
