// The softmax of each row of X, for rows of any length. One sweep finds a row's peak and its sum, which
// is rescaled whenever the peak rises, and a second writes the result.
@autotune(ROWS in [4, 1, 16], COLUMNS in [512, 2048])
@launch(128)
@grid(ceil_div(M, ROWS))
kernel softmax(X: tensor<f32>[M, N], Y: tensor<f32>[M, N]) {
  let top = ctx.block.x * ROWS
  // Finite, so that a piece of nothing but -INFINITY adds zero and not NaN.
  var peak: tile<f32>[ROWS, 1] = -3.0e38
  var total: tile<f32>[ROWS, 1] = 0.0
  for left in range(0, N, COLUMNS) {
    // Past the end of a row a tile reads zeros, which must not count.
    let x = where(left + iota(ROWS, COLUMNS, 1) < N, X[top :+ ROWS, left :+ COLUMNS], -INFINITY)
    let higher = max(peak, rowmax(x))
    total = total * exp(peak - higher) + rowsum(exp(x - higher))
    peak = higher
  }
  let share = 1.0 / total
  for left in range(0, N, COLUMNS) {
    Y[top :+ ROWS, left :+ COLUMNS] = exp(X[top :+ ROWS, left :+ COLUMNS] - peak) * share
  }
}
