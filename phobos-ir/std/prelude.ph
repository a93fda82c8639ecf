// What every file can use without an import.

const LOG2_E = 1.4426950408889634
const PI = 3.141592653589793

fn exp(x: any) -> any { return exp2(x * LOG2_E) }
fn log(x: any) -> any { return log2(x) * (1.0 / LOG2_E) }

// For a count that is not negative. Literals give a literal.
fn ceil_div(count: any, size: any) -> any { return (count + (size - 1)) / size }

// Keeps the diagonal and what lies below it.
fn tril<T, ROWS, COLUMNS>(x: tile<T>[ROWS, COLUMNS]) -> tile<T>[ROWS, COLUMNS] {
  return where(iota(ROWS, COLUMNS, 1) <= iota(ROWS, COLUMNS, 0), x, 0)
}

// Marks a scalar as each thread's own, for an atomic that all threads are meant to repeat. It costs nothing.
fn per_thread<T>(x: T) -> T { return where(ctx.lane < ctx.lanes, x, T(0)) }

fn add<T>(a: T, b: T) -> T { return a + b }

// Combines the values of the lanes whose numbers differ only in the bits of `mask`. Each gets the result.
fn combine_lanes<T>(value: T, combine: fn, mask: int) -> T {
  var total = value
  for<unroll> bit in range(0, 5) {
    if mask & (1 << bit) != 0 { total = combine(total, shuffle_xor(total, 1 << bit)) }
  }
  return total
}

// Combines one scalar from each thread of the block. Each gets the result.
fn combine_threads<T>(value: T, combine: fn) -> T {
  shared by_warp: tensor<T>[ctx.warps]
  let mine = combine_lanes(value, combine, 31)
  if ctx.lane == 0 { by_warp[ctx.warp] = mine }
  barrier()
  var total = by_warp[0]
  for<unroll> warp in range(1, ctx.warps) { total = combine(total, by_warp[warp]) }
  // A loop may come back here and write again.
  barrier()
  return total
}

// `sum<over ctx.lane>(x)` calls `sum_over_lanes(x)`, and so on.
fn sum_over_lanes<T>(x: T) -> T { return combine_lanes(x, add, 31) }
fn max_over_lanes<T>(x: T) -> T { return combine_lanes(x, max, 31) }
fn min_over_lanes<T>(x: T) -> T { return combine_lanes(x, min, 31) }
fn any_over_lanes(x: bool) -> bool { return ballot(x) != 0 }
fn all_over_lanes(x: bool) -> bool { return ballot(!x) == 0 }

// The first lane that holds the largest value.
fn argmax_over_lanes<T>(x: T) -> i32 {
  return min_over_lanes(where(x == max_over_lanes(x), ctx.lane, ctx.lanes - 1))
}

fn sum_over_threads<T>(x: T) -> T { return combine_threads(x, add) }
fn max_over_threads<T>(x: T) -> T { return combine_threads(x, max) }
fn min_over_threads<T>(x: T) -> T { return combine_threads(x, min) }
fn any_over_threads(x: bool) -> bool { return max_over_threads(i32(x)) == 1 }
fn all_over_threads(x: bool) -> bool { return min_over_threads(i32(x)) == 1 }

// The first thread that holds the largest value.
fn argmax_over_threads<T>(x: T) -> i32 {
  return min_over_threads(where(x == max_over_threads(x), ctx.thread, ctx.threads - 1))
}

// Waits for every block of the grid, and makes what they wrote before it visible. It gives up after some
// seconds and gives `false`, as every later wait of the launch then does at once.
fn grid_barrier() -> bool { return grid_wait(grid_arrive()) }

// The first half of `grid_barrier`. The block must give the result to `grid_wait` before it arrives again.
fn grid_arrive() -> u32 {
  barrier()
  var ticket: u32 = 0
  if ctx.thread == 0 {
    // The shares add up to 2^31, so the last arrival flips the top bit and leaves the rest as they were.
    let others = u32(ctx.blocks.x * ctx.blocks.y * ctx.blocks.z - 1)
    let share = where((ctx.block.x | ctx.block.y | ctx.block.z) == 0, 0x80000000 - others, 1)
    ticket = atomic_add<release>(grid_barrier_state()[0], share)
  }
  return ticket
}

