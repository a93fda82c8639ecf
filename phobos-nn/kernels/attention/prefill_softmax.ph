// A task of prefill attention, and a warp's online softmax for its 16 queries.
//
// A Q tile is 128 queries: some rows, each with a pack of heads of one GQA group. Lane 4p + t of a warp holds the
// warp's queries p and p + 8, and columns 2t and 2t + 1 of every n8 tile of scores or dimensions.

import "layer.ph"

const WARPS = 8
const Q_TILE = 16 * WARPS
// The largest power of two that divides the GQA group, up to 16.
const PACKED_HEADS = min(GQA_GROUP & -GQA_GROUP, 16)
const Q_TILE_ROWS = Q_TILE / PACKED_HEADS

// The rows `from` to `to` of the Q tile that starts at `tile_row` are one sequence's, from `position` on.
record Task { tile_row: i32, first_head: i32, from: i32, to: i32, position: i32, page_table: i32 }

fn kv_head(task: Task) -> i32 { return task.first_head / GQA_GROUP }
fn last_position(task: Task) -> i32 { return task.position + task.to - 1 - task.from }

fn my_query(half: int) -> i32 { return 16 * ctx.warp + 8 * half + ctx.lane / 4 }
fn my_row(task: Task, half: int) -> i32 { return task.tile_row + my_query(half) / PACKED_HEADS }
fn my_head(task: Task, half: int) -> i32 { return task.first_head + my_query(half) % PACKED_HEADS }
// Queries outside the task stand in for its nearest row, and their results are dropped.
fn nearest_row(task: Task, half: int) -> i32 { return min(max(my_row(task, half), task.from), task.to - 1) }

// For each of the lane's two queries, its largest score so far, and the lane's part of the sum of its P.
record Softmax { row_max: vec<f32, 2>, row_sum: vec<f32, 2> }

fn empty_softmax() -> Softmax { return Softmax(vec<f32, 2>(INITIAL_MAX), vec<f32, 2>(0.0)) }

// Masks the scores S of the positions from `first`, and turns them into P = exp2(S - row_max). Gives the factors
// exp2(old row_max - row_max), by which the accumulator must be rescaled.
fn online_softmax<N_TILES>(
  var softmax: Softmax,
  var scores: vec<f32, N_TILES, 4>,
  task: Task,
  first: i32,
) -> vec<f32, 4> {
  if first + 8 * N_TILES - 1 > task.position {
    for<unroll> half in range(0, 2) {
      let last_seen = task.position + nearest_row(task, half) - task.from - first - ctx.lane % 4 * 2
      for<unroll> n_tile in range(0, N_TILES) {
        let seen = [8 * n_tile, 8 * n_tile + 1] <= last_seen
        scores[n_tile, 2 * half :+ 2] = where(seen, scores[n_tile, 2 * half :+ 2], -INFINITY)
      }
    }
  }
  var rescales: vec<f32, 4> = 0.0
  for<unroll> half in range(0, 2) {
    let row_max = max(softmax.row_max[half], combine_lanes(max(scores[:, 2 * half :+ 2]), max, mask = 3))
    let factor = exp2(softmax.row_max[half] - row_max)
    for<unroll> n_tile in range(0, N_TILES) {
      scores[n_tile, 2 * half :+ 2] = exp2(scores[n_tile, 2 * half :+ 2] - row_max)
    }
    softmax.row_max[half] = row_max
    softmax.row_sum[half] = softmax.row_sum[half] * factor + sum(scores[:, 2 * half :+ 2])
    rescales[2 * half :+ 2] = [factor, factor]
  }
  return rescales
}

fn rescale(var acc: vec<f32, 2 * DIM_TILES, 4>, rescales: vec<f32, 4>) {
  for<unroll> n_tile in range(0, 2 * DIM_TILES) { acc[n_tile] *= rescales }
}

// P as the A operands of P V, 16 positions in each.
fn as_operands<N_TILES>(probs: vec<f32, N_TILES, 4>) -> vec<f16, N_TILES / 2, 8> {
  return [f16(flatten(probs[n_tile :+ 2])) for n_tile in range(0, N_TILES, 2)]
}
