//! The moments of one block. A long run keeps its start and its end, and what lies between is folded into one.

use std::collections::VecDeque;

use serde::Serialize;

use super::moment::{Moment, Step};
use super::probes::Probes;

/// The weights of the start and of the end.
const HEAD_WEIGHT: usize = 70_000;
const TAIL_WEIGHT: usize = 20_000;

#[derive(Default)]
pub(super) struct Log {
    head: Vec<Moment>,
    head_weight: usize,
    middle: Option<Moment>,
    tail: VecDeque<(Moment, usize)>,
    tail_weight: usize,
    /// The moment that warps may still join.
    pub open: Option<Moment>,
    pub ended: bool,
}

/// A block, as the trace tells it.
#[derive(Serialize)]
pub(super) struct Record {
    index: [u32; 3],
    ended: bool,
    pub steps: Vec<Step>,
}

impl Log {
    pub fn weight(&self) -> usize {
        self.head_weight + self.tail_weight
    }

    pub fn close_moment(&mut self) {
        let Some(mut moment) = self.open.take() else { return };
        let weight = moment.weight();
        if self.head_weight < HEAD_WEIGHT {
            self.head_weight += weight;
            return self.head.push(moment);
        }
        while let Some((oldest, its_weight)) = self.tail.pop_front_if(|_| self.tail_weight > TAIL_WEIGHT) {
            self.tail_weight -= its_weight;
            self.middle.get_or_insert_default().absorb(oldest);
        }
        self.tail_weight += weight;
        self.tail.push_back((moment, weight));
    }

    fn into_moments(self) -> impl Iterator<Item = Moment> {
        let tail = self.tail.into_iter().map(|(moment, _)| moment);
        self.head.into_iter().chain(self.middle).chain(tail).chain(self.open)
    }

    /// The whole block as one moment, which keeps the memory that it touched and none of its values.
    pub fn summary(self) -> Log {
        let (mut whole, ended) = (Moment::default(), self.ended);
        for mut moment in self.into_moments() {
            moment.changes.clear();
            whole.absorb(moment);
        }
        Log { head_weight: whole.weight(), head: vec![whole], ended, ..Default::default() }
    }

    pub fn into_record(self, index: [u32; 3], probes: &Probes) -> Record {
        Record {
            index,
            ended: self.ended,
            steps: self.into_moments().map(|it| it.into_step(probes)).collect(),
        }
    }
}
