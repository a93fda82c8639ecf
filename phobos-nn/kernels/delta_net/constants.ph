// Shared with the host: see `common/constants.ph`.

import "../common/constants.ph"

// The rows that prefill takes at once, one to each lane of a warp.
const CHUNK = 32
// The matrices of a chunk, and the factors of a row: see `chunks.ph`.
const CHUNK_MATRICES = 2
const ROW_FACTORS = 3

// Decode writes S back only once this many rank-1 updates are pending, which saves most of its stores.
const FLUSH_AT = 4
const MAX_PENDING = FLUSH_AT + SMALL_BATCH_ROWS

// The convolution state is a ring, long enough that a pass overwrites no input that it reads, nor one that the next
// pass needs if some of this one's rows are rejected drafts.
fn conv_rows(taps: int) -> int { return taps - 1 + SMALL_BATCH_ROWS }

// The fields of a layer's `State` in `layer.ph`, in their order in memory.
const RECURRENT = 0
const CONV = 1
const UPDATES = 2
const DECAYS = 3
const APPLIED = 4
const STATE_FIELDS = 5
// A layer's words are padded to a multiple of this.
const STATE_ALIGNMENT = 64

fn field_words(field: int, value_heads: int, head_dim: int, channels: int, taps: int) -> int {
  if field == RECURRENT { return value_heads * head_dim * head_dim }
  if field == CONV { return conv_rows(taps) * channels }
  if field == UPDATES { return value_heads * MAX_PENDING * 2 * head_dim }
  if field == DECAYS { return value_heads * MAX_PENDING }
  return value_heads
}
