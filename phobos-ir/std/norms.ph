// Norms of each row of a tile, of which the first `width` columns count. The caller applies any gain and bias.

// The columns past `width` must be zero, as they are past a tensor's edge.
fn rms_norm<ROWS, COLUMNS>(x: tile<f32>[ROWS, COLUMNS], width: i32, epsilon: f32) -> tile<f32>[ROWS, COLUMNS] {
  return x * rsqrt(rowsum(x * x) / f32(width) + epsilon)
}

fn layer_norm<ROWS, COLUMNS>(x: tile<f32>[ROWS, COLUMNS], width: i32, epsilon: f32) -> tile<f32>[ROWS, COLUMNS] {
  let counts = iota(ROWS, COLUMNS, 1) < width
  let mean = rowsum(where(counts, x, 0.0)) / f32(width)
  return rms_norm(where(counts, x - mean, 0.0), width, epsilon)
}
