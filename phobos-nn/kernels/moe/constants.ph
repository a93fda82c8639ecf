// Shared with the host: see `common/constants.ph`.

import "../quant/constants.ph"

// `sort.ph` is one block, with a thread for each expert.
const MAX_EXPERTS = 512

// A row's router scores are padded to whole strips. A shared expert's gate starts a strip after them.
fn score_pitch(experts: int, has_shared: bool) -> int {
  return ceil_div(experts, STRIP) * STRIP + if has_shared { STRIP } else { 0 }
}

// An expert's first sorted row is a multiple of this, the period of the activations' swizzle.
const SORT_ALIGNMENT = 8
// The words in a line of the grouped GEMM's list of tiles: see `sorted_rows.ph`.
const TILE_WORDS = 4

// The slabs of the expert cache.
const MAX_SLABS = 1024

// The columns of an expert's location, which is a line of a layer's expert map.
const IS_CACHED = 0
const SLAB = 1
// The words from the slab's start to each projection.
const GATE_UP = 2
const DOWN = 3
const LOCATION_WORDS = 4
// `offload/fetch.ph` gets each expert's new location, with its index in the mirror in this column.
const SOURCE = IS_CACHED
