// The layout of the KV cache.
//
// A page of one KV head is four tiles of 16 positions. A tile holds its keys and then its values, each as
// chunks of 16 dimensions. A chunk holds 8 halves for each lane of a warp, in the order that a tensor core
// takes them, so attention needs no shared memory and no transposing.

param HEADS
param KV_HEADS
// The dimensions of a head, a multiple of 16.
param HEAD

const PAGE = 64
const TILE = 16
const CHUNKS = HEAD / 16
const PAGE_HALVES = 2 * PAGE * HEAD
const GROUP = HEADS / KV_HEADS

// Queries carry the softmax's scale, and the factor that turns `exp` into `exp2`.
const SCORE_SCALE = LOG2_E / sqrt(HEAD)

fn tiles_of(page: tensor<f16>[PAGE_HALVES]) -> any { return page as tensor<f16>[PAGE / TILE, 2, CHUNKS, 32, 8] }

fn place_of(slot: u32, kind: int, dimension: u32, lane: u32, half: u32) -> u32 {
  return (((slot / TILE * 2 + kind) * CHUNKS + dimension / 16) * 32 + lane) * 8 + slot % TILE / 8 * 4 + half
}

// A lane has four dimensions of two keys, 8 positions apart.
fn key_place(slot: u32, dimension: u32) -> u32 {
  return place_of(slot, 0, dimension, slot % 8 * 4 + dimension % 16 / 4, dimension % 4)
}

// A lane has two dimensions of four values: two neighbours, and the two that are 8 positions on.
fn value_place(slot: u32, dimension: u32) -> u32 {
  return place_of(slot, 1, dimension, dimension % 16 / 2 * 4 + slot % 8 / 2, dimension % 2 * 2 + slot % 2)
}
