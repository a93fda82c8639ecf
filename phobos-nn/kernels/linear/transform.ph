// A projection's prologue and Hadamard rotation as a kernel of its own, which writes the result out in f32.

import "constants.ph"
import "hadamard.ph"
import "prologue.ph"

// The signs come after the transform, and not before it.
param INVERSE = false

const PER_THREAD = 8
const WARPS = TRANSFORM_VALUES / (32 * PER_THREAD)

// Blocks past the row's end have no work. They occupy an SM so that later stages' blocks are spread evenly.
@launch(32 * WARPS)
kernel transform(
  prologue: Prologue,
  signs: tensor<f32>[if HADAMARD_SIZE > 0 { INPUTS } else { 0 }],
  // An updated residual goes to `prologue.new_residual` instead.
  output: tensor<f32>[ROWS, if ADDS_BRANCH { 0 } else { INPUTS }],
) {
  allow_next()
  if ctx.block.x * TRANSFORM_VALUES >= INPUTS {
    wait_for_previous()
    return
  }
  let row = ctx.block.y
  let column = ctx.block.x * TRANSFORM_VALUES + ctx.thread * PER_THREAD
  let source = source_column(column)
  let gains = read_gains(prologue, source, PER_THREAD)
  let sign = read_signs(signs, column, PER_THREAD)
  wait_for_previous()

  require(!(ADDS_BRANCH && NORMED), "the norm would need the whole updated row")
  var values = read_input(prologue, row, source, PER_THREAD)
  if ADDS_BRANCH {
    let squares = sum<over ctx.thread>(partial_squares(prologue.branch[row], ctx.threads))
    values = add_branch(prologue, row, source, values, gains, squares)
  }
  values *= gains.norm
  if NORMED {
    values *= norm_factor(prologue, sum<over ctx.thread>(partial_squares(prologue.values[row], ctx.threads)))
  }
  shared exchange: tensor<f32>[max(WARPS * exchange_words(32 * PER_THREAD), 4)]
  fn sync() { barrier() }
  if !INVERSE { values *= sign }
  hadamard(values, exchange, again = false, sync = sync)
  if INVERSE { values *= sign }
  let results = if ADDS_BRANCH { prologue.new_residual } else { output }
  if column < INPUTS { store(results[row, column :+ PER_THREAD], values) }
}
