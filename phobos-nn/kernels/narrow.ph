// Readies the input of a prompt's projection: a block turns one row into f16, with one scale for the row.
//
// The result goes by step, then row. Within a row's step the columns are in the order of the weights'
// fragments, and its eight 16-byte chunks are swizzled, so `gemm.ph` copies a tile to shared memory as it is.

import "input.ph"
import "weights/layout.ph"

// Enough for the widest unit of any format.
const STEPS = ceil_div(INPUTS, 256) * 256 / STEP

// A row of the input, and the rows of the result that it becomes.
record Move { from: i32, to: any }

@launch(if STEPS > 64 { 512 } else { 256 })
@grid(ROWS)
kernel narrow(input: Input, narrowed: tensor<f16>[STEPS, _, 8, 8], scales: tensor<f32>[ROWS]) {
  fn in_place() -> Move { return Move(ctx.block.x, [ctx.block.x]) }
  narrow_row(input, in_place, narrowed, scales)
}

// The block calls find_move() once it has waited for the previous stage.
fn narrow_row(input: Input, find_move: fn, narrowed: tensor<f16>[STEPS, _, 8, 8], scales: tensor<f32>[_]) {
  allow_next()
  const THREADS = ctx.threads
  const SWEEPS = ceil_div(8 * STEPS, THREADS)
  let chunk = ctx.thread % 8
  let steps = [sweep * THREADS / 8 + ctx.thread / 8 for sweep in range(0, SWEEPS)]
  // A chunk holds two columns from each quarter of its step.
  fn gather(read: fn) -> vec<f32, SWEEPS, 8> {
    return [
      flatten([read(steps[sweep] * STEP + 16 * quarter + 2 * chunk) for quarter in range(0, 4)])
      for sweep in range(0, SWEEPS)
    ]
  }
  fn two_gains(column: i32) -> vec<f32, 2> { return read_gain(input, column, 2) }
  let gain = gather(two_gains)
  wait_for_previous()
  let move = find_move()
  let row = move.from

  let update_squares = if UPDATED { sum<over ctx.thread>(share_of_squares(input.update[row], THREADS)) } else { 0.0 }
  fn two_values(column: i32) -> vec<f32, 2> {
    var pair = read_input(input, row, column, 2)
    if UPDATED { pair = updated(input, row, column, pair, read_gains(input, column, 2), update_squares) }
    return pair
  }
  let values = gather(two_values)
  if UPDATED {
    for<unroll> at in range(0, 4 * SWEEPS) {
      let column = steps[at / 4] * STEP + 16 * (at % 4) + 2 * chunk
      if column < INPUTS { store(input.updated[row, column :+ 2], values[at / 4, 2 * (at % 4) :+ 2]) }
    }
  }
  let gained = values * gain
  let scaling = scaling_for(max<over ctx.thread>(max(abs(gained))))
  for<unroll> sweep in range(0, SWEEPS) {
    if steps[sweep] >= STEPS { continue }
    for<unroll> i in range(0, len(move.to)) {
      store(narrowed[steps[sweep], move.to[i], chunk ^ move.to[i] & 7], f16(gained[sweep] * scaling.apply))
    }
  }
  let factor = if NORMED { norm_factor(input, sum<over ctx.thread>(sum(values * values))) } else { 1.0 }
  if ctx.thread == 0 {
    for<unroll> i in range(0, len(move.to)) { scales[move.to[i]] = scaling.undo * factor }
  }
}
