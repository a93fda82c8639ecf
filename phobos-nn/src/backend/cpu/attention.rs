//! The CPU's KV cache, and attention over it.

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;

use super::floats::Picked;
use super::kernels::{Kernels, Rows};
use super::simd::MAX_LANES;
use super::team::{Lent, Scratch, Team};
use crate::Result;
use crate::backend::{Batch, PAGE, PageId};
use crate::graph::{Heads, KvType};

/// One layer's keys and values, each as `[page][KV head][position in the page][head size]`.
///
/// They are in blocks of the type's format, which are whole halves in each.
pub(super) struct KvLayer {
    heads: Heads,
    kv_type: KvType,
    /// The halves that one key or value takes.
    pitch: usize,
    /// Counts the query heads that share a KV head.
    group: Vec<u32>,
    keys: Vec<f16>,
    values: Vec<f16>,
}

impl KvLayer {
    /// Zeroed memory costs nothing until a sequence reaches it.
    pub fn new(heads: Heads, kv_type: KvType, pages: usize) -> Option<KvLayer> {
        let pitch = kv_type.bytes(heads.size) / size_of::<f16>();
        let allocate = || bytemuck::try_zeroed_vec(pages.checked_mul(PAGE * heads.kv * pitch)?).ok();
        let group = (0..heads.group() as u32).collect();
        Some(KvLayer { heads, kv_type, pitch, group, keys: allocate()?, values: allocate()? })
    }

    pub fn copy_page(&mut self, from: PageId, to: PageId) {
        let (source, target) = (self.offset(from, 0)..self.offset(from + 1, 0), self.offset(to, 0));
        self.keys.copy_within(source.clone(), target);
        self.values.copy_within(source, target);
    }

    pub fn page_bytes(&mut self, page: PageId) -> [&mut [u8]; 2] {
        let range = self.offset(page, 0)..self.offset(page + 1, 0);
        [&mut self.keys, &mut self.values].map(|all| cast_slice_mut(&mut all[range.clone()]))
    }

    pub fn store(&mut self, kernels: Kernels, batch: &Batch, keys: &[f32], values: &[f32]) {
        let Heads { kv, size, .. } = self.heads;
        for (index, (key, value)) in keys.chunks(size).zip(values.chunks(size)).enumerate() {
            let row = batch.rows[index / kv];
            let position = row.position as usize;
            let page = batch.page_table(row.sequence)[position / PAGE];
            let at = self.offset(page, index % kv) + position % PAGE * self.pitch;
            let encode = |values: &[f32], halves: &mut [f16]| match self.kv_type {
                KvType::F16 => kernels.narrow(values, halves),
                KvType::Q8_0 => quantize(values, halves),
                KvType::F32 => halves.copy_from_slice(cast_slice(values)),
            };
            encode(key, &mut self.keys[at..][..self.pitch]);
            encode(value, &mut self.values[at..][..self.pitch]);
        }
    }

    /// Each item is one row's query heads that share a KV head, so a page is read once for them all.
    pub fn attend(
        &self,
        team: &mut Team,
        kernels: Kernels,
        batch: &Batch,
        heads: Heads,
        queries: &[f32],
        output: &mut [f32],
    ) -> Result<()> {
        let (size, group, format) = (heads.size, heads.group(), self.kv_type.format());
        let (scale, height, output) = ((size as f32).sqrt().recip(), batch.rows.len(), Lent::new(output));
        let attend = |index: usize, head: usize, scratch: &mut Scratch| {
            let (row, first) = (batch.rows[index], (index * heads.kv + head) * group * size);
            // SAFETY: each row's KV head is one item.
            let sums = unsafe { output.part(first, group * size) };
            let Some([tile, scores, peaks, masses]) =
                scratch.carve([PAGE * size, group * PAGE, group, group])
            else {
                return;
            };
            sums.fill(0.0);
            masses.fill(0.0);
            peaks.fill(f32::NEG_INFINITY);

            let length = row.position as usize + 1;
            for (start, &page) in (0..length).step_by(PAGE).zip(batch.page_table(row.sequence)) {
                let count = PAGE.min(length - start);
                let stored = self.offset(page, head)..self.offset(page, head) + count * self.pitch;
                let [keys, values] = [&self.keys, &self.values]
                    .map(|all| Rows { format, bytes: cast_slice(&all[stored.clone()]) });
                let tile = &mut tile[..count * size];
                let queries = Picked { values: &queries[first..], pitch: size, rows: &self.group };
                kernels.dots(queries, kernels.as_floats(keys, tile), scores, PAGE);
                // A running softmax: what came before shrinks when a page raises the peak.
                for (query, (scores, sum)) in scores.chunks_mut(PAGE).zip(sums.chunks_mut(size)).enumerate() {
                    let (scores, before) = (&mut scores[..count.next_multiple_of(MAX_LANES)], peaks[query]);
                    scores[count..].fill(f32::NEG_INFINITY);
                    let mass = kernels.exponentiate(scores, &mut peaks[query], scale);
                    if start > 0 && peaks[query] != before {
                        let shrink = ((before - peaks[query]) * scale).exp();
                        masses[query] *= shrink;
                        kernels.scale(sum, shrink);
                    }
                    masses[query] += mass;
                }
                kernels.add_weighted(scores, PAGE, kernels.as_floats(values, tile), size, sums);
            }
            sums.chunks_mut(size).zip(&*masses).for_each(|(sum, mass)| kernels.scale(sum, mass.recip()));
        };
        // A run's rows share their KV head, which stays in the cache.
        team.for_each_run(heads.kv * height, 1, |items, scratch| {
            items.for_each(|item| attend(item % height, item / height, scratch));
        })
    }

    fn offset(&self, page: PageId, head: usize) -> usize {
        (page as usize * self.heads.kv + head) * PAGE * self.pitch
    }
}

/// Makes blocks of Q8_0, which saturate where their scale times 127 would leave f16.
fn quantize(values: &[f32], halves: &mut [f16]) {
    const LARGEST: f32 = 127.0 * 512.0;
    for (values, block) in values.chunks(32).zip(halves.chunks_mut(17)) {
        let peak = values.iter().fold(0f32, |peak, value| peak.max(value.abs())).min(LARGEST);
        block[0] = f16::from_f32(peak / 127.0);
        for (code, value) in cast_slice_mut::<f16, i8>(&mut block[1..]).iter_mut().zip(values) {
            *code = (value.clamp(-peak, peak) * (127.0 / peak)).round_ties_even() as i8;
        }
    }
}
