// Greedy sampling: best[row] = max over tokens of argmax_key(logit, token). `best` must start as zero. `group_maxima`
// gets each group's largest logit, for `sample.ph`.

import "argmax_key.ph"
import "constants.ph"

const WARPS = 8

@launch(32 * WARPS)
@aligned(PITCH = 16)
@grid(ceil_div(GROUPS, WARPS), ROWS)
kernel greedy(
  logits: tensor<f32>[ROWS, PITCH],
  vocabulary: i32,
  best: tensor<u64>[ROWS],
  group_maxima: tensor<f32>[ROWS, GROUPS],
) {
  allow_next()
  wait_for_previous()
  let row = ctx.block.y
  let group = ctx.block.x * WARPS + ctx.warp
  let first = group * GROUP + ctx.lane * PER_LANE
  var key = u64(0)
  var group_max = -INFINITY
  if first < PITCH {
    let mine = load(logits[row, first :+ PER_LANE])
    key = max([where(first + i < vocabulary, argmax_key(mine[i], first + i), 0) for i in range(0, PER_LANE)])
    group_max = max([where(first + i < vocabulary, mine[i], -INFINITY) for i in range(0, PER_LANE)])
  }
  group_max = max<over ctx.lane>(group_max)
  if ctx.lane == 0 && group < GROUPS { group_maxima[row, group] = group_max }
  key = max<over ctx.thread>(key)
  if ctx.thread == 0 { atomic_max(best[row], key) }
}
