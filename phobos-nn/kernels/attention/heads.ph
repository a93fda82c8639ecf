// The shape of an attention layer, and of the projection that feeds it.

param HEADS
param KV_HEADS
// The dimensions of a head, a multiple of 16.
param HEAD
// The leading dimensions of a query or key that turn with its position. Neighbours form a pair.
param ROTATED = HEAD
param BIASED = false
// Each query and key is RMS-normalised.
param HEAD_NORMS = false
// Each result is multiplied by the sigmoid of a gate.
param HEAD_GATES = false

const GROUP = HEADS / KV_HEADS
const CHUNKS = HEAD / 16
// The positions in a page of the KV cache.
const PAGE = 64
// The top score of a softmax that has seen none. It is finite, so that the difference of two is a number.
const NO_SCORE = -1.0e30

// A team of neighbouring lanes holds a vector, with a run of 8 dimensions in each. The last may have none.
const TEAM = if HEAD > 128 { 32 } else if HEAD > 64 { 16 } else { 8 }
fn my_dimension() -> i32 { return i32(u32(ctx.lane) % TEAM * 8) }
fn in_head() -> bool { return 8 * TEAM == HEAD || my_dimension() < HEAD }

// The projection gives a row's queries, gates, keys and values in this order, as vectors of HEAD.
const FIRST_GATE = HEADS
const FIRST_KEY = if HEAD_GATES { 2 * HEADS } else { HEADS }
const FIRST_VALUE = FIRST_KEY + KV_HEADS
const VECTORS = FIRST_VALUE + KV_HEADS

record Projection {
  vectors: tensor<f32>[ROWS, VECTORS, HEAD]
  biases: tensor<f32>[if BIASED { VECTORS } else { 0 }, HEAD]
  // Of queries, then of keys.
  gains: tensor<f32>[if HEAD_NORMS { 2 } else { 0 }, HEAD]
  // How far each pair turns with each position, in 2^-64 of a turn. Multiplying wraps away the whole
  // turns, so the angle is as exact at the end of a long context as at its start.
  rates: tensor<u64>[HEAD / 2]
  // Multiplies the dimensions that turn.
  magnitude: f32
  epsilon: f32
}
