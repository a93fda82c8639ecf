// Flash attention: O = softmax(Q K^T / sqrt(D)) V for each head, without ever storing the scores.

// The width of a head.
param D = 64
// Whether a query sees only the keys up to its own position.
param CAUSAL = false

@autotune(BM in [64, 128], BN in [64, 32, 128])
@launch(128)
@grid(ceil_div(S, BM), H)
@tensorcore
@dynshared
kernel attention(Q: tensor<f16>[H, S, D], K: tensor<f16>[H, S, D], V: tensor<f16>[H, S, D], O: tensor<f16>[H, S, D]) {
  let head = ctx.block.y
  let top = ctx.block.x * BM
  let end = if CAUSAL { min(S, top + BM) } else { S }
  let scale = LOG2_E * rsqrt(f32(D))

  var queries = Q[head, top :+ BM, :]
  var peak: tile<f32>[BM, 1] = -INFINITY
  var total: tile<f32>[BM, 1] = 0.0
  var out: tile<f32>[BM, D] = 0.0
  for first in range(0, end, BN) {
    let key = first + iota(BM, BN, 1)
    let seen = if CAUSAL { key <= top + iota(BM, BN, 0) } else { key < S }
    let scores = where(seen, dot_t(queries, K[head, first :+ BN, :]) * scale, -INFINITY)

    // What has been summed so far shrinks when a row's peak rises.
    let higher = max(peak, rowmax(scores))
    let shrink = exp2(peak - higher)
    let weights = exp2(scores - higher)
    peak = higher
    total = total * shrink + rowsum(weights)
    out = out * shrink + dot(f16(weights), V[head, first :+ BN, :])
  }
  O[head, top :+ BM, :] = out * (1.0 / total)
}
