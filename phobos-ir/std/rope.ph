// Rotary position embedding. A row is one head of one token, and column `i` of the two tiles is its pair `i`:
// the head's two halves, or its even and odd elements.

record Rotated { first: any, second: any }

// Turns pair `i` by `position * base ^ (-i / PAIRS)`.
fn rope<ROWS, PAIRS>(
  first: tile<f32>[ROWS, PAIRS], second: tile<f32>[ROWS, PAIRS], positions: tile<i32>[ROWS, 1], base: f32
) -> Rotated {
  let frequencies = exp2(f32(iota(1, PAIRS, 1)) * (-log2(base) / PAIRS))
  // The chip's sine is exact only within half a turn of zero.
  let turns = f32(positions) * (frequencies * (0.5 / PI))
  let angles = (turns - round(turns)) * (2.0 * PI)
  let cosines = cos(angles)
  let sines = sin(angles)
  return Rotated(first * cosines - second * sines, first * sines + second * cosines)
}
