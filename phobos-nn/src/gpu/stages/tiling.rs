//! How a product of many rows is cut into tiles for `gemm.ph`, and those shared between blocks.

use phobos_ir::{Chip, Feature};

/// The matrix rows in a tile.
pub(in crate::gpu) const BAND: usize = 128;
/// The columns that blocks share out: the widest unit of any format.
pub(in crate::gpu) const CHUNK: usize = 256;
/// Handing in a share of a taller tile costs more than it saves.
pub(in crate::gpu) const TALLEST_SHARED: usize = 128;
const MOST_SHARES: usize = 16;

// Times are counted in rows of the batch by chunks, of which an H100's multiprocessor does about 100 a microsecond.
/// Loading and unpacking a chunk.
const CHUNK_OVERHEAD: usize = 48;
/// A block that is alone on its multiprocessor has too few warps to take a chunk any faster.
const LEAST_CHUNK_TIME: usize = 144;
/// Starting a job, or meeting the other blocks of a tile.
const LATENCY: usize = 96;

/// The rows of the batch that a tile may have.
pub(in crate::gpu) fn tile_sizes(chip: Chip) -> &'static [usize] {
    if chip.has(Feature::Wgmma) { &[32, 128, 256] } else { &[32, 64] }
}

/// As the files of `kernels/gemm/` have it.
pub(in crate::gpu) fn blocks_per_sm(chip: Chip, tile_rows: usize) -> usize {
    if chip.has(Feature::Wgmma) && tile_rows > 32 { 1 } else { 2 }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::gpu) struct Tiling {
    pub tile_rows: usize,
    pub blocks: usize,
    /// The last tiles, whose columns are split between the first `sharers` blocks.
    pub shared: usize,
    pub sharers: usize,
}

impl Tiling {
    /// The quickest way to multiply `rows` rows by a matrix of so many `bands` and `chunks`.
    pub fn choose(chip: Chip, multiprocessors: usize, rows: usize, bands: usize, chunks: usize) -> Tiling {
        let ways = |&tile_rows: &usize| {
            let (tiles, crowd) = (bands * rows.div_ceil(tile_rows), blocks_per_sm(chip, tile_rows));
            let resident = multiprocessors * crowd;
            let job = move |chunks: usize, blocks: usize| {
                let busy = (tile_rows + CHUNK_OVERHEAD) * blocks.div_ceil(multiprocessors);
                chunks * busy.max(LEAST_CHUNK_TIME) + LATENCY
            };
            let (full_waves, left) = (tiles / resident * job(chunks, resident), tiles % resident);
            let whole = Tiling { tile_rows, blocks: tiles.min(resident), shared: 0, sharers: 0 };
            let most_shares =
                if left > 0 && tile_rows <= TALLEST_SHARED { chunks.min(MOST_SHARES) } else { 1 };
            let split = (2..=most_shares).map(move |shares| {
                let sharers = resident.min(left * shares);
                let straddles = usize::from(!sharers.is_multiple_of(left));
                let pooling =
                    (sharers.div_ceil(left) + 2 * straddles + 1) * tile_rows / 2 + (1 + straddles) * LATENCY;
                let time = full_waves + job((left * chunks).div_ceil(sharers), sharers) + pooling;
                (time, Tiling { blocks: whole.blocks.max(sharers), shared: left, sharers, ..whole })
            });
            [(full_waves + left.min(1) * job(chunks, left), whole)].into_iter().chain(split)
        };
        let quickest = tile_sizes(chip).iter().flat_map(ways).min_by_key(|&(time, _)| time);
        quickest.expect("every chip has a tile size").1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_sharer_has_a_chunk_and_at_most_two_tiles() {
        for (chip, multiprocessors) in [(Chip::SM_90, 132), (Chip::SM_90, 3), (Chip::SM_75, 20)] {
            for rows in [9, 32, 33, 128, 200, 512, 2048] {
                for (bands, chunks) in [1, 2, 7, 32, 224, 1940].into_iter().zip([1, 68, 3, 56, 16, 4]) {
                    let Tiling { blocks, shared, sharers, .. } =
                        Tiling::choose(chip, multiprocessors, rows, bands, chunks);
                    assert!(shared <= sharers && sharers <= blocks.min(shared * chunks));
                }
            }
        }
    }
}
