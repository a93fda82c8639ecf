// Flash attention for prompts, after `attend_prepare.ph`. A block takes a band of queries at a time, which share
// their keys and values in shared memory. A file of `attention/` does the multiplying, in the way that suits the chip.

import "attention/band.ph"
import "attention/cache.ph"
import "attention/heads.ph"
import "attention/vectors.ph"
import "attention/warpgroups.ph" as warpgroups
import "attention/warps.ph" as warps
import "pass.ph"

const CORE = if chip.wgmma && KV.PLAIN && HEAD % PANEL == 0 { warpgroups } else { warps }
const CREWS = HEADS / CREW

// Takes the rows from `first_row` on.
@launch(CORE.THREADS, 1)
@dynshared
kernel attend_prompt(
  projection: Projection,
  first_row: i32,
  queries: tensor<f16>[ROWS, HEADS, HEAD],
  cache: tensor<f16>[_, KV_HEADS, 2, KV.LINES, HEAD],
  places: tensor<i32>[ROWS, 4],
  tables: tensor<i32>[_],
  attended: tensor<f32>[ROWS, HEADS, HEAD],
  failed: tensor<u32>[1],
) {
  allow_next()
  // Later rows see more of their sequence. So they are dealt first, and the dealing runs to and fro.
  fn each_task(visit: fn) {
    let bands = ceil_div(ROWS - first_row, BAND_ROWS) * CREWS
    for<unroll 1> wave in range(0, ceil_div(bands, ctx.blocks.x)) {
      let band = bands - 1 - wave * ctx.blocks.x - where(wave % 2 == 0, ctx.block.x, ctx.blocks.x - 1 - ctx.block.x)
      if band < 0 { break }
      let top = first_row + band / CREWS * BAND_ROWS
      let end = min(top + BAND_ROWS, ROWS)
      var from = top
      while from < end {
        let place = load(places[from])
        var to = from
        for<unroll> base in range(0, BAND_ROWS, ctx.lanes) {
          let row = from + base + ctx.lane
          to += i32(count_ones(ballot(row < end && places[min(row, end - 1), TABLE] == place[TABLE])))
        }
        visit(Task(top, band % CREWS * CREW, from, to, place[POSITION], place[TABLE]))
        from = to
      }
    }
  }

  fn finish(task: Task, softmax: Softmax, mixed: vec<f32, 2 * CHUNKS, 4>) {
    for<unroll> half in range(0, 2) {
      let share = reciprocal(combine_lanes(softmax.total[half], add, mask = 3))
      let row = my_row(task, half)
      let head = my_head(task, half)
      if row != nearest_row(task, half) { continue }
      // The gates' loads go out together, since none may pass a store.
      let gates = [read_gate(projection, row, head, 8 * octet + ctx.lane % 4 * 2, 2) for octet in range(0, 2 * CHUNKS)]
      for<unroll> octet in range(0, 2 * CHUNKS) {
        let result = gated(mixed[octet, 2 * half :+ 2] * share, gates[octet])
        store(attended[row, head, 8 * octet + ctx.lane % 4 * 2 :+ 2], result)
      }
    }
  }

  CORE.run(queries, cache, tables, each_task, finish, failed)
}
