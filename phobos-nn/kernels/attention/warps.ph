// A prompt's attention with `mma`. The warps fetch keys and values together, and keep their queries in registers.

import "band.ph"
import "cache.ph"
import "heads.ph"

const THREADS = 32 * WARPS
// The positions that are taken at once, as far as registers allow.
const STEP = if HEAD > 128 { 32 } else { 64 }
const SLOTS = if COPIES_ASYNC { 4 } else { 2 }

fn run(queries: any, cache: any, tables: any, each_task: fn, finish: fn, failed: tensor<u32>[1]) {
  shared ring: tensor<f16>[SLOTS, STEP, PITCH]
  wait_for_previous()

  fn attend(task: Task) {
    let steps = last_position(task) / STEP + 1
    // Keys and values take turns.
    fn locate(turn: i32, visit: fn) {
      let first = u32(turn >> 1) * STEP
      if turn >= 2 * steps { return }
      visit(cache[tables[task.table + i32(first / PAGE)], kv_head(task), turn & 1], i32(first % PAGE), STEP)
    }
    fn meet() { barrier() }
    let tiles = open_tiles(ring, ctx.thread, THREADS, meet, locate)
    tiles.start()

    fn two_dimensions(half: int, first: int) -> vec<f16, 2> {
      return load(queries[nearest_row(task, half), my_head(task, half), first + ctx.lane % 4 * 2 :+ 2])
    }
    let query = [
      flatten([two_dimensions(i % 2, 16 * chunk + i / 2 * 8) for i in range(0, 4)]) for chunk in range(0, CHUNKS)
    ]
    var softmax = empty_softmax()
    var mixed: vec<f32, 2 * CHUNKS, 4> = 0.0
    for<unroll 1> step in range(0, steps) {
      let keys = ring[tiles.next(2 * step)]
      var scores: vec<f32, STEP / 8, 4> = 0.0
      for<unroll> chunk in range(0, CHUNKS) {
        for<unroll> octet in range(0, STEP / 8, 2) {
          let both = load_matrix(run_in(keys[8 * octet + matrix_row()], ctx.lane, 16 * chunk, matrix_column()), 4)
          for<unroll> i in range(0, 2) { scores[octet + i] = mma(query[chunk], both[4 * i :+ 4], scores[octet + i]) }
        }
      }
      let fades = weigh(softmax, scores, task, step * STEP)
      fade(mixed, fades)
      let weights = as_operands(scores)

      let values = ring[tiles.next(2 * step + 1)]
      for<unroll> tile in range(0, STEP / 16) {
        for<unroll> chunk in range(0, CHUNKS) {
          let line = values[16 * tile + ctx.lane % 16]
          let both = load_matrix<transposed>(run_in(line, ctx.lane, 16 * chunk, ctx.lane / 16 * 8), 4)
          for<unroll> i in range(0, 2) {
            mixed[2 * chunk + i] = mma(weights[tile], both[4 * i :+ 4], mixed[2 * chunk + i])
          }
        }
      }
    }
    finish(task, softmax, mixed)
    barrier()
  }
  each_task(attend)
}
