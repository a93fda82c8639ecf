// Chooses the experts of many rows, a warp to a row.

import "experts/choose.ph"

const WARPS = 4

@launch(32 * WARPS)
@grid(ceil_div(ROWS, WARPS))
kernel experts_choose(scores: tensor<f32>[ROWS, SCORE_PITCH], picks: tensor<i32>[ROWS, USED], weights: tensor<f32>[ROWS, USED]) {
  allow_next()
  shared room: tensor<i32>[WARPS, ROOM]
  let row = ctx.block.x * WARPS + ctx.warp
  wait_for_previous()
  if row >= ROWS { return }
  let pick = choose(scores[row], room[ctx.warp])
  if ctx.lane < USED {
    picks[row, ctx.lane] = pick.expert
    weights[row, ctx.lane] = pick.weight
  }
}
