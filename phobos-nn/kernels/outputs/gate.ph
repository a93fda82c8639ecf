// SwiGLU, for a matrix in which the rows of gate and up alternate.

import "std/math.ph"

record Output { values: tensor<f32>[ROWS, _] }

const UNPREPARED = false

fn prepare(output: Output, row: i32, at: i32) -> bool { return true }

fn finish(output: Output, row: i32, at: i32, prepared: bool, pair: vec<f32, 2>) {
  output.values[row, at >> 1] = silu(pair[0]) * pair[1]
}
