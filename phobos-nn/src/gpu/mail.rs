//! Takes briefs to the device and answers back, through the host's memory.
//!
//! Kernels do both, so a recorded pass needs no copy around it. There are two of each box, used in turns, so
//! that the host can send a pass while the one before it runs.

use std::collections::VecDeque;

use phobos_ir::device::{Device, Launch, Memory as _, Region};

use super::brief::Brief;
use super::calls::Arguments;
use super::kernels::{Kernels, Variant};
use crate::backend::Batch;
use crate::{Error, Result};

/// The words that a block of `receive.ph` fetches at once.
const BLOCK_WORDS: usize = 1024;

pub(super) fn variants() -> [Variant; 2] {
    ["receive", "answer"].map(Variant::of)
}

/// What the mail keeps on the device: whose turn it is, and from [`CHOSEN_AT`] the last pass's tokens.
pub(super) fn device_bytes(max_rows: usize) -> usize {
    (CHOSEN_AT + 4 * max_rows).next_multiple_of(256)
}
const CHOSEN_AT: usize = 16;

pub(super) struct Mail<D: Device> {
    inbox: D::Pinned,
    outbox: D::Pinned,
    brief: Region,
    own: Region,
    /// The side of the next pass.
    side: usize,
    /// By side, where each wanted row's answer is.
    answers: [Vec<u32>; 2],
    /// The ends of the passes that have yet to be collected.
    sent: VecDeque<D::Event>,
}

impl<D: Device> Mail<D> {
    /// `own` is zero.
    pub fn new(device: &D, brief: Region, own: Region, max_rows: usize) -> Result<Self> {
        Ok(Mail {
            inbox: device.allocate_pinned(2 * brief.bytes())?,
            outbox: device.allocate_pinned(2 * 4 * (1 + max_rows))?,
            brief,
            own,
            side: 0,
            answers: [(); 2].map(|()| Vec::with_capacity(max_rows)),
            sent: VecDeque::with_capacity(2),
        })
    }

    /// The first launch of a pass of `rows`. It may be repeated.
    pub fn receive(&self, kernels: &Kernels<D>, rows: usize) -> Result<Launch<D::Function>> {
        let brief = Brief::new(rows);
        (self.arguments().tensor("inbox", self.inbox.region()).tensor("brief", self.brief))
            .scalar("first_place", brief.places.start as i32 / 4)
            .scalar("rows", rows as i32)
            .scalar("length_at", brief.length.start as i32 / 4)
            .launch_on(kernels.get(&Variant::of("receive"))?, Some(brief.tables.div_ceil(BLOCK_WORDS)))
    }

    /// The last launch of a pass of `rows`, whose head has so many `answers`.
    pub fn answer(&self, kernels: &Kernels<D>, rows: usize, answers: usize) -> Result<Launch<D::Function>> {
        let Brief { failed, best, .. } = Brief::new(rows);
        (self.arguments().tensor("outbox", self.outbox.region()))
            .tensor("failed", Brief::region(self.brief, failed))
            .tensor("best", Brief::region(self.brief, best.start..best.start + 2 * answers))
            .launch(kernels.get(&Variant::of("answer"))?)
    }

    fn arguments(&self) -> Arguments<Region> {
        (Arguments::new().tensor("turn", self.own.part(0, 4)))
            .tensor("chosen", self.own.part(CHOSEN_AT, usize::MAX))
    }

    /// The words that the next pass will fetch.
    pub fn next_brief(&mut self) -> &mut [u32] {
        let bytes = self.brief.bytes();
        bytemuck::cast_slice_mut(&mut self.inbox[self.side * bytes..][..bytes])
    }

    /// Adds to the next brief how its tokens are chosen, and which come from the pass before. The head
    /// answers `every_row`, or else the wanted ones.
    pub fn address(&mut self, batch: &Batch, brief: &Brief, every_row: bool) {
        let mut answers = std::mem::take(&mut self.answers);
        let [own, previous] = answers.get_disjoint_mut([self.side, 1 - self.side]).expect("the sides differ");
        own.clear();
        own.extend((0..).zip(&batch.wanted).map(|(place, &row)| if every_row { row } else { place }));
        let words = self.next_brief();
        own.iter().zip(&batch.draws).for_each(|(&answer, draw)| brief.set_draw(words, answer, draw));
        batch.fed.iter().for_each(|fed| brief.set_fed(words, fed.row, previous[fed.answer as usize]));
        self.answers = answers;
    }

    /// Notes that the next pass is on the stream, up to its answer.
    pub fn close(&mut self, device: &D, stream: &D::Stream) -> Result<()> {
        self.sent.push_back(device.mark(stream)?);
        self.side = 1 - self.side;
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.sent.is_empty()
    }

    /// Waits for the oldest pass, and gives the token of each wanted row.
    pub fn collect(&mut self, device: &D) -> Result<impl Iterator<Item = u32>> {
        let side = (self.side + self.sent.len()) % 2;
        device.wait(&self.sent.pop_front().ok_or_else(|| Error::Internal("no pass was sent".into()))?)?;
        let bytes = self.outbox.len() / 2;
        let words: &[u32] = bytemuck::cast_slice(&self.outbox[side * bytes..][..bytes]);
        if words[0] != 0 {
            return Err(Error::Device("a kernel gave up waiting for its data".into()));
        }
        Ok(self.answers[side].iter().map(|&answer| words[1 + answer as usize]))
    }

    /// Starts afresh after a failure, which may have left a pass half sent.
    pub fn reset(&mut self, device: &D, stream: &D::Stream) {
        self.sent.clear();
        self.side = 0;
        // A device that fails these fails the next pass too.
        _ = device.synchronize(stream);
        _ = device.fill(stream, self.own, 0);
    }
}
