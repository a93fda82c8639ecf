// Each warp loads its span into registers a turn ahead, and passes it through shared memory. Where there is no room
// for that, it loads the span when it needs it. Either way the span is in L2 by then.

import "stream.ph"

const LOADERS = 0
const MOST_TURNS = 1
// How many turns ahead a span is sent to L2. These chips have under 100 KB of it for each SM.
const PREFETCH_TURNS = 2
// A prefetch brings at least this many.
const LINE_WORDS = 16

fn prefetch_turn(source: Source, turn: i32, turns: i32) {
  fn touch(words: tensor<u32>[_], count: i32) {
    for<unroll> base in range(0, source.span_words, LINE_WORDS * ctx.lanes) {
      let at = base + LINE_WORDS * ctx.lane
      if at < count { prefetch(words[at]) }
    }
  }
  if turn < turns { source.locate(turn, ctx.warp, 1, touch) }
}

fn open(source: Source, space: tensor<u32>[_]) -> Stream {
  let turns = source.begin()
  const STAGED = len(space) >= source.warps * source.span_words
  const RUNS = ceil_div(source.span_words, 4 * ctx.lanes)
  var held: vec<u32, RUNS, 4> = 0
  fn word(run: int) -> i32 { return 4 * (run * ctx.lanes + ctx.lane) }

  fn request(turn: i32) {
    fn fetch(words: tensor<u32>[_], count: i32) {
      for<unroll> run in range(0, RUNS) {
        if word(run) < count { held[run] = load<stream>(words[word(run) :+ 4]) }
      }
    }
    if STAGED && turn < turns { source.locate(turn, ctx.warp, 1, fetch) }
  }
  if ctx.warp < source.warps {
    request(0)
    for<unroll 1> turn in range(i32(STAGED), PREFETCH_TURNS) { prefetch_turn(source, turn, turns) }
  }

  fn next(turn: i32, span_words: int, use: fn) {
    prefetch_turn(source, turn + PREFETCH_TURNS, turns)
    if STAGED {
      let slot = (space as tensor<u32>[source.warps, source.span_words])[ctx.warp]
      sync_warp()
      for<unroll> run in range(0, RUNS) {
        if word(run) < source.span_words { store(slot[word(run) :+ 4], held[run]) }
      }
      sync_warp()
      request(turn + 1)
      use(slot, false)
    } else {
      fn pass_on(words: tensor<u32>[_], count: i32) { use(words, true) }
      source.locate(turn, ctx.warp, 1, pass_on)
    }
  }
  return Stream(next)
}
