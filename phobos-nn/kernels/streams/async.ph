// Each warp keeps a ring of its own, and copies a later turn into the slot that it has just read.

import "stream.ph"

const LOADERS = 0
const MOST_TURNS = 4

fn open(source: Source, space: tensor<u32>[_]) -> Stream {
  const SLOTS = min(len(space) / (source.warps * source.span_words), MOST_TURNS)
  let ring = space as tensor<u32>[source.warps, SLOTS, source.span_words]
  let turns = source.begin()

  fn request(turn: i32) {
    fn copy(words: tensor<u32>[_], count: i32) {
      for<unroll> base in range(0, source.span_words, 4 * ctx.lanes) {
        let at = base + 4 * ctx.lane
        if at < count { copy_async(ring[ctx.warp, turn % SLOTS, at :+ 4], words[at :+ 4]) }
      }
    }
    if turn < turns { source.locate(turn, ctx.warp, 1, copy) }
    copy_commit()
  }
  if ctx.warp < source.warps {
    for<unroll 1> turn in range(0, SLOTS) { request(turn) }
  }

  fn next(turn: i32, span_words: int, use: fn) {
    copy_wait(SLOTS - 1)
    sync_warp()
    use(ring[ctx.warp, turn % SLOTS], false)
    sync_warp()
    request(turn + SLOTS)
  }
  return Stream(next)
}
