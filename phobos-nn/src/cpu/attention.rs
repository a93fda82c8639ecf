//! The CPU's KV cache, and attention over it.

use bytemuck::cast_slice;
use half::f16;
use half::slice::HalfFloatSliceExt;
use phobos_gguf::Format;

use super::kernels::Kernels;
use super::team::Team;
use crate::Result;
use crate::backend::{Batch, PAGE, PageId};
use crate::graph::Heads;

/// One layer's keys and values, each as `[page][KV head][position in the page][head size]`.
pub(super) struct KvLayer {
    heads: Heads,
    keys: Vec<f16>,
    values: Vec<f16>,
}

impl KvLayer {
    /// Zeroed memory costs nothing until a sequence reaches it.
    pub fn new(heads: Heads, pages: usize) -> Option<KvLayer> {
        let allocate = || bytemuck::try_zeroed_vec(pages.checked_mul(PAGE * heads.kv_width())?).ok();
        Some(KvLayer { heads, keys: allocate()?, values: allocate()? })
    }

    pub fn copy_page(&mut self, from: PageId, to: PageId) {
        let (source, target) = (self.offset(from, 0)..self.offset(from + 1, 0), self.offset(to, 0));
        self.keys.copy_within(source.clone(), target);
        self.values.copy_within(source, target);
    }

    pub fn store(&mut self, batch: &Batch, keys: &[f32], values: &[f32]) {
        let Heads { kv, size, .. } = self.heads;
        for (index, (key, value)) in keys.chunks(size).zip(values.chunks(size)).enumerate() {
            let row = batch.rows[index / kv];
            let position = row.position as usize;
            let page = batch.page_table(row.sequence)[position / PAGE];
            let at = self.offset(page, index % kv) + position % PAGE * size;
            narrow(key, &mut self.keys[at..at + size]);
            narrow(value, &mut self.values[at..at + size]);
        }
    }

    /// Each block is one row's query heads that share a KV head, so a page is expanded once for them all.
    pub fn attend(
        &self,
        team: &mut Team,
        kernels: Kernels,
        batch: &Batch,
        heads: Heads,
        queries: &[f32],
        output: &mut [f32],
    ) -> Result<()> {
        let (size, group, width) = (heads.size, heads.group(), heads.query_width());
        let scale = (size as f32).sqrt().recip();
        team.for_each_block(output, width, [1, group * size], |mut block, scratch| {
            let (index, head) = (block.rows().start, block.columns().start / (group * size));
            let queries = &queries[index * width..][block.columns()];
            let (row, sums) = (batch.rows[index], block.row(index));
            let [tile, scores, peaks, masses] =
                super::carve(scratch, [PAGE * size, group * PAGE, group, group]);
            sums.fill(0.0);
            masses.fill(0.0);
            peaks.fill(f32::NEG_INFINITY);

            let length = row.position as usize + 1;
            for (start, &page) in (0..length).step_by(PAGE).zip(batch.page_table(row.sequence)) {
                let count = PAGE.min(length - start);
                let stored = self.offset(page, head)..self.offset(page, head) + count * size;
                let (tile, scores) = (&mut tile[..count * size], &mut scores[..group * count]);
                kernels.decode(Format::F16, cast_slice(&self.keys[stored.clone()]), tile);
                kernels.dots(queries, tile, size, scores);
                kernels.decode(Format::F16, cast_slice(&self.values[stored]), tile);
                // A running softmax: what came before shrinks when a page raises the peak.
                for (query, (scores, sum)) in scores.chunks_mut(count).zip(sums.chunks_mut(size)).enumerate()
                {
                    let peak = scores.iter().copied().fold(peaks[query], f32::max);
                    let shrink = ((peaks[query] - peak) * scale).exp();
                    scores.iter_mut().for_each(|score| *score = ((*score - peak) * scale).exp());
                    peaks[query] = peak;
                    masses[query] = masses[query] * shrink + scores.iter().sum::<f32>();
                    sum.iter_mut().for_each(|sum| *sum *= shrink);
                    kernels.add_weighted(scores, tile, sum);
                }
            }
            for (sum, &mass) in sums.chunks_mut(size).zip(&*masses) {
                sum.iter_mut().for_each(|sum| *sum /= mass);
            }
        })
    }

    fn offset(&self, page: PageId, head: usize) -> usize {
        (page as usize * self.heads.kv + head) * PAGE * self.heads.size
    }
}

/// Rounds to f16. An outlier saturates, since an infinity would turn every later position into NaN.
fn narrow(values: &[f32], halves: &mut [f16]) {
    halves.convert_from_f32_slice(values);
    halves.iter_mut().filter(|half| half.is_infinite()).for_each(|half| *half = f16::MAX.copysign(*half));
}
