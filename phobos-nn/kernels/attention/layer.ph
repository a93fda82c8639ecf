// The shape of an attention layer, and of the QKV projection that feeds it.

param HEADS
param KV_HEADS
// The dimensions of a head, a multiple of 16.
param HEAD_DIM
// The leading dimensions of a query or key to which RoPE applies. Neighbours form a pair.
param ROTARY_DIM = HEAD_DIM
param BIASED = false
// Each query and key is RMS-normalised.
param HEAD_NORMS = false
// Each result is multiplied by the sigmoid of a gate.
param HEAD_GATES = false

const GQA_GROUP = HEADS / KV_HEADS
const DIM_TILES = HEAD_DIM / 16
// The row_max of a softmax that has seen no score. It is finite, since the difference of two infinities is NaN.
const INITIAL_MAX = -1.0e30

// This many neighbouring lanes hold a head's vector, with a run of 8 dimensions in each. The last lanes may have none.
const HEAD_LANES = if HEAD_DIM > 128 { 32 } else if HEAD_DIM > 64 { 16 } else { 8 }
fn my_dim() -> i32 { return i32(u32(ctx.lane) % HEAD_LANES * 8) }
fn in_head() -> bool { return 8 * HEAD_LANES == HEAD_DIM || my_dim() < HEAD_DIM }

// The projection gives a row's queries, gates, keys and values in this order, as vectors of HEAD_DIM.
const FIRST_GATE = HEADS
const FIRST_KEY = if HEAD_GATES { 2 * HEADS } else { HEADS }
const FIRST_VALUE = FIRST_KEY + KV_HEADS
const VECTORS = FIRST_VALUE + KV_HEADS

record Qkv {
  vectors: tensor<f32>[ROWS, VECTORS, HEAD_DIM]
  biases: tensor<f32>[if BIASED { VECTORS } else { 0 }, HEAD_DIM]
  // Of queries, then of keys.
  gains: tensor<f32>[if HEAD_NORMS { 2 } else { 0 }, HEAD_DIM]
  // RoPE's frequency of each pair, in 2^-64 of a revolution per position. Multiplying wraps away the whole revolutions,
  // so the angle is as exact at the end of a long context as at its start.
  inv_freq: tensor<u64>[HEAD_DIM / 2]
  // RoPE's scale of cos and sin, as in YaRN.
  magnitude: f32
  epsilon: f32
}
