// Each warp loads its span straight into registers, while the other warps compute.

import "stream.ph"

const LOADERS = 0

fn open(source: Source, bytes: int) -> Stream {
  fn next(turn: i32, span_words: int, use: fn) {
    fn pass_on(words: tensor<u32>[_], count: i32) { use(words, true) }
    source.locate(turn, ctx.warp, 1, pass_on)
  }
  return Stream(next)
}
