// Seats the picks by expert, and lists the tiles. It is one block, with a thread for each expert.

import "experts/seats.ph"

param TILE_ROWS

const THREADS = 512
// The picks that a thread loads at once.
const AT_ONCE = 8

@launch(THREADS)
@grid(1)
kernel experts_sort(picks: tensor<i32>[PICKS], seats: tensor<i32>[PICKS], tiles: tensor<i32>[TILES, 4]) {
  shared tally: tensor<i32>[THREADS]
  shared listed: tensor<i32>[1]
  fn each_pick(visit: fn) {
    for<unroll 1> first in range(ctx.thread, PICKS, AT_ONCE * THREADS) {
      let experts = [picks[min(first + i * THREADS, PICKS - 1)] for i in range(0, AT_ONCE)]
      for<unroll> i in range(0, AT_ONCE) {
        if first + i * THREADS < PICKS { visit(first + i * THREADS, experts[i]) }
      }
    }
  }

  tally[ctx.thread] = 0
  barrier()
  wait_for_previous()
  // Only now, since the products take their weights to be read-only, and `experts_fetch.ph` may be writing them.
  allow_next()
  fn count(pick: i32, expert: i32) { atomic_add(tally[expert], 1) }
  each_pick(count)
  barrier()

  let taken = tally[ctx.thread]
  let own_seats = ceil_div(taken, SEAT_ALIGNMENT) * SEAT_ALIGNMENT
  let own_tiles = ceil_div(taken, TILE_ROWS)
  let ends = cumsum<over ctx.thread>(i64(own_seats) << 32 | i64(own_tiles))
  let first_seat = i32(ends >> 32) - own_seats
  tally[ctx.thread] = first_seat
  if ctx.thread == THREADS - 1 { listed[0] = i32(ends) }
  for<unroll 1> tile in range(0, own_tiles) {
    let before = tile * TILE_ROWS
    store(tiles[i32(ends) - own_tiles + tile], [ctx.thread, first_seat + before, min(taken - before, TILE_ROWS), 0])
  }
  barrier()

  for<unroll 1> tile in range(listed[0] + ctx.thread, TILES, THREADS) { store(tiles[tile], vec<i32, 4>(0)) }
  fn seat(pick: i32, expert: i32) { seats[pick] = atomic_add(tally[expert], 1) }
  each_pick(seat)
}
