// Finds each row's likeliest token. `best` starts as zero, and ends as the largest of all tokens' ranks.
// `peaks` gets each group's largest logit, for `sample.ph`.

import "ranks.ph"

const WARPS = 8

@launch(32 * WARPS)
@aligned(PITCH = 16)
@grid(ceil_div(GROUPS, WARPS), ROWS)
kernel greedy(
  logits: tensor<f32>[ROWS, PITCH],
  vocabulary: i32,
  best: tensor<u64>[ROWS],
  peaks: tensor<f32>[ROWS, GROUPS],
) {
  allow_next()
  wait_for_previous()
  let row = ctx.block.y
  let group = ctx.block.x * WARPS + ctx.warp
  let first = group * GROUP + ctx.lane * PER_LANE
  var top = u64(0)
  var peak = -INFINITY
  if first < PITCH {
    let mine = load(logits[row, first :+ PER_LANE])
    top = max([where(first + i < vocabulary, rank_of(mine[i], first + i), 0) for i in range(0, PER_LANE)])
    peak = max([where(first + i < vocabulary, mine[i], -INFINITY) for i in range(0, PER_LANE)])
  }
  peak = max<over ctx.lane>(peak)
  if ctx.lane == 0 && group < GROUPS { peaks[row, group] = peak }
  top = max<over ctx.thread>(top)
  if ctx.thread == 0 { atomic_max(best[row], top) }
}
