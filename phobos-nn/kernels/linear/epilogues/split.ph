// Stores a projection's first SPLIT products in one place, and the rest in another.

param SPLIT

record Epilogue { values: tensor<f32>[ROWS, SPLIT], rest: tensor<f32>[ROWS, _] }

const NOTHING_LOADED = false

fn preload(epilogue: Epilogue, row: i32, at: i32) -> bool { return true }

fn apply(epilogue: Epilogue, row: i32, at: i32, preloaded: bool, pair: vec<f32, 2>) {
  if at < SPLIT { store(epilogue.values[row, at :+ 2], pair) } else { store(epilogue.rest[row, at - SPLIT :+ 2], pair) }
}
