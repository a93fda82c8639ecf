//! Keeps the link busy between two layers of a prompt.
//!
//! The next layer's router, applied to this layer's input, foretells which experts it will use most. A second stream
//! copies those while the first multiplies this layer's experts and runs the next one's attention.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use phobos_ir::device::Device;

use super::{Home, Itinerary, Offload};
use crate::Result;

/// The link's rest between two layers, until it is measured.
const FIRST_GUESS: Duration = Duration::from_micros(500);

pub(super) struct Lookahead<D: Device> {
    pub stream: D::Stream,
    /// How long the host last waited for a layer's picks, which is how long the link would have rested.
    rest: Duration,
    /// When the copies that are under way may end, on a link that is throttled.
    due: Option<Instant>,
}

impl<D: Device> Lookahead<D> {
    pub fn new(device: &D) -> Result<Self> {
        Ok(Lookahead { stream: device.stream()?, rest: FIRST_GUESS, due: None })
    }

    pub fn learn(&mut self, rest: Duration) {
        self.rest = rest;
    }

    /// Waits for the copies that are under way. The cache already counts on them.
    pub fn settle(&mut self, device: &D) -> Result<()> {
        let Some(due) = self.due.take() else { return Ok(()) };
        device.synchronize(&self.stream)?;
        while Instant::now() < due {
            std::hint::spin_loop();
        }
        Ok(())
    }
}

impl<D: Device> Offload<D> {
    /// Starts to copy what the forecast of `layer` wants most. The layer before it is still running.
    pub(super) fn fetch_ahead(
        &mut self,
        device: &D,
        ahead: &mut Lookahead<D>,
        pass: &Itinerary<D::Function>,
        layer: usize,
    ) -> Result<()> {
        let (count, used) = (self.mirror.layers[layer].count, self.mirror.layers[layer].used);
        let mut rows = vec![0; count];
        for &expert in &bytemuck::cast_slice::<u8, u32>(&self.mailbox.forecast)[..pass.rows * used] {
            rows.get_mut(expert as usize).into_iter().for_each(|rows| *rows += 1);
        }
        let is_wanted =
            |&expert: &usize| rows[expert] > 0 && !self.cache.directory.holds(layer * count + expert);
        let mut wanted = Vec::from_iter((0..count).filter(is_wanted));
        wanted.sort_by_key(|&expert| Reverse(rows[expert]));

        let (bytes, mut victims) = (self.mirror.expert_bytes(layer), Vec::new());
        let most = (self.costs[1].link.bytes_within(ahead.rest) / bytes).min(wanted.len());
        self.cache.directory.find_victims(layer - 1..layer + 1, most, true, &mut victims);
        if victims.is_empty() {
            return Ok(());
        }

        let lines: &mut [Home] = bytemuck::cast_slice_mut(&mut self.mailbox.early_arrivals);
        lines[0][0] = victims.len() as u32;
        for ((line, expert), &slot) in lines[1..].iter_mut().zip(wanted).zip(&victims) {
            *line = self.cache.home(slot, layer);
            line[0] = expert as u32;
            self.cache.assign(slot, Some(layer * count + expert));
        }
        let bytes = victims.len() * bytes;
        self.totals.bytes_copied += bytes as u64;
        ahead.due = Some(Instant::now() + self.least_copy_time(bytes as f64));
        Ok(device.launch(&ahead.stream, pass.early_fetch(layer))?)
    }
}
