// The largest values in each row of a tile.

// Both are [rows, k], largest first. Of equal values, the one in the first column comes first.
record Top { values: any, columns: any }

// Takes `k` sweeps, so it suits a small `k`, such as a router's.
fn top_k<ROWS, COLUMNS>(x: tile<f32>[ROWS, COLUMNS], k: int) -> Top {
  require(k <= COLUMNS, "top_k cannot take more values than a row has")
  var top = Top(tile<f32>[ROWS, k](0.0), tile<i32>[ROWS, k](0))
  // What is taken becomes -INFINITY, in a column past the last. A NaN counts as -INFINITY.
  var left = max(x, -INFINITY)
  var columns = iota(ROWS, COLUMNS, 1)
  for rank in range(0, k) {
    let largest = rowmax(left)
    let column = rowmin(where(left == largest, columns, COLUMNS))
    top.values = where(iota(ROWS, k, 1) == rank, largest, top.values)
    top.columns = where(iota(ROWS, k, 1) == rank, column, top.columns)
    left = where(columns == column, -INFINITY, left)
    columns = where(columns == column, COLUMNS, columns)
  }
  return top
}
