// Top-k routing for many rows, a warp to a row.

import "top_k.ph"

const WARPS = 4

@launch(32 * WARPS)
@grid(ceil_div(ROWS, WARPS))
kernel experts_route(
  scores: tensor<f32>[ROWS, SCORE_PITCH],
  topk_ids: tensor<i32>[ROWS, TOP_K],
  topk_weights: tensor<f32>[ROWS, TOP_K],
) {
  allow_next()
  shared scratch: tensor<i32>[WARPS, TOP_K_SCRATCH]
  let row = ctx.block.x * WARPS + ctx.warp
  wait_for_previous()
  if row >= ROWS { return }
  let pick = top_k(scores[row], scratch[ctx.warp])
  if ctx.lane < TOP_K {
    topk_ids[row, ctx.lane] = pick.expert
    topk_weights[row, ctx.lane] = pick.weight
  }
}
