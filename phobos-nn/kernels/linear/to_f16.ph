// The prologue of `gemm.ph`, as a kernel of its own: a block converts one row to f16, with one scale for the row.
//
// The result goes by K step, then row. Within a row's step the columns are in the order of the weights' fragments, and
// its eight 16-byte chunks are swizzled, so the GEMM copies a tile to shared memory as it is.

import "../quant/layout.ph"
import "constants.ph"
import "prologue.ph"

const K_STEPS = ceil_div(INPUTS, K_CHUNK) * K_CHUNK / K_STEP

// A row of the input, and the rows of the result that it becomes.
record RowMap { from: i32, to: any }

@launch(if K_STEPS > 64 { 512 } else { 256 })
@grid(ROWS)
kernel to_f16(prologue: Prologue, activations: tensor<f16>[K_STEPS, _, 8, 8], scales: tensor<f32>[ROWS]) {
  fn in_place() -> RowMap { return RowMap(ctx.block.x, [ctx.block.x]) }
  row_to_f16(prologue, in_place, activations, scales)
}

// The block calls find_map() once it has waited for the previous stage.
fn row_to_f16(prologue: Prologue, find_map: fn, activations: tensor<f16>[K_STEPS, _, 8, 8], scales: tensor<f32>[_]) {
  allow_next()
  const THREADS = ctx.threads
  const ITERS = ceil_div(8 * K_STEPS, THREADS)
  let chunk = ctx.thread % 8
  let steps = [iter * THREADS / 8 + ctx.thread / 8 for iter in range(0, ITERS)]
  // A chunk holds two columns from each quarter of its step.
  fn gather(read: fn) -> vec<f32, ITERS, 8> {
    return [
      flatten([read(steps[iter] * K_STEP + 16 * quarter + 2 * chunk) for quarter in range(0, 4)])
      for iter in range(0, ITERS)
    ]
  }
  fn two_gains(column: i32) -> vec<f32, 2> { return read_gain(prologue, column, 2) }
  let gain = gather(two_gains)
  wait_for_previous()
  let map = find_map()
  let row = map.from

  let branch_squares = if ADDS_BRANCH {
    sum<over ctx.thread>(partial_squares(prologue.branch[row], THREADS))
  } else {
    0.0
  }
  fn two_values(column: i32) -> vec<f32, 2> {
    var pair = read_input(prologue, row, column, 2)
    if ADDS_BRANCH { pair = add_branch(prologue, row, column, pair, read_gains(prologue, column, 2), branch_squares) }
    return pair
  }
  let values = gather(two_values)
  if ADDS_BRANCH {
    for<unroll> at in range(0, 4 * ITERS) {
      let column = steps[at / 4] * K_STEP + 16 * (at % 4) + 2 * chunk
      if column < INPUTS { store(prologue.new_residual[row, column :+ 2], values[at / 4, 2 * (at % 4) :+ 2]) }
    }
  }
  let gained = values * gain
  let scaling = scaling_for(max<over ctx.thread>(max(abs(gained))))
  for<unroll> iter in range(0, ITERS) {
    if steps[iter] >= K_STEPS { continue }
    for<unroll> i in range(0, len(map.to)) {
      store(activations[steps[iter], map.to[i], chunk ^ map.to[i] & 7], f16(gained[iter] * scaling.apply))
    }
  }
  let factor = if NORMED { norm_factor(prologue, sum<over ctx.thread>(sum(values * values))) } else { 1.0 }
  if ctx.thread == 0 {
    for<unroll> i in range(0, len(map.to)) { scales[map.to[i]] = scaling.undo * factor }
  }
}
