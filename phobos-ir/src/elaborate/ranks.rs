//! Whether a tile has one axis or two.
//!
//! The IR holds `tile<T>[n]` as one row, like `tile<T>[1, n]`. Only a scan along axis 0 tells them apart, so the
//! rank is no part of the type, and is traced through what a tile is computed from.

use std::collections::HashMap;

use super::Elaborator;
use super::value::Val;
use crate::ir::{Handle, Local, Op, Value};

/// The ranks of the slices, iotas and declarations that went into a tile.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Rank {
    #[default]
    Unknown,
    One,
    Two,
    Mixed,
}

impl Rank {
    pub fn of(axes: usize) -> Rank {
        if axes == 1 { Rank::One } else { Rank::Two }
    }

    pub fn join(self, other: Rank) -> Rank {
        match (self, other) {
            (Rank::Unknown, rank) | (rank, Rank::Unknown) => rank,
            _ if self == other => self,
            _ => Rank::Mixed,
        }
    }
}

#[derive(Default)]
pub(super) struct Ranks {
    /// By value, as far as it has been worked out.
    values: Vec<Rank>,
    pub locals: HashMap<Local, Rank>,
}

impl<'p> Elaborator<'p, '_> {
    pub(super) fn rank(&mut self, value: Value) -> Rank {
        let ranks = &mut self.ranks.values;
        for next in (ranks.len()..=value.index()).map(Value::new) {
            ranks.push(match self.ir.ty(next).shape.and_then(|_| self.ir.origin(next)) {
                Some((Op::Transpose | Op::Dot { .. }, _)) => Rank::Two,
                Some((_, args)) => args.iter().fold(Rank::Unknown, |rank, arg| rank.join(ranks[arg.index()])),
                None => Rank::Unknown,
            });
        }
        ranks[value.index()]
    }

    /// The joint rank of the tiles and slices among some values.
    pub(super) fn rank_of(&mut self, values: &[Val<'p>]) -> Rank {
        values.iter().fold(Rank::Unknown, |rank, value| match *value {
            Val::View(ref view) if !view.axes.is_empty() => rank.join(Rank::of(view.axes.len())),
            Val::Run(tile) if self.is_tile(value) => rank.join(self.rank(tile)),
            _ => rank,
        })
    }

    /// Gives a rank to the tiles in a value, whatever they were computed from.
    pub(super) fn set_rank(&mut self, value: &Val<'p>, rank: Rank) {
        match *value {
            Val::Run(tile) if self.is_tile(value) => {
                self.rank(tile);
                self.ranks.values[tile.index()] = rank;
            }
            Val::Record(_, ref fields) => fields.iter().for_each(|field| self.set_rank(field, rank)),
            _ => {}
        }
    }
}
