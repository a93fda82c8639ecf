// The loader for chips with no async copy. Each warp loads its slice into registers an iteration ahead, and passes it
// through shared memory. Where there is no room for that, it loads the slice when it needs it. Either way the slice has
// been prefetched into L2.

import "loader.ph"

const PRODUCER_WARPS = 0
const MAX_DEPTH = 1
// How many iterations ahead a slice is prefetched. These chips have under 100 KB of L2 for each SM.
const PREFETCH_ITERS = 2
// A prefetch brings at least this many words.
const LINE_WORDS = 16

fn prefetch_iter(plan: LoadPlan, iter: i32, iters: i32) {
  fn touch(words: tensor<u32>[_], count: i32) {
    for<unroll> base in range(0, plan.slice_words, LINE_WORDS * ctx.lanes) {
      let at = base + LINE_WORDS * ctx.lane
      if at < count { prefetch(words[at]) }
    }
  }
  if iter < iters { plan.locate(iter, ctx.warp, 1, touch) }
}

fn open(plan: LoadPlan, space: tensor<u32>[_]) -> Loader {
  let iters = plan.begin()
  const STAGED = len(space) >= plan.warps * plan.slice_words
  const RUNS = ceil_div(plan.slice_words, 4 * ctx.lanes)
  var held: vec<u32, RUNS, 4> = 0
  fn word(run: int) -> i32 { return 4 * (run * ctx.lanes + ctx.lane) }

  fn request(iter: i32) {
    fn fetch(words: tensor<u32>[_], count: i32) {
      for<unroll> run in range(0, RUNS) {
        if word(run) < count { held[run] = load<stream>(words[word(run) :+ 4]) }
      }
    }
    if STAGED && iter < iters { plan.locate(iter, ctx.warp, 1, fetch) }
  }
  if ctx.warp < plan.warps {
    request(0)
    for<unroll 1> iter in range(i32(STAGED), PREFETCH_ITERS) { prefetch_iter(plan, iter, iters) }
  }

  fn next(iter: i32, slice_words: int, use: fn) {
    prefetch_iter(plan, iter + PREFETCH_ITERS, iters)
    if STAGED {
      let buffer = (space as tensor<u32>[plan.warps, plan.slice_words])[ctx.warp]
      sync_warp()
      for<unroll> run in range(0, RUNS) {
        if word(run) < plan.slice_words { store(buffer[word(run) :+ 4], held[run]) }
      }
      sync_warp()
      request(iter + 1)
      use(buffer, false)
    } else {
      fn pass_on(words: tensor<u32>[_], count: i32) { use(words, true) }
      plan.locate(iter, ctx.warp, 1, pass_on)
    }
  }
  return Loader(next)
}
