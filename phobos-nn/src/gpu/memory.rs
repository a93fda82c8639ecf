//! Sizes and allocates all that a model keeps on the device. Nothing is allocated after loading.

use phobos_cuda::Arena;
use phobos_ir::device::{Device, DeviceInfo, Region};

use super::brief::Brief;
use super::plan::{Buffer, Output, Plan};
use super::routes::{self, DECODE_ROWS};
use super::weights::{Geometry, Weights};
use crate::backend::PAGE;
use crate::graph::Heads;
use crate::{Memory, Result};

/// A pass takes as many rows as have room in this, between the two limits below.
const ACTIVATION_BYTES: usize = 192 << 20;
/// A multiple of every tile size.
const LEAST_ROWS: usize = 256;
const MOST_ROWS: usize = 2048;
/// Logits are computed for this many rows at a time.
pub(super) const HEAD_ROWS: usize = 64;
/// The most blocks between which decode splits one context.
pub(super) const ATTENTION_SPLITS: usize = 32;
/// `narrow.ph` pads a row to the widest unit of any format.
const NARROWED_COLUMNS: usize = 256;

/// The regions that a pass works in.
pub(super) struct Scratch {
    residual: Region,
    attended: Region,
    hidden: Region,
    selected: Region,
    logits: Region,
    pub queries: Region,
    pub narrowed: Region,
    pub scales: Region,
    pub attention_results: Region,
    pub attention_arrivals: Region,
    /// Where the loaders of `streams/bulk.ph` queue.
    pub queues: Region,
    pub brief: Region,
}

impl Scratch {
    pub fn rows(&self, buffer: Buffer, rows: usize, width: usize) -> Region {
        let whole = match buffer {
            Buffer::Residual => self.residual,
            Buffer::Attended => self.attended,
            Buffer::Hidden => self.hidden,
            Buffer::Selected => self.selected,
            Buffer::Logits => self.logits,
        };
        whole.part(0, rows * width * size_of::<f32>())
    }
}

pub(super) struct Resident<D: Device> {
    pub weights: Weights,
    /// By layer.
    pub caches: Vec<Region>,
    pub scratch: Scratch,
    /// All of the scratch, which also serves to land weights while they load.
    pub whole_scratch: Region,
    pub max_rows: usize,
    pub usage: Memory,
    _arena: Arena<D>,
}

pub(super) fn page_bytes(heads: Heads) -> usize {
    2 * PAGE * heads.kv_width() * size_of::<half::f16>()
}

pub(super) fn narrowed_bytes(rows: usize, inputs: usize) -> usize {
    rows * inputs.next_multiple_of(NARROWED_COLUMNS) * size_of::<half::f16>()
}

impl<D: Device> Resident<D> {
    pub fn allocate(
        mut arena: Arena<D>,
        device: &DeviceInfo,
        plan: &Plan,
        geometries: &[Geometry],
        pages: usize,
    ) -> Result<Self> {
        let widest = |width: &dyn Fn(&Heads) -> usize| plan.kv_layers.iter().map(width).max().unwrap_or(0);
        let queries = widest(&|heads| heads.query_width());
        let inputs = plan.projections().map(|projection| plan.inputs(projection)).max().unwrap_or(0);
        let hidden = plan.projections().map(|projection| match projection.output {
            Output::Gate => plan.outputs(projection) / 2,
            Output::Store(Buffer::Hidden) => plan.outputs(projection),
            _ => 0,
        });
        let hidden = hidden.max().unwrap_or(0);
        let by_row = [4 * plan.width, 4 * queries, 4 * hidden, 2 * queries, narrowed_bytes(1, inputs), 4];
        let affordable = ACTIVATION_BYTES / by_row.iter().sum::<usize>() / LEAST_ROWS * LEAST_ROWS;
        let max_rows =
            affordable.min((pages * PAGE).next_multiple_of(LEAST_ROWS)).clamp(LEAST_ROWS, MOST_ROWS);

        let mut end: usize = 0;
        let mut place = |bytes: usize| {
            let offset = end.next_multiple_of(256);
            end = offset + bytes;
            (offset, bytes)
        };
        let [residual, attended, hidden, queries, narrowed, scales] =
            by_row.map(|bytes| place(bytes * max_rows));
        let [selected, logits] =
            [plan.width, plan.outputs(&plan.head)].map(|width| place(4 * width * HEAD_ROWS));
        let results =
            place(4 * DECODE_ROWS * ATTENTION_SPLITS * widest(&|heads| heads.query * (heads.size + 4)));
        let arrivals = place(4 * DECODE_ROWS * widest(&|heads| heads.query));
        let queues = place(128 * routes::matvec_blocks(device));
        let brief = place(Brief::capacity(max_rows, pages));
        let scratch_bytes = geometries.iter().map(Geometry::chunk_bytes).fold(end, usize::max);

        let groups: [Vec<usize>; 5] = [
            geometries.iter().map(Geometry::resident_bytes).collect(),
            plan.gains.iter().map(|gain| size_of_val(&**gain)).collect(),
            plan.ropes.iter().map(|rope| rope.head_size / 2 * size_of::<u64>()).collect(),
            plan.kv_layers.iter().map(|&heads| page_bytes(heads).saturating_mul(pages)).collect(),
            vec![scratch_bytes],
        ];
        let mut regions = arena.allocate_all(&groups.concat())?.into_iter();
        let [parts, gains, rates, caches, whole] =
            groups.each_ref().map(|sizes| regions.by_ref().take(sizes.len()).collect::<Vec<_>>());
        let [weights, kv_cache] =
            [&groups[..3], &groups[3..4]].map(|groups| groups.concat().iter().sum::<usize>() as u64);
        let within = |(offset, bytes): (usize, usize)| whole[0].part(offset, bytes);
        Ok(Self {
            weights: Weights { parts, gains, rates },
            caches,
            scratch: Scratch {
                residual: within(residual),
                attended: within(attended),
                hidden: within(hidden),
                selected: within(selected),
                logits: within(logits),
                queries: within(queries),
                narrowed: within(narrowed),
                scales: within(scales),
                attention_results: within(results),
                attention_arrivals: within(arrivals),
                queues: within(queues),
                brief: within(brief),
            },
            whole_scratch: whole[0],
            max_rows,
            usage: Memory { weights, kv_cache, scratch: arena.bytes_held() as u64 - weights - kv_cache },
            _arena: arena,
        })
    }
}
