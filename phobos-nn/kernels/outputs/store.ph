// Stores a projection's products as they are.
//
// Every file here ends a projection, in decode and in prompts alike, two neighbouring outputs at a time.
// `prepare` loads whatever `finish` will need, so that the load can be started early.
// `UNPREPARED` stands in for that in a thread with nothing to finish.

record Output { values: tensor<f32>[ROWS, _] }

const UNPREPARED = false

fn prepare(output: Output, row: i32, at: i32) -> bool { return true }

fn finish(output: Output, row: i32, at: i32, prepared: bool, pair: vec<f32, 2>) {
  store(output.values[row, at :+ 2], pair)
}
