// The interface of a matvec's weight loader. In each iteration every consumer warp reads one K slice of a strip. The
// files beside this one prefetch those in whichever way the chip allows, and each has:
//   PRODUCER_WARPS                  the warps that it needs besides the consumers
//   MAX_DEPTH                       the iterations that it would hold, given the room
//   open(plan, space) -> Loader     starts loading, into `space`: words of shared memory

// The whole block calls begin(), which gives the number of iterations, just before the first is located.
// locate(iter, warp, warps, visit) calls visit(words, count) with the slices of that many warps from `warp`, which are
// contiguous. `count` is short, or 0, at the matrix's edge. No slice is over `slice_words` long. `copy_warps` warps
// share a bulk copy. `queue` is a cache line, at first zero, that the blocks with this index in all stages share.
record LoadPlan {
  begin: fn
  warps: int
  copy_warps: int
  slice_words: int
  locate: fn
  queue: tensor<u64>[_]
  failed: tensor<u32>[1]
}

// next(iter, slice_words, use) calls use(words, in_global) with the warp's slice, in shared or in global memory. Every
// consumer warp takes every iteration, in order. A producer warp returns from `open` only once it has issued all its
// loads.
record Loader { next: fn }
