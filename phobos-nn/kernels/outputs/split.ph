// Stores a projection's first SPLIT products in one place, and the rest in another.

param SPLIT

record Output { values: tensor<f32>[ROWS, SPLIT], rest: tensor<f32>[ROWS, _] }

const UNPREPARED = false

fn prepare(output: Output, row: i32, at: i32) -> bool { return true }

fn finish(output: Output, row: i32, at: i32, prepared: bool, pair: vec<f32, 2>) {
  if at < SPLIT { store(output.values[row, at :+ 2], pair) } else { store(output.rest[row, at - SPLIT :+ 2], pair) }
}
