//! The calls of a layer whose experts are in the host's memory. `gpu/offload` does the host's part between them.

use super::Experts;
use crate::backend::STEADY_ROWS;
use crate::gpu::calls::{Arguments, Buffer, Calls, Grid, Handover, Place};
use crate::gpu::kernels::Variant;
use crate::gpu::offload::{ANSWER, ARRIVALS, Home, INPUTS, MAP, MIRROR, PICKS, ROUND_MAP, SLABS};
use crate::gpu::parts::{Part, STRIP};
use crate::graph::Matrix;

/// Enough to keep the bus busy while some of them repack.
const FETCH_BLOCKS_PER_SM: usize = 4;
/// The columns of every format's unit divide this.
const WIDEST_UNIT: usize = 256;

/// One layer's routed experts.
#[derive(Clone)]
pub(in crate::gpu) struct ExpertLayer {
    /// Gate, up and down, each with the rows of every expert in turn.
    pub matrices: [Matrix; 3],
    /// The same as a slot holds them. The last is down.
    pub parts: Vec<Part>,
    pub count: usize,
    pub used: usize,
}

impl ExpertLayer {
    /// The inputs of the first projection and of the second.
    pub fn widths(&self) -> [usize; 2] {
        [self.matrices[0].cols(), self.matrices[2].cols()]
    }

    /// One expert's matrices, in the model's file.
    pub fn file_bytes(&self) -> [usize; 3] {
        self.matrices.each_ref().map(|matrix| matrix.byte_len() / self.count)
    }

    fn landing_bytes(&self) -> usize {
        let padded = |matrix: &Matrix| matrix.format().byte_len(matrix.cols().next_multiple_of(WIDEST_UNIT));
        STRIP * self.matrices.iter().filter_map(padded).max().unwrap_or(0)
    }

    fn fetch(&self) -> Variant {
        let names = [
            ["GATE_FORMAT", "GATE_ROW_BYTES"],
            ["UP_FORMAT", "UP_ROW_BYTES"],
            ["DOWN_FORMAT", "DOWN_ROW_BYTES"],
        ];
        let [width, hidden] = self.widths();
        let fetch = (Variant::of("experts_fetch").set("WIDTH", width).set("HIDDEN", hidden))
            .set("INTERLEAVED", self.parts.len() == 2)
            .set("LANDING_WORDS", self.landing_bytes() / 4);
        self.matrices.iter().zip(names).fold(fetch, |fetch, (matrix, [format, row_bytes])| {
            fetch.format(format, matrix.format()).set(row_bytes, matrix.tensor.row_bytes())
        })
    }
}

pub(super) struct Offloaded {
    /// In `Plan::offloaded`.
    pub index: usize,
    pub layer: ExpertLayer,
}

impl Offloaded {
    /// Copies the experts that the host has listed, and the map of those that run next.
    fn fetch(&self, calls: &mut Calls) {
        let blocks = FETCH_BLOCKS_PER_SM * calls.multiprocessors;
        let arguments = (Arguments::new().extent("COUNT", self.layer.count))
            .tensor("mirror", Place::Lent(MIRROR, self.index))
            .tensor("arrivals", Place::Lent(ARRIVALS, 0))
            .tensor("slabs", SLABS)
            .tensor("landing", Place::Scratch(Buffer("landing"), blocks * self.layer.landing_bytes()))
            .tensor("map", Place::Lent(ROUND_MAP, 0))
            .tensor("homes", homes(self.layer.count));
        calls.call("fetch", self.layer.fetch(), calls.shape.rows, arguments, Grid::Blocks([blocks, 1]));
    }
}

/// The map that the device's kernels read.
pub(super) fn homes(count: usize) -> Place {
    Place::Scratch(Buffer("homes"), count * size_of::<Home>())
}

impl Experts {
    pub(super) fn hand_over(&self, calls: &mut Calls, offloaded: &Offloaded) {
        let rows = calls.shape.rows;
        let streams = rows <= STEADY_ROWS;
        let mut unchanged = self.input.clone();
        unchanged.buffer = Buffer("unchanged residual");
        let kept_bytes = if streams { rows * unchanged.width * size_of::<f32>() } else { 0 };

        let ask = self.input.configure(self.choosing("experts_ask")).set("COUNT", self.count);
        let arguments = (self.input.arguments().and(&self.routing()))
            .tensor("map", Place::Lent(MAP, offloaded.index))
            .tensor("unchanged", Place::Scratch(unchanged.buffer, kept_bytes))
            .tensor("question.inputs", Place::Lent(INPUTS, 0))
            .tensor("question.picks", Place::Lent(PICKS, 0));
        calls.call("route", ask, rows, arguments, Grid::Declared);

        let hits = calls.made.len();
        // Many rows take one round, since their copies take far longer than their products.
        if streams {
            self.stream(calls, &unchanged, true);
        }
        let fetch = calls.made.len();
        offloaded.fetch(calls);
        if streams {
            self.stream(calls, &unchanged, false)
        } else {
            self.group(calls)
        }

        let collect = calls.made.len();
        let arguments = (Arguments::new().extent("QUADS", rows * self.input.width / 4))
            .tensor("answer", Place::Lent(ANSWER, 0))
            .tensor("residual", self.residual());
        calls.call("collect", Variant::of("experts_collect"), rows, arguments, Grid::Declared);
        calls.handovers.push(Handover { hits, fetch, collect });
    }
}
