// How a decode stage gets its weights. Work comes in turns, in each of which every warp reads one span of
// a strip. The files beside this one fetch ahead in whichever way the chip allows, and each has:
//   LOADERS                   the warps that it needs besides those that compute
//   MOST_TURNS                the turns that it would hold, given the room
//   open(source, space) -> Stream    starts fetching, into `space`: words of shared memory

// The whole block calls begin(), which gives the number of turns, just before the first is located.
// locate(turn, warp, warps, visit) calls visit(words, count) with the spans of that many warps from `warp`,
// which are contiguous. `count` is short, or 0, at the matrix's edge. No span is over `span_words` long.
// `queue` is a line of memory, at first zero, that the blocks of this number in all stages share.
record Source {
  begin: fn
  warps: int
  crew: int
  span_words: int
  locate: fn
  queue: tensor<u64>[_]
  failed: tensor<u32>[1]
}

// next(turn, span_words, use) calls use(words, streamed) with the warp's span, which lies in global memory
// if `streamed`. Every computing warp takes every turn, in order. A loader gets its stream only once it has
// issued all its loads.
record Stream { next: fn }
