// The warp-specialised mainloop of prefill attention, with `wgmma`. Two consumer warpgroups have 64 queries each. The
// first warp of a third keeps a ring of K and V tiles filled by TMA, and runs on into the next task. A consumer
// overlaps the softmax of one KV tile with P V of the tile before.

import "../common/constants.ph"
import "../common/pipeline.ph"
import "kv_cache.ph"
import "layer.ph"
import "prefill_softmax.ph"

const THREADS = 32 * (WARPS + 4)
// The positions that are taken at once, as far as registers allow.
const KV_TILE = if HEAD_DIM > 128 { PAGE } else { 2 * PAGE }
const PANELS = HEAD_DIM / PANEL
const DEPTH = 5

fn run(queries: any, cache: any, page_tables: any, each_task: fn, epilogue: fn, failed: tensor<u32>[1]) {
  shared staged: tensor<f16>[PANELS, Q_TILE, PANEL]
  shared ring: tensor<f16>[DEPTH, PANELS, KV_TILE, PANEL]
  // The last of each is for the queries.
  shared full: tensor<u64>[DEPTH + 1]
  shared empty: tensor<u64>[DEPTH + 1]
  if ctx.thread <= DEPTH {
    mbarrier_init(full[ctx.thread], 1)
    mbarrier_init(empty[ctx.thread], WARPS)
    fence_async()
  }
  barrier()
  var pipe = PipelineState(0, 0)
  var task_phase = 0

  fn producer(task: Task) {
    fn send(kind: int, step: i32) {
      // A KV tile that ends past the sequence repeats its last page.
      let indices = min([step * (KV_TILE / PAGE) + i for i in range(0, KV_TILE / PAGE)], last_position(task) / PAGE)
      let pages = [page_tables[task.page_table + indices[i]] for i in range(0, KV_TILE / PAGE)]
      wait_for_previous()
      await_phase(empty[pipe.index], pipe.phase ^ 1, failed)
      if elect() {
        mbarrier_arrive(full[pipe.index], 2 * KV_TILE * HEAD_DIM)
        for<unroll> i in range(0, KV_TILE / PAGE) {
          for<unroll> panel in range(0, PANELS) {
            let to = ring[pipe.index, panel, i * PAGE :+ PAGE]
            load_box<swizzled>(to, cache, [pages[i], kv_head(task), kind, 0, PANEL * panel], full[pipe.index])
          }
        }
      }
      pipe = advanced(pipe, 1, DEPTH)
    }
    send(KEYS, 0)
    await_phase(empty[DEPTH], task_phase ^ 1, failed)
    if elect() {
      mbarrier_arrive(full[DEPTH], 2 * Q_TILE * HEAD_DIM)
      for<unroll> panel in range(0, PANELS) {
        let to = staged[panel] as tensor<f16>[Q_TILE_ROWS, PACKED_HEADS, PANEL]
        load_box<swizzled>(to, queries, [task.tile_row, task.first_head, PANEL * panel], full[DEPTH])
      }
    }
    task_phase ^= 1
    let last = last_position(task) / KV_TILE
    for<unroll 1> step in range(0, last + 1) {
      if step < last { send(KEYS, step + 1) }
      send(VALUES, step)
    }
  }

  fn consumer(task: Task) {
    fn acquire() -> i32 {
      let buffer = pipe.index
      await_phase(full[buffer], pipe.phase, failed)
      pipe = advanced(pipe, 1, DEPTH)
      return buffer
    }
    fn release(buffer: i32) {
      if ctx.lane == 0 { mbarrier_arrive(empty[buffer]) }
    }
    // Through a shuffle, ptxas knows that the whole warp has one value.
    let first_query = shuffle(ctx.warp / 4, 0) * 64
    var softmax = empty_softmax()
    var scores: vec<f32, KV_TILE / 8, 4> = 0.0
    var acc: vec<f32, 2 * DIM_TILES, 4> = 0.0
    fn start_qk(buffer: i32) {
      wgmma_fence(scores)
      for<unroll> dim_tile in range(0, DIM_TILES) {
        let query = staged[dim_tile / 4, first_query :+ 64, dim_tile % 4 * 16 :+ 16]
        wgmma_start(scores, query, ring[buffer, dim_tile / 4, :, dim_tile % 4 * 16 :+ 16], dim_tile > 0)
      }
      wgmma_commit()
    }
    fn start_pv(buffer: i32, probs: any) {
      wgmma_fence(acc, probs)
      for<unroll> tile in range(0, KV_TILE / 16) {
        wgmma_start<transposed_b>(acc, probs[tile], ring[buffer, :, 16 * tile :+ 16, :])
      }
      wgmma_commit()
    }

    wait_for_previous()
    await_phase(full[DEPTH], task_phase, failed)
    task_phase ^= 1
    let first_keys = acquire()
    start_qk(first_keys)
    wgmma_wait(0, scores)
    release(first_keys)
    online_softmax(softmax, scores, task, 0)
    var probs = as_operands(scores)
    var upcoming = acquire()
    for<unroll 1> step in range(1, last_position(task) / KV_TILE + 1) {
      let keys = upcoming
      let values = acquire()
      start_qk(keys)
      start_pv(values, probs)
      wgmma_wait(1, scores)
      release(keys)
      let rescales = online_softmax(softmax, scores, task, step * KV_TILE)
      // This waits for nothing, but it and the branch after it keep ptxas from moving the softmax below the next wait.
      wgmma_wait(1, scores)
      upcoming = acquire()
      wgmma_wait(0, acc)
      release(values)
      rescale(acc, rescales)
      probs = as_operands(scores)
    }
    release(DEPTH)
    start_pv(upcoming, probs)
    wgmma_wait(0, acc)
    release(upcoming)
    epilogue(task, softmax, acc)
  }

  if ctx.warp >= WARPS {
    release_registers(40)
    if ctx.warp == WARPS { each_task(producer) }
  } else {
    take_registers(232)
    each_task(consumer)
  }
}
