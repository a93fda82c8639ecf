// Adds a projection's products to the residual.

record Output { values: tensor<f32>[ROWS, _] }

const UNPREPARED = vec<f32, 2>(0.0)

fn prepare(output: Output, row: i32, at: i32) -> vec<f32, 2> { return load(output.values[row, at :+ 2]) }

fn finish(output: Output, row: i32, at: i32, residual: vec<f32, 2>, pair: vec<f32, 2>) {
  store(output.values[row, at :+ 2], residual + pair)
}
