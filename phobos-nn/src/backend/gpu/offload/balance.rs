//! Divides a layer's misses between the link and the host's cores, by their measured speeds.

use std::time::Duration;

/// Seconds a byte, for both, until they are measured.
const FIRST_GUESS: f64 = 1.0 / 25e9;
/// The cores take as long to multiply this many more rows by an expert as to read it.
const ROWS_PER_READ: f64 = 8.0;
/// How far a measurement moves an estimate.
const LEARNING_RATE: f64 = 0.125;
/// The link or the cores, when given no work, cannot be measured. So their cost is multiplied by this each time,
/// until they are tried again.
const IDLE_DISCOUNT: f64 = 0.999;
/// The part of a difference in scores that is trusted to come true.
const SCORE_CONFIDENCE: f64 = 0.25;

/// An expert that some rows picked and the device lacks.
#[derive(Clone, Copy)]
pub(super) struct Miss {
    pub expert: usize,
    pub rows: usize,
    pub score: f32,
}

/// In times that the cores read an expert.
pub(super) fn work(misses: &[Miss]) -> f64 {
    misses.iter().map(|miss| 1.0 + (miss.rows - 1) as f64 / ROWS_PER_READ).sum()
}

/// Seconds a byte.
#[derive(Clone, Copy)]
pub(super) struct Cost(f64);

impl Cost {
    pub fn learn(&mut self, time: Duration, bytes: f64) {
        // A thread that was preempted says little of the next time.
        let measured = (time.as_secs_f64() / bytes).min(4.0 * self.0);
        self.0 += LEARNING_RATE * (measured - self.0);
    }

    pub fn discount(&mut self) {
        self.0 *= IDLE_DISCOUNT;
    }

    pub fn gigabytes_a_second(self) -> f64 {
        1e-9 / self.0
    }
}

/// For one kind of pass.
#[derive(Clone, Copy)]
pub(super) struct Costs {
    /// Of a copy, and of the device's products after it.
    pub link: Cost,
    pub cores: Cost,
}

impl Costs {
    pub fn new() -> Costs {
        Costs { link: Cost(FIRST_GUESS), cores: Cost(FIRST_GUESS) }
    }

    /// How many of the first `misses` to copy, for the layer to end soonest. There is a `gain` for each that
    /// has a slot: how many more hits it promises than the expert that it would evict, which may be worth a wait.
    pub fn copies(&self, misses: &[Miss], gains: impl Iterator<Item = f32>) -> usize {
        let (mut left, mut saved) = (work(misses), 0.0);
        let mut best = (left * self.cores.0, 0);
        for (copies, (miss, gain)) in (1..).zip(misses.iter().zip(gains)) {
            left -= work(&[*miss]);
            saved += SCORE_CONFIDENCE * f64::from(gain) * self.cores.0;
            let time = (copies as f64 * self.link.0).max(left * self.cores.0) - saved;
            if time < best.0 {
                best = (time, copies);
            }
        }
        best.1
    }
}

#[cfg(test)]
mod tests {
    use std::iter::repeat;

    use super::*;

    fn costs(link: f64, cores: f64) -> Costs {
        Costs { link: Cost(1e-9 / link), cores: Cost(1e-9 / cores) }
    }

    fn misses(rows: &[usize]) -> Vec<Miss> {
        rows.iter().map(|&rows| Miss { expert: 0, rows, score: 0.0 }).collect()
    }

    #[test]
    fn both_end_together() {
        assert_eq!(costs(40.0, 40.0).copies(&misses(&[1; 6]), repeat(0.0)), 3);
        assert_eq!(costs(20.0, 40.0).copies(&misses(&[1; 6]), repeat(0.0)), 2);
        assert_eq!(costs(6.0, 45.0).copies(&misses(&[1; 6]), repeat(0.0)), 0);
        assert_eq!(costs(40.0, 40.0).copies(&misses(&[65, 65, 65, 9, 1]), repeat(0.0)), 3);
    }

    #[test]
    fn a_slow_link_still_brings_what_is_much_used() {
        assert_eq!(costs(6.0, 45.0).copies(&misses(&[1; 6]), [20.0, 1.0].into_iter()), 1);
    }

    #[test]
    fn nothing_is_copied_with_no_slot() {
        assert_eq!(costs(40.0, 1.0).copies(&misses(&[1; 6]), [].into_iter()), 0);
    }

    #[test]
    fn an_estimate_follows_its_measurements_but_not_one_stall() {
        let mut cost = Costs::new().link;
        (0..100).for_each(|_| cost.learn(Duration::from_secs(1), 6e9));
        assert!((cost.gigabytes_a_second() - 6.0).abs() < 0.01);
        cost.learn(Duration::from_secs(1000), 6e9);
        assert!(cost.gigabytes_a_second() > 4.0);
    }
}
