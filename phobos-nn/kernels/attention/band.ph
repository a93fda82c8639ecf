// A task of a prompt's attention, and a warp's online softmax for its 16 queries.
//
// A band is 128 queries: some rows, each with a crew of heads that share a KV head. Lane 4p + t of a warp
// holds the warp's queries p and p + 8, and columns 2t and 2t + 1 of every 8 scores or dimensions.

import "heads.ph"

const WARPS = 8
const BAND = 16 * WARPS
// The largest power of two that divides the group.
const CREW = min(GROUP & -GROUP, 16)
const BAND_ROWS = BAND / CREW

// The rows `from` to `to` of the band that starts at row `top` are one sequence's, from `position` on.
record Task { top: i32, first_head: i32, from: i32, to: i32, position: i32, table: i32 }

fn kv_head(task: Task) -> i32 { return task.first_head / GROUP }
fn last_position(task: Task) -> i32 { return task.position + task.to - 1 - task.from }

fn my_query(half: int) -> i32 { return 16 * ctx.warp + 8 * half + ctx.lane / 4 }
fn my_row(task: Task, half: int) -> i32 { return task.top + my_query(half) / CREW }
fn my_head(task: Task, half: int) -> i32 { return task.first_head + my_query(half) % CREW }
// Queries outside the task stand in for its nearest row, and their results are dropped.
fn nearest_row(task: Task, half: int) -> i32 { return min(max(my_row(task, half), task.from), task.to - 1) }

// For each of the lane's queries, its largest score and the lane's share of its weights' total.
record Softmax { top: vec<f32, 2>, total: vec<f32, 2> }

fn empty_softmax() -> Softmax { return Softmax(vec<f32, 2>(NO_SCORE), vec<f32, 2>(0.0)) }

// Turns the scores of the positions from `first` into weights. Gives the factors by which earlier sums fade.
fn weigh<OCTETS>(var softmax: Softmax, var scores: vec<f32, OCTETS, 4>, task: Task, first: i32) -> vec<f32, 4> {
  if first + 8 * OCTETS - 1 > task.position {
    for<unroll> half in range(0, 2) {
      let last_seen = task.position + nearest_row(task, half) - task.from - first - ctx.lane % 4 * 2
      for<unroll> octet in range(0, OCTETS) {
        let seen = [8 * octet, 8 * octet + 1] <= last_seen
        scores[octet, 2 * half :+ 2] = where(seen, scores[octet, 2 * half :+ 2], -INFINITY)
      }
    }
  }
  var fades: vec<f32, 4> = 0.0
  for<unroll> half in range(0, 2) {
    let top = max(softmax.top[half], combine_lanes(max(scores[:, 2 * half :+ 2]), max, mask = 3))
    let factor = exp2(softmax.top[half] - top)
    for<unroll> octet in range(0, OCTETS) { scores[octet, 2 * half :+ 2] = exp2(scores[octet, 2 * half :+ 2] - top) }
    softmax.top[half] = top
    softmax.total[half] = softmax.total[half] * factor + sum(scores[:, 2 * half :+ 2])
    fades[2 * half :+ 2] = [factor, factor]
  }
  return fades
}

fn fade(var mixed: vec<f32, 2 * CHUNKS, 4>, fades: vec<f32, 4>) {
  for<unroll> octet in range(0, 2 * CHUNKS) { mixed[octet] *= fades }
}

// Weights as the first operands of products, 16 positions in each.
fn as_operands<OCTETS>(weights: vec<f32, OCTETS, 4>) -> vec<f16, OCTETS / 2, 8> {
  return [f16(flatten(weights[octet :+ 2])) for octet in range(0, OCTETS, 2)]
}
