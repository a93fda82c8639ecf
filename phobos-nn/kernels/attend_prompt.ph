// Flash attention for prompts. A warp takes one head of a run of up to 16 rows of one sequence. The warps
// of a block take neighbouring heads, which mostly share their keys and values in L1.

import "attention/cache.ph"
import "attention/flash.ph"
import "pass.ph"

const RUN = if HEAD > 128 { 8 } else { 16 }
const OCTETS = RUN / 8

// `runs` holds each one's first row and its length, which is at most 16.
@launch(128, 2)
@grid(RUNS * ceil_div(HEADS, 4), 16 / RUN)
kernel attend_prompt(
  queries: tensor<f16>[ROWS, HEADS, HEAD],
  cache: tensor<f16>[_, KV_HEADS, PAGE_HALVES],
  places: tensor<i32>[ROWS, 4],
  runs: tensor<i32>[RUNS, 2],
  tables: tensor<i32>[_],
  attended: tensor<f32>[ROWS, HEADS, HEAD],
) {
  allow_next()
  const BLOCKS_PER_RUN = ceil_div(HEADS, ctx.warps)
  let head = ctx.block.x % BLOCKS_PER_RUN * ctx.warps + ctx.warp
  // Later runs see more of the sequence, so they start first.
  let run = load(runs[RUNS - 1 - ctx.block.x / BLOCKS_PER_RUN])
  let first_row = run[0] + ctx.block.y * RUN
  let rows = min(run[1] - ctx.block.y * RUN, RUN)
  wait_for_previous()
  if head >= HEADS || rows <= 0 { return }

  let place = load(places[first_row])
  let mine = [min(8 * octet + ctx.lane / 4, rows - 1) for octet in range(0, OCTETS)]
  let query = [load_query(queries[first_row + mine[octet], head]) for octet in range(0, OCTETS)]
  let horizon = Horizon(place[POSITION] + mine, place[POSITION] + rows - 1)
  var softmax = empty_softmax(OCTETS)
  fn sweep(from: i32, to: i32, masked: bool) {
    for<unroll 1> first in range(from, to, STRIDE) {
      absorb(softmax, query, cache[tables[place[TABLE] + first / PAGE], head / GROUP], first, horizon, masked)
    }
  }
  let seen_by_all = (place[POSITION] + 1) / STRIDE * STRIDE
  sweep(0, seen_by_all, masked = false)
  sweep(seen_by_all, horizon.written + 1, masked = true)

  for<unroll> octet in range(0, OCTETS) {
    let shares = by_mixed(reciprocal(combine_lanes(softmax.total[octet], add, mask = 3)))
    for<unroll> i in range(0, 2) {
      let row = 8 * octet + ctx.lane % 4 * 2 + i
      if row >= rows { continue }
      for<unroll> chunk in range(0, CHUNKS) {
        let mixed = softmax.mixed[octet, chunk] * shares
        store(attended[first_row + row, head, 16 * chunk + ctx.lane / 4 * 2 :+ 2], [mixed[i], mixed[2 + i]])
      }
    }
  }
}
