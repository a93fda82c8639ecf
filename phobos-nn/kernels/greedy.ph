// Finds each row's likeliest token. `best` starts as zero, and ends as the largest of all tokens' ranks.

const PER_THREAD = 8
const THREADS = 256

// Orders tokens by logit, and equal ones by the lower id. A NaN outranks all, so that the host sees it.
fn rank(logit: f32, token: i32) -> u64 {
  let bits = where(logit == 0.0, 0, logit as i32)
  let ordered = where(logit != logit, 0xffffffff, (bits ^ bits >> 31 & 0x7fffffff) as u32 ^ 0x80000000)
  return u64(ordered) << 32 | u64(~u32(token))
}

@launch(THREADS)
@aligned(PITCH = 16)
@grid(ceil_div(PITCH, THREADS * PER_THREAD), ROWS)
kernel greedy(logits: tensor<f32>[ROWS, PITCH], vocabulary: i32, best: tensor<u64>[ROWS]) {
  allow_next()
  wait_for_previous()
  let first = (ctx.block.x * THREADS + ctx.thread) * PER_THREAD
  var top = u64(0)
  if first < PITCH {
    let mine = load(logits[ctx.block.y, first :+ PER_THREAD])
    top = max([where(first + i < vocabulary, rank(mine[i], first + i), 0) for i in range(0, PER_THREAD)])
  }
  top = max<over ctx.thread>(top)
  if ctx.thread == 0 { atomic_max(best[ctx.block.y], top) }
}
