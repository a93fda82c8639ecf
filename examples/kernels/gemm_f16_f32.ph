// C = A B, from f16 to f32.
@autotune(BM in [128, 64, 256], BN in [if chip.async_copy { 256 } else { 128 }, 64, 128], BK in [64, 32])
@launch(256)
@grid(ceil_div(M, BM), ceil_div(N, BN))
@aligned(K = 8, N = 8)
@tensorcore
@dynshared
kernel gemm_f16_f32(A: tensor<f16>[M, K], B: tensor<f16>[K, N], C: tensor<f32>[M, N]) {
  let top = ctx.block.x * BM
  let left = ctx.block.y * BN
  var total: tile<f32>[BM, BN] = 0.0
  for k in range(0, K, BK) {
    total += dot(A[top :+ BM, k :+ BK], B[k :+ BK, left :+ BN])
  }
  C[top :+ BM, left :+ BN] = total
}
