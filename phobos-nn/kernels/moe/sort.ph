// A counting sort of the picks by expert, which also lists the tiles of the grouped GEMM: see `sorted_rows.ph`. It is
// one block, with a thread for each expert.

import "constants.ph"

param TILE_N

const THREADS = MAX_EXPERTS
// The picks that a thread loads at once.
const AT_ONCE = 8

@launch(THREADS)
@grid(1)
kernel experts_sort(
  topk_ids: tensor<i32>[PICKS],
  sorted_rows: tensor<i32>[PICKS],
  tiles: tensor<i32>[TILES, TILE_WORDS],
) {
  shared counts: tensor<i32>[THREADS]
  shared listed: tensor<i32>[1]
  fn each_pick(visit: fn) {
    for<unroll 1> first in range(ctx.thread, PICKS, AT_ONCE * THREADS) {
      let experts = [topk_ids[min(first + i * THREADS, PICKS - 1)] for i in range(0, AT_ONCE)]
      for<unroll> i in range(0, AT_ONCE) {
        if first + i * THREADS < PICKS { visit(first + i * THREADS, experts[i]) }
      }
    }
  }

  counts[ctx.thread] = 0
  barrier()
  wait_for_previous()
  // Only now, since the GEMMs read their weights as read-only, and `offload/fetch.ph` may be writing them.
  allow_next()
  fn count(pick: i32, expert: i32) { atomic_add(counts[expert], 1) }
  each_pick(count)
  barrier()

  let rows = counts[ctx.thread]
  let padded_rows = ceil_div(rows, SORT_ALIGNMENT) * SORT_ALIGNMENT
  let own_tiles = ceil_div(rows, TILE_N)
  let ends = cumsum<over ctx.thread>(i64(padded_rows) << 32 | i64(own_tiles))
  let first_row = i32(ends >> 32) - padded_rows
  counts[ctx.thread] = first_row
  if ctx.thread == THREADS - 1 { listed[0] = i32(ends) }
  for<unroll 1> tile in range(0, own_tiles) {
    let before = tile * TILE_N
    store(tiles[i32(ends) - own_tiles + tile], [ctx.thread, first_row + before, min(rows - before, TILE_N), 0])
  }
  barrier()

  for<unroll 1> tile in range(listed[0] + ctx.thread, TILES, THREADS) { store(tiles[tile], vec<i32, TILE_WORDS>(0)) }
  fn assign_row(pick: i32, expert: i32) { sorted_rows[pick] = atomic_add(counts[expert], 1) }
  each_pick(assign_row)
}
