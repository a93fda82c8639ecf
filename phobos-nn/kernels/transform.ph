// Writes out a projection's input, rotated if the model has a rotation.

import "input.ph"
import "rotation.ph"

// The signs come after the transform, and not before it.
param INVERSE = false

const WARPS = 4
const MINE = 8
const BLOCK_VALUES = 32 * WARPS * MINE

// Blocks past the row's end only hold their place on an SM, which keeps later stages spread evenly.
@launch(32 * WARPS)
kernel transform(
  input: Input,
  signs: tensor<f32>[if RUN > 0 { INPUTS } else { 0 }],
  // An updated residual goes to `input.updated` instead.
  output: tensor<f32>[ROWS, if UPDATED { 0 } else { INPUTS }],
) {
  allow_next()
  if ctx.block.x * BLOCK_VALUES >= INPUTS {
    wait_for_previous()
    return
  }
  let row = ctx.block.y
  let column = ctx.block.x * BLOCK_VALUES + ctx.thread * MINE
  let source = source_of(column)
  let gains = read_gains(input, source, MINE)
  let sign = read_signs(signs, column, MINE)
  wait_for_previous()

  require(!(UPDATED && NORMED), "the norm would need the whole updated row")
  var values = read_input(input, row, source, MINE)
  if UPDATED {
    let squares = sum<over ctx.thread>(share_of_squares(input.update[row], ctx.threads))
    values = updated(input, row, source, values, gains, squares)
  }
  values *= gains.norm
  if NORMED { values *= norm_factor(input, sum<over ctx.thread>(share_of_squares(input.values[row], ctx.threads))) }
  shared shown: tensor<f32>[max(WARPS * shown_words(32 * MINE), 4)]
  fn meet() { barrier() }
  if !INVERSE { values *= sign }
  hadamard(values, shown, again = false, meet = meet)
  if INVERSE { values *= sign }
  let results = if UPDATED { input.updated } else { output }
  if column < INPUTS { store(results[row, column :+ MINE], values) }
}
