// The routing of 1 to 8 rows, which every block of a decode stage works out for itself. Each expert that any row
// picks is visited once.

import "choose.ph"
import "weights.ph"

param MAX_ROWS = 1

// `rows` has a bit for each row that picked the expert. One that the device lacks has no visit, or no rows.
record Visit { expert: i32, rows: u32 }

// settle(scores, rows) is called by the whole block, and makes the rest valid:
//   visits()            how many there are
//   visit(number)       one of them
//   slot(number, row)   which of the row's picks that expert is
//   weights             of each row's picks, and negative for an expert that the device lacks
record Routing { settle: fn, visits: fn, visit: fn, slot: fn, weights: tensor<f32>[MAX_ROWS, USED] }

const ROUTING_BYTES = MAX_ROWS * (4 * ROOM + 8 * USED) + if MAX_ROWS == 1 { 0 } else { (MAX_ROWS + 4) * 32 * PER_LANE }

// Choosing is a little quicker if nothing reads the weights.
fn open_routing(experts: HOME.Experts, weighted: bool) -> Routing {
  shared room: tensor<i32>[MAX_ROWS, ROOM]
  shared weights: tensor<f32>[MAX_ROWS, USED]
  shared visited: tensor<i32>[MAX_ROWS * USED]
  fn pick_for(scores: tensor<f32>[_, _], row: i32) -> i32 {
    let pick = choose(scores[row], room[row])
    if weighted && ctx.lane < USED { weights[row, ctx.lane] = where(HOME.holds(experts, pick.expert), pick.weight, -1.0) }
    return pick.expert
  }

  if MAX_ROWS == 1 {
    fn settle(scores: tensor<f32>[_, _], rows: i32) {
      if ctx.warp == 0 {
        let expert = pick_for(scores, 0)
        if ctx.lane < USED { visited[ctx.lane] = expert }
      }
      barrier()
    }
    fn visits() -> int { return USED }
    fn visit(number: i32) -> Visit { return Visit(visited[number], u32(HOME.holds(experts, visited[number]))) }
    fn slot(number: i32, row: i32) -> i32 { return number }
    return Routing(settle, visits, visit, slot, weights)
  }

  shared rows_of: tensor<u32>[32 * PER_LANE]
  shared slots: tensor<u8>[MAX_ROWS, COUNT]
  shared count: tensor<i32>[1]
  fn settle(scores: tensor<f32>[_, _], rows: i32) {
    for expert in range(ctx.thread, 32 * PER_LANE, ctx.threads) { rows_of[expert] = 0 }
    barrier()
    for<unroll 1> row in range(ctx.warp, rows, ctx.warps) {
      let expert = pick_for(scores, row)
      if ctx.lane < USED {
        if HOME.holds(experts, expert) { atomic_or(rows_of[expert], u32(1 << row)) }
        slots[row, expert] = u8(ctx.lane)
      }
    }
    barrier()
    if ctx.warp == 0 {
      var end = 0
      for<unroll> first in range(0, COUNT, ctx.lanes) {
        let is_picked = rows_of[first + ctx.lane] != 0
        let picked = ballot(is_picked)
        if is_picked { visited[end + lanes_before(picked)] = first + ctx.lane }
        end += i32(count_ones(picked))
      }
      if ctx.lane == 0 { count[0] = end }
    }
    barrier()
  }
  fn visits() -> i32 { return count[0] }
  fn visit(number: i32) -> Visit { return Visit(visited[number], rows_of[visited[number]]) }
  fn slot(number: i32, row: i32) -> i32 { return i32(slots[row, visited[number]]) }
  return Routing(settle, visits, visit, slot, weights)
}
