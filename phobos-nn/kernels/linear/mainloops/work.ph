// The interface of a GEMM mainloop. Each of the other files here has:
//   threads(tile_n), blocks_per_sm(tile_n)
//   run(tile_n, activations, each_work_item, epilogue, failed)
//
// each_work_item(visit) is the tile scheduler: it calls visit(work) for each of the block's work items.
// epilogue(work, strip, sums) gets a warp's accumulators. `run` waits for the previous stage only after it has issued
// its first loads of weights.

import "../../quant/layout.ph"
import "../constants.ph"
import "../matrix.ph"

const K_CHUNKS = ceil_div(INPUTS, K_CHUNK)

// K chunks `from` up to `to` of one tile. Only the tile's first `rows` rows matter, and the epilogue may get sums for
// few more. `tile` is for the scheduler's own use.
record WorkItem { part: Part, first_strip: i32, first_row: i32, rows: any, from: i32, to: i32, tile: i32 }

fn first_unit(work: WorkItem) -> i32 { return work.from * (K_CHUNK / work.part.FORMAT.COLUMNS) }
fn end_unit(work: WorkItem) -> i32 {
  return min(work.to * (K_CHUNK / work.part.FORMAT.COLUMNS), units(work.part.FORMAT))
}

// Registers hold only the next unit, which is too little to keep the memory busy when rows are few. So each warp
// prefetches about this much of its strip into L2.
const WORDS_AHEAD = 1536
const LINE_WORDS = 32

// `strip` is a strip's units, of which `unit` is about to be multiplied.
fn prefetch_weights(work: WorkItem, strip: tensor<u32>[_, _], unit: i32) {
  const WORDS = unit_words(work.part.FORMAT)
  let words = strip as tensor<u32>[units(work.part.FORMAT) * WORDS]
  let at = unit * WORDS + WORDS_AHEAD + ctx.lane * LINE_WORDS
  if ctx.lane * LINE_WORDS < WORDS && at < end_unit(work) * WORDS { prefetch(words[at]) }
}

fn start_prefetching(work: WorkItem, strip: tensor<u32>[_, _]) {
  const WORDS = unit_words(work.part.FORMAT)
  let words = strip as tensor<u32>[units(work.part.FORMAT) * WORDS]
  for<unroll> base in range(0, WORDS_AHEAD, ctx.lanes * LINE_WORDS) {
    let ahead = base + ctx.lane * LINE_WORDS
    let at = first_unit(work) * WORDS + ahead
    if ahead < WORDS_AHEAD && at < end_unit(work) * WORDS { prefetch(words[at]) }
  }
}
