// Attention for a few rows. A block takes up to 8 query heads of one KV head, and its warps take turns
// along the context. A long context is also split between blocks, and the last to finish merges their
// results in a fixed order.

import "attention/cache.ph"
import "attention/flash.ph"
import "pass.ph"

const WARPS = 4
const ROUND = WARPS * STRIDE
const CREW = min(GROUP, 8)
const CREWS_PER_KV_HEAD = ceil_div(GROUP, CREW)
const CREWS = KV_HEADS * CREWS_PER_KV_HEAD
// Merging through global memory costs about as much as two rounds.
const ROUNDS_UNSPLIT = 2

// A head's result so far is its mixed values and then its top score and total, padded to 16 bytes.
const RESULT = HEAD + 4

// Merges four dimensions of some results.
fn merge(results: tensor<f32>[_, RESULT], count: i32, dimension: i32) -> Softmax {
  var merged = Softmax(f32(NO_SCORE), f32(0.0), vec<f32, 4>(0.0))
  for<unroll 4> i in range(0, count) {
    let stats = load(results[i, HEAD :+ 2])
    let top = max(merged.top, stats[0])
    let fades = exp2([merged.top, stats[0]] - top)
    let mixed = merged.mixed * fades[0] + load(results[i, dimension :+ 4]) * fades[1]
    merged = Softmax(top, merged.total * fades[0] + stats[1] * fades[1], mixed)
  }
  return merged
}

// Blocks past CREWS * SPLITS only hold their place on an SM, which keeps later stages spread evenly.
// `arrived` is zero between launches.
@launch(32 * WARPS, 2, 224)
kernel attend_decode(
  queries: tensor<f16>[ROWS, HEADS, HEAD],
  cache: tensor<f16>[_, KV_HEADS, PAGE_HALVES],
  places: tensor<i32>[ROWS, 4],
  tables: tensor<i32>[_],
  by_block: tensor<f32>[ROWS, HEADS, SPLITS, RESULT],
  arrived: tensor<i32>[ROWS, HEADS],
  attended: tensor<f32>[ROWS, HEADS, HEAD],
) {
  allow_next()
  let row = ctx.block.y
  let split = ctx.block.x / CREWS
  let kv_head = ctx.block.x % CREWS / CREWS_PER_KV_HEAD
  let skipped = ctx.block.x % CREWS_PER_KV_HEAD * CREW
  let first_head = kv_head * GROUP + skipped
  let heads = min(GROUP - skipped, CREW)
  let place = load(places[row])
  let position = place[POSITION]
  let rounds = position / ROUND + 1
  let splits = where(rounds <= ROUNDS_UNSPLIT, 1, min(rounds, min(SPLITS, ctx.blocks.x / CREWS)))
  if split >= splits {
    wait_for_previous()
    return
  }

  // Starts a stride on its way to L2, and gives its page.
  fn look_ahead(first: i32) -> i32 {
    if first > position { return 0 }
    let page = tables[place[TABLE] + first / PAGE]
    let stride = cache[page, kv_head, first % PAGE * 2 * HEAD :+ STRIDE * 2 * HEAD]
    for<unroll> line in range(0, STRIDE * 2 * HEAD, 64 * ctx.lanes) {
      prefetch(stride[min(line + 64 * ctx.lane, len(stride) - 64)])
    }
    return page
  }
  let start = split * ROUND + ctx.warp * STRIDE
  var page = look_ahead(start)
  var next_page = look_ahead(start + splits * ROUND)
  wait_for_previous()

  let query = [load_query(queries[row, first_head + min(ctx.lane / 4, heads - 1)])]
  var softmax = empty_softmax(1)
  for<unroll 1> first in range(start, position + 1, splits * ROUND) {
    absorb(softmax, query, cache[page, kv_head], first, Horizon([position], position), masked = true)
    page = next_page
    next_page = look_ahead(first + 2 * splits * ROUND)
  }

  shared by_warp: tensor<f32>[8, WARPS, RESULT]
  let total = combine_lanes(softmax.total[0], add, mask = 3)
  if ctx.lane % 4 == 0 { store(by_warp[ctx.lane / 4, ctx.warp, HEAD :+ 2], [softmax.top[0], total]) }
  for<unroll> i in range(0, 2) {
    let head = ctx.lane % 4 * 2 + i
    if head >= heads { continue }
    for<unroll> chunk in range(0, CHUNKS) {
      let mixed = softmax.mixed[0, chunk]
      store(by_warp[head, ctx.warp, 16 * chunk + ctx.lane / 4 * 2 :+ 2], [mixed[i], mixed[2 + i]])
    }
  }
  barrier()

  // Calls visit(head, dimension) for every four dimensions of the block's heads.
  fn each_piece(visit: fn) {
    for<unroll> base in range(0, CREW * HEAD, 4 * ctx.threads) {
      let at = base + 4 * ctx.thread
      if at < heads * HEAD { visit(at / HEAD, at % HEAD) }
    }
  }
  fn conclude(head: i32, dimension: i32, merged: Softmax) {
    store(attended[row, first_head + head, dimension :+ 4], merged.mixed * reciprocal(merged.total))
  }
  fn merge_warps(head: i32, dimension: i32) {
    let merged = merge(by_warp[head], WARPS, dimension)
    if splits == 1 {
      conclude(head, dimension, merged)
      return
    }
    let result = by_block[row, first_head + head, split]
    store(result[dimension :+ 4], merged.mixed)
    if dimension == 0 { store(result[HEAD :+ 2], [merged.top, merged.total]) }
  }
  each_piece(merge_warps)
  if splits == 1 { return }

  shared before: tensor<i32>[1]
  barrier()
  if ctx.thread == 0 { before[0] = atomic_add<acquire_release>(arrived[row, first_head], 1) }
  barrier()
  if before[0] != splits - 1 { return }
  if ctx.thread == 0 { store<relaxed>(arrived[row, first_head], 0) }
  fn merge_blocks(head: i32, dimension: i32) {
    conclude(head, dimension, merge(by_block[row, first_head + head], splits, dimension))
  }
  each_piece(merge_blocks)
}