fn grid_wait(ticket: u32) -> bool {
  const PATIENCE = 1 << 24
  shared met: tensor<u32>[1]
  if ctx.thread == 0 {
    // The count of arrivals, and whether any wait has expired.
    let state = grid_barrier_state()
    var expired = true
    for<unroll 1> tries in range(0, PATIENCE) {
      let seen = load<relaxed>(state)
      if seen[1] != 0 || (seen[0] ^ ticket) >> 31 != 0 {
        expired = seen[1] != 0
        break
      }
    }
    if expired { store<relaxed>(state[1], 1) }
    fence()
    met[0] = u32(!expired)
  }
  barrier()
  return met[0] != 0
}

// Each lane gets the sum of its own value and those of the lanes before it.
fn cumsum_over_lanes<T>(x: T) -> T {
  var total = x
  for<unroll> bit in range(0, 5) { total += where(ctx.lane >= 1 << bit, shuffle_up(total, 1 << bit), 0) }
  return total
}

fn cumsum_over_threads<T>(x: T) -> T {
  shared by_warp: tensor<T>[ctx.warps]
  var total = cumsum_over_lanes(x)
  if ctx.lane == ctx.lanes - 1 { by_warp[ctx.warp] = total }
  barrier()
  for<unroll> warp in range(0, ctx.warps - 1) { total += where(warp < ctx.warp, by_warp[warp], 0) }
  barrier()
  return total
}

// The builtins `cumsum` and `gather` choose among the functions from here on. The compiler puts no barrier
// inside an `if` on the thread, which is why these have one around their loops.

fn cumsum_of_vector<T, N>(x: vec<T, N>) -> vec<T, N> {
  var sums = x
  for<unroll> i in range(1, N) { sums[i] += sums[i - 1] }
  return sums
}

// A thread to a column if there are many, and otherwise a warp.
fn cumsum_of_tile<T, ROWS, COLUMNS>(x: tile<T>[ROWS, COLUMNS]) -> tile<T>[ROWS, COLUMNS] {
  var sums = x
  var above = T(0)
  if COLUMNS >= ctx.lanes {
    if ctx.thread < COLUMNS {
      for column in range(ctx.thread, COLUMNS, ctx.threads) {
        above = 0
        for row in range(0, ROWS) { above += sums[row, column]; sums[row, column] = above }
      }
    }
  } else if ctx.warp < COLUMNS {
    for column in range(ctx.warp, COLUMNS, ctx.warps) {
      above = 0
      for top in range(0, ROWS, ctx.lanes) {
        let row = top + ctx.lane
        let total = above + cumsum_over_lanes(if row < ROWS { sums[row, column] } else { T(0) })
        if row < ROWS { sums[row, column] = total }
        above = shuffle(total, ctx.lanes - 1)
      }
    }
  }
  return sums
}

fn gather_by<I, ROWS, COLUMNS>(read: fn, T: type, positions: tile<I>[ROWS, COLUMNS]) -> tile<T>[ROWS, COLUMNS] {
  var wanted = positions
  var gathered: tile<T>[ROWS, COLUMNS] = T(0)
  if ctx.thread < ROWS * COLUMNS {
    for at in range(ctx.thread, ROWS * COLUMNS, ctx.threads) {
      gathered[at / COLUMNS, at % COLUMNS] = read(wanted[at / COLUMNS, at % COLUMNS])
    }
  }
  return gathered
}

fn gather_from_row<T>(source: tensor<T>[LENGTH], indices: any) -> any {
  fn read(at: any) -> T { return if u64(at) < u64(LENGTH) { source[i32(at)] } else { T(0) } }
  return gather_by(read, T, indices)
}

fn gather_from_matrix<T>(source: tensor<T>[HEIGHT, WIDTH], rows: any, columns: any) -> any {
  fn read(at: i64) -> T { return if at >= 0 { source[i32(at >> 32), i32(at)] } else { T(0) } }
  let inside = u64(rows) < u64(HEIGHT) && u64(columns) < u64(WIDTH)
  return gather_by(read, T, where(inside, i64(rows) << 32 | i64(columns), -1))
}
