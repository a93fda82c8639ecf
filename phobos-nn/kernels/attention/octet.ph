// One warp's online softmax in decode, for up to 8 queries that share a KV head, a tile at a time.
//
// Scores come out of the tensor core with lanes 4q to 4q + 3 holding query q. That is also the form of
// its second operand, so values are mixed transposed: lane 4p + t ends with dimensions p and p + 8 of
// each chunk, for queries 2t and 2t + 1.

import "cache.ph"
import "heads.ph"

// A tile is 8 KB for the usual heads, and is multiplied in parts of 16 positions.
const PARTS = if HEAD > 128 { 1 } else { 2 }
const TILE = 16 * PARTS

// The largest score of the lane's query, the lane's share of its weights' total, and the sums by chunk.
record Softmax { top: f32, total: f32, mixed: vec<f32, CHUNKS, 4> }

// An operand has 16 rows, so each query is there at least twice.
fn load_queries<COUNT>(queries: tensor<f16>[COUNT, PITCH]) -> vec<f16, CHUNKS, 8> {
  let row = min(ctx.lane % 8, COUNT - 1)
  return [load_matrix(run_in(queries[row], row, 16 * chunk, ctx.lane / 16 * 8), 4) for chunk in range(0, CHUNKS)]
}

// Here and below, run_of(part, chunk) gives the row that the lane names to `load_matrix`. The tile's first
// `visible` positions count.
fn score_tile(queries: vec<f16, CHUNKS, 8>, run_of: fn, visible: i32) -> vec<f32, PARTS, 4> {
  var sums: vec<f32, PARTS, 2, 4> = 0.0
  for<unroll> chunk in range(0, CHUNKS) {
    for<unroll> part in range(0, PARTS) {
      let keys = load_matrix(run_of(part, chunk), 4)
      for<unroll> half in range(0, 2) { sums[part, half] = mma(queries[chunk], keys[4 * half :+ 4], sums[part, half]) }
    }
  }
  let mine = visible - ctx.lane % 4 * 2
  return [
    where([16 * part + i / 2 * 8 + i % 2 for i in range(0, 4)] < mine, flatten(sums[part, :, :2]), -INFINITY)
    for part in range(0, PARTS)
  ]
}

// Takes scores into the softmax, and gives their weights.
fn weigh(var softmax: Softmax, scores: vec<f32, PARTS, 4>) -> vec<f16, PARTS, 4> {
  let top = max(softmax.top, combine_lanes(max(scores), max, mask = 3))
  let fade = exp2(softmax.top - top)
  let weights = exp2(scores - top)
  softmax.top = top
  softmax.total = fma(softmax.total, fade, sum(weights))
  let fades = [shuffle(fade, ctx.lane % 4 * 8 + 4 * i) for i in range(0, 2)]
  for<unroll> chunk in range(0, CHUNKS) { softmax.mixed[chunk] *= flatten([fades, fades]) }
  return f16(weights)
}

fn mix_tile(var softmax: Softmax, weights: vec<f16, PARTS, 4>, run_of: fn) {
  for<unroll> part in range(0, PARTS) {
    for<unroll> chunk in range(0, CHUNKS) {
      softmax.mixed[chunk] = mma(load_matrix<transposed>(run_of(part, chunk), 4), weights[part], softmax.mixed[chunk])
    }
  }
}

// A query's result in shared memory: its sums, then its top score and its total.
const RESULT = HEAD + 4

fn store_results(results: tensor<f32>[8, RESULT], softmax: Softmax, queries: int) {
  let total = combine_lanes(softmax.total, add, mask = 3)
  if ctx.lane % 4 == 0 { store(results[ctx.lane / 4, HEAD :+ 2], [softmax.top, total]) }
  for<unroll> i in range(0, 2) {
    let query = ctx.lane % 4 * 2 + i
    if query >= queries { continue }
    for<unroll> half in range(0, 2 * CHUNKS) {
      results[query, 8 * half + ctx.lane / 4] = softmax.mixed[half / 2, half % 2 * 2 + i]
    }
  }
}
