// Flash attention in full f32 precision, without tensor cores: O = softmax(Q K^T / sqrt(D)) V for each head.

// The width of a head.
param D = 64

@autotune(BM in [32, 64], BN in [if chip.wgmma { 128 } else { 64 }, 32, 64])
@launch(128, 2)
@grid(ceil_div(S, BM), H)
@dynshared
kernel attention(Q: tensor<f32>[H, S, D], K: tensor<f32>[H, S, D], V: tensor<f32>[H, S, D], O: tensor<f32>[H, S, D]) {
  let head = ctx.block.y
  let top = ctx.block.x * BM

  var queries = Q[head, top :+ BM, :] * (LOG2_E * rsqrt(f32(D)))
  var peak: tile<f32>[BM, 1] = -INFINITY
  var total: tile<f32>[BM, 1] = 0.0
  var out: tile<f32>[BM, D] = 0.0
  for first in range(0, S, BN) {
    let scores = where(first + iota(BM, BN, 1) < S, dot_t(queries, K[head, first :+ BN, :]), -INFINITY)

    // What has been summed so far shrinks when a row's peak rises.
    let higher = max(peak, rowmax(scores))
    let shrink = exp2(peak - higher)
    let weights = exp2(scores - higher)
    peak = higher
    total = total * shrink + rowsum(weights)
    out = out * shrink + dot(weights, V[head, first :+ BN, :])
  }
  O[head, top :+ BM, :] = out * (1.0 / total)
}
