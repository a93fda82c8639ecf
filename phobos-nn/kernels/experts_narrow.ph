// Readies the input of the experts' products as `narrow.ph` does for a projection, but in the picks' seats.

import "input.ph"
import "narrow.ph"

// The picks that share a row of the input.
param PICKS_A_ROW
// The input is by seat already, and its rows are short and many.
param SEATED

@launch(if SEATED { 32 * ceil_div(STEPS, 16) } else { 256 })
@grid(SOURCES)
kernel experts_narrow(
  input: Input,
  seats: tensor<i32>[SOURCES, PICKS_A_ROW],
  narrowed: tensor<f16>[STEPS, SEATS, 8, 8],
  scales: tensor<f32>[SEATS],
) {
  fn to_seats() -> Move {
    let mine = load(seats[ctx.block.x])
    return Move(if SEATED { mine[0] } else { ctx.block.x }, mine)
  }
  narrow_row(input, to_seats, narrowed, scales)
}
