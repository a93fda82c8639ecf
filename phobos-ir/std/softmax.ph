// The softmax of each row of a tile. To leave a column out, give it -INFINITY.

fn softmax<ROWS, COLUMNS>(scores: tile<f32>[ROWS, COLUMNS]) -> tile<f32>[ROWS, COLUMNS] {
  let weights = exp(scores - rowmax(scores))
  return weights * (1.0 / rowsum(weights))
}

// For rows that come in pieces: each row's largest score so far, and its sum of exp(score - peak).
record OnlineSoftmax { peak: any, total: any }

// A piece's exp(score - peak), and the factor by which the new peak shrinks what earlier pieces gave.
record SoftmaxPiece { weights: any, shrink: any }

// The peak is finite, so that a piece of nothing but -INFINITY adds zero and not NaN.
fn online_softmax(rows: int) -> OnlineSoftmax {
  return OnlineSoftmax(peak = tile<f32>[rows, 1](-3.0e38), total = tile<f32>[rows, 1](0.0))
}

fn absorb_scores<ROWS, COLUMNS>(var state: OnlineSoftmax, scores: tile<f32>[ROWS, COLUMNS]) -> SoftmaxPiece {
  let peak = max(state.peak, rowmax(scores))
  let piece = SoftmaxPiece(weights = exp(scores - peak), shrink = exp(state.peak - peak))
  state.total = state.total * piece.shrink + rowsum(piece.weights)
  state.peak = peak
  return piece
}
