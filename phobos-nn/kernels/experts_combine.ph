// Adds each row's experts to the residual: in the order of its picks, and the shared one last.

import "experts/choose.ph"
import "experts/seats.ph"
import "experts/slots.ph"
import "std/math.ph"

param WIDTH
// The experts that the device lacks are left to the host.
param CACHED = false

const THREADS = 128
const MINE = 8

@launch(THREADS)
@grid(ROWS, ceil_div(WIDTH, THREADS * MINE))
kernel experts_combine(
  results: tensor<f16>[SEATS, WIDTH],
  scales: tensor<f32>[SEATS],
  seats: tensor<i32>[ROWS, USED],
  weights: tensor<f32>[ROWS, USED],
  picks: tensor<i32>[ROWS, USED],
  homes: tensor<i32>[if CACHED { COUNT } else { 0 }, 4],
  scores: tensor<f32>[ROWS, SCORE_PITCH],
  shared_results: tensor<f32>[ROWS, if SHARED > 0 { WIDTH } else { 0 }],
  residual: tensor<f32>[ROWS, WIDTH],
) {
  allow_next()
  let row = ctx.block.x
  let column = (ctx.block.y * THREADS + ctx.thread) * MINE
  wait_for_previous()
  if column >= WIDTH { return }
  var total = load(residual[row, column :+ MINE])
  for<unroll> slot in range(0, USED) {
    if CACHED && homes[picks[row, slot], HELD] == 0 { continue }
    let seat = seats[row, slot]
    total += f32(load(results[seat, column :+ MINE])) * (scales[seat] * HEADROOM * weights[row, slot])
  }
  if SHARED > 0 { total += load(shared_results[row, column :+ MINE]) * sigmoid(scores[row, SHARED_GATE]) }
  store(residual[row, column :+ MINE], total)
}
