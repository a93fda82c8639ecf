// C = gain * A B, with f32 data rounded to f16 for the tensor cores. Any sizes will do.
// Launch it with ceil(M / BM) by ceil(N / BN) blocks.
@autotune(BM in [32, 128], BN in [32, 128], BK in [16, 32, 64])
@launch(256)
@tensorcore(f16)
kernel product(A: tensor<f32>[M, K], B: tensor<f32>[K, N], C: tensor<f32>[M, N], gain: f32) {
  let top = ctx.block.x * BM
  let left = ctx.block.y * BN
  var total: tile<f32>[BM, BN] = 0.0
  for k in range(0, K, BK) {
    var a = A[top :+ BM, k :+ BK]
    var b = B[k :+ BK, left :+ BN]
    total += dot(a, b)
  }
  C[top :+ BM, left :+ BN] = total * gain
}
