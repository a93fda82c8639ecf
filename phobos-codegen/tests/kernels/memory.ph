// Loads, stores, atomics and copies.

fn move<T, N>(from: tensor<T>[32, 8, N], to: tensor<T>[32, 8, N]) {
  let t = ctx.thread
  store(to[t, 0, :], load(from[t, 1, :]))
  store(to[t, 1, :], load<read_only>(from[t, 2, :]))
  store(to[t, 2, :], load<stream>(from[t, 3, :]))
  store<relaxed>(to[t, 3, :], load<relaxed>(from[t, 4, :]))
  store<release>(to[t, 4, :], load<acquire>(from[t, 5, :]))
  shared staged: tensor<T>[32, N]
  store(staged[t, :], load(from[t, 6, :]))
  sync_warp()
  store(to[t, 5, :], load(staged[31 - t, :]))
}

fn move_as<T, N>(from: tensor<u8>[4096], to: tensor<u8>[4096], element: T, count: vec<i32, N>) {
  move(from[0] as tensor<T>[32, 8, N], to[0] as tensor<T>[32, 8, N])
}

@launch(32)
@grid(1)
kernel widths(from: tensor<u8>[4096], to: tensor<u8>[9, 4096]) {
  prefetch(from[ctx.thread * 128])
  move_as(from, to[0], u8(0), [0])
  move_as(from, to[1], i8(0), [0, 0])
  move_as(from, to[2], f16(0), [0])
  move_as(from, to[3], u16(0), [0, 0])
  move_as(from, to[4], f32(0), [0, 0])
  move_as(from, to[5], f32(0), [0, 0, 0, 0])
  move_as(from, to[6], f64(0), [0])
  move_as(from, to[7], i64(0), [0, 0])
  move_as(from, to[8], bf16(0), [0, 0, 0, 0, 0, 0, 0, 0])
}

// Each thread has cells of its own, so the old values do not depend on the threads' order.
fn each_atomic<T>(cells: tensor<T>[8], x: T, old: tensor<T>[9]) {
  old[0] = atomic_add(cells[0], x)
  old[1] = atomic_min<acquire>(cells[1], x)
  old[2] = atomic_max<release>(cells[2], x)
  old[3] = atomic_and<acquire_release>(cells[3], x)
  old[4] = atomic_or(cells[4], x)
  old[5] = atomic_xor(cells[5], x)
  old[6] = atomic_swap(cells[6], x)
  let seen = atomic_compare_swap(cells[7], x, x)
  old[7] = seen
  old[8] = atomic_compare_swap<acquire_release>(cells[7], seen, x)
}

// A row holds 8 cells, an operand, and room for 9 old values from each kind of memory.
fn atomics_of<T>(rows: tensor<T>[32, 36]) {
  let t = ctx.thread
  shared near: tensor<T>[32, 8]
  for<unroll> i in range(0, 8) { near[t, i] = rows[t, i] }
  each_atomic(rows[t, 0 :+ 8], rows[t, 8], rows[t, 9 :+ 9])
  each_atomic(near[t], rows[t, 8], rows[t, 18 :+ 9])
  for<unroll> i in range(0, 8) { rows[t, 28 + i] = near[t, i] }
}

@launch(32)
@grid(1)
kernel atomics(
  a: tensor<i32>[32, 36], b: tensor<u32>[32, 36], c: tensor<i64>[32, 36], d: tensor<u64>[32, 36],
  floats: tensor<f32>[32, 2], total: tensor<u32>[1],
) {
  atomics_of(a)
  atomics_of(b)
  atomics_of(c)
  atomics_of(d)
  floats[ctx.thread, 1] = atomic_add(floats[ctx.thread, 0], floats[ctx.thread, 1])
  fence()
  let before = atomic_add(total[0], u32(ctx.thread))
}

@launch(64)
@grid(1)
kernel async_copies(from: tensor<u32>[64, 12], to: tensor<u32>[64, 12]) {
  shared staged: tensor<u32>[64, 12]
  let t = ctx.thread
  copy_async(staged[t, 0 :+ 4], from[63 - t, 4 :+ 4])
  copy_async(staged[t, 4 :+ 4], from[t, 0 :+ 4], t % 3 == 0)
  copy_commit()
  copy_async(staged[t, 8 :+ 2], from[t, 10 :+ 2])
  copy_async(staged[t, 10 :+ 1], from[t, 9 :+ 1])
  copy_async(staged[t, 11 :+ 1], from[t, 8 :+ 1], t % 2 == 0)
  copy_commit()
  copy_wait(1)
  store(to[t, 0 :+ 8], load(staged[t, 0 :+ 8]))
  copy_wait(0)
  barrier()
  store(to[t, 8 :+ 4], load(staged[63 - t, 8 :+ 4]))
}

// One warp feeds a ring of two slots, and the other two add up what passes through it.
@launch(96)
@grid(2)
kernel bulk_ring(from: tensor<u32>[2, 6, 2, 64], to: tensor<u32>[2, 64]) {
  shared full: tensor<u64>[2]
  shared empty: tensor<u64>[2]
  shared ring: tensor<u32>[2, 2, 64]
  if ctx.thread < 2 {
    mbarrier_init(full[ctx.thread], 1)
    mbarrier_init(empty[ctx.thread], 64)
    fence_async()
  }
  barrier()
  allow_next()
  wait_for_previous()
  if ctx.warp == 2 {
    for step in range(0, 6) {
      let slot = step % 2
      while !mbarrier_try_wait(empty[slot], step / 2 % 2 ^ 1) {}
      if elect() {
        mbarrier_arrive(full[slot], 512)
        copy_bulk(ring[slot, 0], from[ctx.block.x, step, 0], 256, full[slot])
        copy_bulk<evict_first>(ring[slot, 1], from[ctx.block.x, step, 1], 256, full[slot])
      }
    }
    return
  }
  var total = u32(0)
  for step in range(0, 6) {
    let slot = step % 2
    while !mbarrier_try_wait(full[slot], step / 2 % 2) {}
    total = total * 3 + ring[slot, 0, ctx.thread] - ring[slot, 1, ctx.thread]
    fence_async()
    mbarrier_arrive(empty[slot])
  }
  to[ctx.block.x, ctx.thread] = total
}

// Each round, a block takes over the row that its neighbour wrote in the one before.
@launch(64)
@grid(3, 2)
kernel grid_rounds(rows: tensor<u32>[2, 6, 64], met: tensor<u32>[6]) {
  let block = ctx.block.y * 3 + ctx.block.x
  var all_met = true
  for round in range(0, 5) {
    rows[1 - round % 2, block, ctx.thread] = 3 * rows[round % 2, (block + 1) % 6, 63 - ctx.thread] + u32(round)
    let ticket = grid_arrive()
    all_met = grid_wait(ticket) && all_met
  }
  let last = grid_barrier()
  if ctx.thread == 0 { met[block] = u32(all_met && last) }
}
