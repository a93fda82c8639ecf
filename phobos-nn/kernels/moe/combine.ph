// Undoes the permutation, and adds each row's experts to the residual in the order of their ranks:
//
//   residual += sum over ranks of weight * result + sigmoid(shared gate) * shared result

import "constants.ph"
import "sorted_rows.ph"
import "top_k.ph"
import "std/math.ph"

param WIDTH
// The experts that the device lacks are left to the host.
param CACHED = false

const THREADS = 128
const PER_THREAD = 8

@launch(THREADS)
@grid(ROWS, ceil_div(WIDTH, THREADS * PER_THREAD))
kernel experts_combine(
  results: tensor<f16>[SORTED_ROWS, WIDTH],
  scales: tensor<f32>[SORTED_ROWS],
  sorted_rows: tensor<i32>[ROWS, TOP_K],
  topk_weights: tensor<f32>[ROWS, TOP_K],
  topk_ids: tensor<i32>[ROWS, TOP_K],
  expert_map: tensor<i32>[if CACHED { EXPERTS } else { 0 }, LOCATION_WORDS],
  scores: tensor<f32>[ROWS, SCORE_PITCH],
  shared_results: tensor<f32>[ROWS, if SHARED_WIDTH > 0 { WIDTH } else { 0 }],
  residual: tensor<f32>[ROWS, WIDTH],
) {
  allow_next()
  let row = ctx.block.x
  let column = (ctx.block.y * THREADS + ctx.thread) * PER_THREAD
  wait_for_previous()
  if column >= WIDTH { return }
  var total = load(residual[row, column :+ PER_THREAD])
  for<unroll> rank in range(0, TOP_K) {
    if CACHED && expert_map[topk_ids[row, rank], IS_CACHED] == 0 { continue }
    let at = sorted_rows[row, rank]
    total += f32(load(results[at, column :+ PER_THREAD])) * (scales[at] * HEADROOM * topk_weights[row, rank])
  }
  if SHARED_WIDTH > 0 { total += load(shared_results[row, column :+ PER_THREAD]) * sigmoid(scores[row, SHARED_GATE]) }
  store(residual[row, column :+ PER_THREAD], total)
}
