// Readies the input of a prompt's projection: a block turns one row into f16, with one scale for the row.
//
// The result goes by step, then row. Within a row's step the columns are in the order of the weights'
// fragments, and its eight 16-byte chunks are swizzled, so `gemm.ph` copies a tile to shared memory as it is.

import "input.ph"
import "weights/layout.ph"

// Enough for the widest unit of any format.
const STEPS = ceil_div(INPUTS, 256) * 256 / STEP
const THREADS = if STEPS > 64 { 512 } else { 256 }

@launch(THREADS)
@grid(ROWS)
kernel narrow(input: Input, narrowed: tensor<f16>[STEPS, _, 8, 8], scales: tensor<f32>[ROWS]) {
  allow_next()
  const SWEEPS = ceil_div(8 * STEPS, THREADS)
  let row = ctx.block.x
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
  fn two_values(column: i32) -> vec<f32, 2> { return read_input(input, row, column, 2) }

  let gain = gather(two_gains)
  wait_for_previous()
  let values = gather(two_values)
  let gained = values * gain
  let scaling = scaling_for(max<over ctx.thread>(max(abs(gained))))
  for<unroll> sweep in range(0, SWEEPS) {
    if steps[sweep] < STEPS { store(narrowed[steps[sweep], row, chunk ^ row % 8], f16(gained[sweep] * scaling.apply)) }
  }
  let factor = if NORMED { norm_factor(input, sum<over ctx.thread>(sum(values * values))) } else { 1.0 }
  if ctx.thread == 0 { scales[row] = scaling.undo * factor }
}
