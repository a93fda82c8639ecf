// A prompt's attention with `wgmma`: two warpgroups of 64 queries, and a third whose first warp keeps a ring
// of keys and values filled, running on into the next task. A warpgroup weighs one step's scores while the
// values of the step before are mixed.

import "../pass.ph"
import "band.ph"
import "cache.ph"
import "heads.ph"

const THREADS = 32 * (WARPS + 4)
// The positions that are taken at once, as far as registers allow.
const STEP = if HEAD > 128 { PAGE } else { 2 * PAGE }
const PANELS = HEAD / PANEL
const SLOTS = 5

fn run(queries: any, cache: any, tables: any, each_task: fn, finish: fn, failed: tensor<u32>[1]) {
  shared staged: tensor<f16>[PANELS, BAND, PANEL]
  shared ring: tensor<f16>[SLOTS, PANELS, STEP, PANEL]
  // The last of each is for the queries.
  shared full: tensor<u64>[SLOTS + 1]
  shared empty: tensor<u64>[SLOTS + 1]
  if ctx.thread <= SLOTS {
    mbarrier_init(full[ctx.thread], 1)
    mbarrier_init(empty[ctx.thread], WARPS)
    fence_async()
  }
  barrier()
  var cursor = Cursor(0, 0)
  var task_parity = 0

  fn supply(task: Task) {
    fn send(kind: int, step: i32) {
      // A step that ends past the sequence repeats its last page.
      let indices = min([step * (STEP / PAGE) + i for i in range(0, STEP / PAGE)], last_position(task) / PAGE)
      let pages = [tables[task.table + indices[i]] for i in range(0, STEP / PAGE)]
      wait_for_previous()
      await_phase(empty[cursor.slot], cursor.parity ^ 1, failed)
      if elect() {
        mbarrier_arrive(full[cursor.slot], 2 * STEP * HEAD)
        for<unroll> i in range(0, STEP / PAGE) {
          for<unroll> panel in range(0, PANELS) {
            let to = ring[cursor.slot, panel, i * PAGE :+ PAGE]
            load_box<swizzled>(to, cache, [pages[i], kv_head(task), kind, 0, PANEL * panel], full[cursor.slot])
          }
        }
      }
      cursor = advanced(cursor, 1, SLOTS)
    }
    send(KEYS, 0)
    await_phase(empty[SLOTS], task_parity ^ 1, failed)
    if elect() {
      mbarrier_arrive(full[SLOTS], 2 * BAND * HEAD)
      for<unroll> panel in range(0, PANELS) {
        let to = staged[panel] as tensor<f16>[BAND_ROWS, CREW, PANEL]
        load_box<swizzled>(to, queries, [task.top, task.first_head, PANEL * panel], full[SLOTS])
      }
    }
    task_parity ^= 1
    let last = last_position(task) / STEP
    for<unroll 1> step in range(0, last + 1) {
      if step < last { send(KEYS, step + 1) }
      send(VALUES, step)
    }
  }

  fn attend(task: Task) {
    fn take_slot() -> i32 {
      let slot = cursor.slot
      await_phase(full[slot], cursor.parity, failed)
      cursor = advanced(cursor, 1, SLOTS)
      return slot
    }
    fn release(slot: i32) {
      if ctx.lane == 0 { mbarrier_arrive(empty[slot]) }
    }
    // Through a shuffle, ptxas knows that the whole warp has one value.
    let first_query = shuffle(ctx.warp / 4, 0) * 64
    var softmax = empty_softmax()
    var scores: vec<f32, STEP / 8, 4> = 0.0
    var mixed: vec<f32, 2 * CHUNKS, 4> = 0.0
    fn start_scores(slot: i32) {
      wgmma_fence(scores)
      for<unroll> chunk in range(0, CHUNKS) {
        let query = staged[chunk / 4, first_query :+ 64, chunk % 4 * 16 :+ 16]
        wgmma_start(scores, query, ring[slot, chunk / 4, :, chunk % 4 * 16 :+ 16], chunk > 0)
      }
      wgmma_commit()
    }
    fn start_mixing(slot: i32, weights: any) {
      wgmma_fence(mixed, weights)
      for<unroll> tile in range(0, STEP / 16) {
        wgmma_start<transposed_b>(mixed, weights[tile], ring[slot, :, 16 * tile :+ 16, :])
      }
      wgmma_commit()
    }

    wait_for_previous()
    await_phase(full[SLOTS], task_parity, failed)
    task_parity ^= 1
    let first_keys = take_slot()
    start_scores(first_keys)
    wgmma_wait(0, scores)
    release(first_keys)
    weigh(softmax, scores, task, 0)
    var weights = as_operands(scores)
    var upcoming = take_slot()
    for<unroll 1> step in range(1, last_position(task) / STEP + 1) {
      let keys = upcoming
      let values = take_slot()
      start_scores(keys)
      start_mixing(values, weights)
      wgmma_wait(1, scores)
      release(keys)
      let fades = weigh(softmax, scores, task, step * STEP)
      // This waits for nothing, but it and the branch after it keep the weighing ahead of the next wait.
      wgmma_wait(1, scores)
      upcoming = take_slot()
      wgmma_wait(0, mixed)
      release(values)
      fade(mixed, fades)
      weights = as_operands(scores)
    }
    release(SLOTS)
    start_mixing(upcoming, weights)
    wgmma_wait(0, mixed)
    release(upcoming)
    finish(task, softmax, mixed)
  }

  if ctx.warp >= WARPS {
    release_registers(40)
    if ctx.warp == WARPS { each_task(supply) }
  } else {
    take_registers(232)
    each_task(attend)
  }
}
