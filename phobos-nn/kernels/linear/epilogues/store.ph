// y = W x.
//
// Every file here is an epilogue for both `matvec.ph` and `gemm.ph`, and takes two neighbouring outputs at a time.
// `preload` loads whatever `apply` will need, so that the load can be issued early. `NOTHING_LOADED` stands in for its
// result in a thread that has no outputs.

record Epilogue { values: tensor<f32>[ROWS, _] }

const NOTHING_LOADED = false

fn preload(epilogue: Epilogue, row: i32, at: i32) -> bool { return true }

fn apply(epilogue: Epilogue, row: i32, at: i32, preloaded: bool, pair: vec<f32, 2>) {
  store(epilogue.values[row, at :+ 2], pair)
}
