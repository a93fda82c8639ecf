// residual += W x.

record Epilogue { values: tensor<f32>[ROWS, _] }

const NOTHING_LOADED = vec<f32, 2>(0.0)

fn preload(epilogue: Epilogue, row: i32, at: i32) -> vec<f32, 2> { return load(epilogue.values[row, at :+ 2]) }

fn apply(epilogue: Epilogue, row: i32, at: i32, residual: vec<f32, 2>, pair: vec<f32, 2>) {
  store(epilogue.values[row, at :+ 2], residual + pair)
}
