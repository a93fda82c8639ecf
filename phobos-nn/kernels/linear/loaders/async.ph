// The `cp.async` loader. Each warp keeps a ring of its own, and refills the buffer that it has just read.

import "loader.ph"

const PRODUCER_WARPS = 0
const MAX_DEPTH = 4

fn open(plan: LoadPlan, space: tensor<u32>[_]) -> Loader {
  const DEPTH = min(len(space) / (plan.warps * plan.slice_words), MAX_DEPTH)
  let ring = space as tensor<u32>[plan.warps, DEPTH, plan.slice_words]
  let iters = plan.begin()

  fn request(iter: i32) {
    fn copy(words: tensor<u32>[_], count: i32) {
      for<unroll> base in range(0, plan.slice_words, 4 * ctx.lanes) {
        let at = base + 4 * ctx.lane
        if at < count { copy_async(ring[ctx.warp, iter % DEPTH, at :+ 4], words[at :+ 4]) }
      }
    }
    if iter < iters { plan.locate(iter, ctx.warp, 1, copy) }
    copy_commit()
  }
  if ctx.warp < plan.warps {
    for<unroll 1> iter in range(0, DEPTH) { request(iter) }
  }

  fn next(iter: i32, slice_words: int, use: fn) {
    copy_wait(DEPTH - 1)
    sync_warp()
    use(ring[ctx.warp, iter % DEPTH], false)
    sync_warp()
    request(iter + DEPTH)
  }
  return Loader(next)
}
