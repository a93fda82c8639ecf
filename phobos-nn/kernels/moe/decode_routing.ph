// The routing of 1 to 8 rows, which every block of a decode stage works out for itself. An active expert is one that
// any row picks, and its weights are read once.

import "top_k.ph"
import "weights.ph"

param MAX_ROWS = 1

// `rows` has a bit for each row that picked the expert. An expert that is not cached is left out, or has no rows.
record ActiveExpert { expert: i32, rows: u32 }

// route(scores, rows) is called by the whole block, and makes the rest valid:
//   active_count()      how many experts are active
//   active(number)      one of them
//   rank(number, row)   that expert's rank in the row's top-k
//   weights             by row and rank, and negative for an expert that is not cached
record Routing { route: fn, active_count: fn, active: fn, rank: fn, weights: tensor<f32>[MAX_ROWS, TOP_K] }

const ROUTING_BYTES =
  MAX_ROWS * (4 * TOP_K_SCRATCH + 8 * TOP_K) + if MAX_ROWS == 1 { 0 } else { (MAX_ROWS + 4) * 32 * PER_LANE }

// Routing is a little quicker if nothing reads the weights.
fn open_routing(experts: STORAGE.Experts, weighted: bool) -> Routing {
  shared scratch: tensor<i32>[MAX_ROWS, TOP_K_SCRATCH]
  shared weights: tensor<f32>[MAX_ROWS, TOP_K]
  shared active_ids: tensor<i32>[MAX_ROWS * TOP_K]
  fn pick_for(scores: tensor<f32>[_, _], row: i32) -> i32 {
    let pick = top_k(scores[row], scratch[row])
    if weighted && ctx.lane < TOP_K {
      weights[row, ctx.lane] = where(STORAGE.holds(experts, pick.expert), pick.weight, -1.0)
    }
    return pick.expert
  }

  if MAX_ROWS == 1 {
    fn route(scores: tensor<f32>[_, _], rows: i32) {
      if ctx.warp == 0 {
        let expert = pick_for(scores, 0)
        if ctx.lane < TOP_K { active_ids[ctx.lane] = expert }
      }
      barrier()
    }
    fn active_count() -> int { return TOP_K }
    fn active(number: i32) -> ActiveExpert {
      return ActiveExpert(active_ids[number], u32(STORAGE.holds(experts, active_ids[number])))
    }
    fn rank(number: i32, row: i32) -> i32 { return number }
    return Routing(route, active_count, active, rank, weights)
  }

  shared rows_of: tensor<u32>[32 * PER_LANE]
  shared ranks: tensor<u8>[MAX_ROWS, EXPERTS]
  shared count: tensor<i32>[1]
  fn route(scores: tensor<f32>[_, _], rows: i32) {
    for expert in range(ctx.thread, 32 * PER_LANE, ctx.threads) { rows_of[expert] = 0 }
    barrier()
    for<unroll 1> row in range(ctx.warp, rows, ctx.warps) {
      let expert = pick_for(scores, row)
      if ctx.lane < TOP_K {
        if STORAGE.holds(experts, expert) { atomic_or(rows_of[expert], u32(1 << row)) }
        ranks[row, expert] = u8(ctx.lane)
      }
    }
    barrier()
    if ctx.warp == 0 {
      var end = 0
      for<unroll> first in range(0, EXPERTS, ctx.lanes) {
        let is_picked = rows_of[first + ctx.lane] != 0
        let picked = ballot(is_picked)
        if is_picked { active_ids[end + lanes_before(picked)] = first + ctx.lane }
        end += i32(count_ones(picked))
      }
      if ctx.lane == 0 { count[0] = end }
    }
    barrier()
  }
  fn active_count() -> i32 { return count[0] }
  fn active(number: i32) -> ActiveExpert { return ActiveExpert(active_ids[number], rows_of[active_ids[number]]) }
  fn rank(number: i32, row: i32) -> i32 { return i32(ranks[row, active_ids[number]]) }
  return Routing(route, active_count, active, rank, weights)
}
