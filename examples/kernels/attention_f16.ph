// Flash attention: O = softmax(Q K^T / sqrt(D)) V for each head, without ever storing the scores.

// The width of a head.
param D = 64

// The outputs of BM queries from `top` on, taking BN keys at a time. If `causal`, a query sees only the
// keys up to its own position.
fn attend<S>(Q: tensor<f16>[S, D], K: any, V: any, top: i32, BM: int, BN: int, causal: any) -> tile<f32>[BM, D] {
  let scale = LOG2_E * rsqrt(f32(D))
  var queries = Q[top :+ BM, :]
  var peak: tile<f32>[BM, 1] = -INFINITY
  var total: tile<f32>[BM, 1] = 0.0
  var out: tile<f32>[BM, D] = 0.0
  for first in range(0, if causal { min(S, top + BM) } else { S }, BN) {
    var scores = dot_t(queries, K[first :+ BN, :])
    // Only the last rounds have keys to hide.
    if first + BN > if causal { top } else { S } {
      let key = first + iota(BM, BN, 1)
      scores = where(if causal { key <= top + iota(BM, BN, 0) } else { key < S }, scores, -INFINITY)
    }

    // What has been summed so far shrinks when a row's peak rises.
    let higher = max(peak, rowmax(scores) * scale)
    let shrink = exp2(peak - higher)
    let weights = exp2(scores * scale - higher)
    peak = higher
    total = total * shrink + rowsum(weights)
    out = out * shrink + dot(f16(weights), V[first :+ BN, :])
  }
  return out * (1.0 / total)
}

@autotune(BM in [128, 64], BN in [if chip.wgmma { 128 } else { 64 }, 32, 64])
@launch(2 * BM)
@grid(ceil_div(S, BM), H)
@tensorcore
@dynshared
kernel attention(Q: tensor<f16>[H, S, D], K: tensor<f16>[H, S, D], V: tensor<f16>[H, S, D], O: tensor<f16>[H, S, D]) {
  let head = ctx.block.y
  let top = ctx.block.x * BM
  O[head, top :+ BM, :] = attend(Q[head], K[head], V[head], top, BM, BN, causal = false)
}
