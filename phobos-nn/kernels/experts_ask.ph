// Starts a layer whose experts are in the host's memory. A block chooses a row's experts, and gives the host its picks
// and their input. One also brings the layer's map to the device, whose kernels can then run the hits unaided.

import "experts/choose.ph"
import "experts/slots.ph"
import "input.ph"

const THREADS = 256
const MINE = 4

// In the host's memory.
record Question { inputs: tensor<f32>[ROWS, INPUTS], picks: tensor<i32>[ROWS, USED, 2] }

@launch(THREADS)
@grid(ROWS)
kernel experts_ask(
  input: Input,
  scores: tensor<f32>[ROWS, SCORE_PITCH],
  map: tensor<i32>[COUNT, 4],
  homes: tensor<i32>[COUNT, 4],
  picks: tensor<i32>[ROWS, USED],
  weights: tensor<f32>[ROWS, USED],
  // Decode adds the hits to the residual before the other experts have read it, so they read this copy.
  unchanged: tensor<f32>[_, INPUTS],
  question: Question,
) {
  allow_next()
  let row = ctx.block.x
  // This crosses the bus while the router runs.
  shared fetched: tensor<i32>[COUNT, 4]
  if row == 0 { copy_map(fetched, map) }
  wait_for_previous()
  if row == 0 { copy_map(homes, fetched) }

  let factor = norm_factor(input, sum<over ctx.thread>(share_of_squares(input.values[row], THREADS)))
  for column in range(ctx.thread * MINE, INPUTS, THREADS * MINE) {
    let values = read_input(input, row, column, MINE)
    store(question.inputs[row, column :+ MINE], values * read_gain(input, column, MINE) * factor)
    if row < len(unchanged) { store(unchanged[row, column :+ MINE], values) }
  }

  shared room: tensor<i32>[ROOM]
  if ctx.warp > 0 { return }
  let pick = choose(scores[row], room)
  if ctx.lane < USED {
    picks[row, ctx.lane] = pick.expert
    weights[row, ctx.lane] = pick.weight
    store(question.picks[row, ctx.lane], [pick.expert, pick.weight as i32])
  }
}
