// C = A B in full f32 precision, without tensor cores. Any sizes will do.
@autotune(BM in [128, 64, 256], BN in [128, 64, 256], BK in [16, 32], THREADS in [128, 256], STAGES in [3, 2, 4])
@launch(THREADS, BLOCKS)
@autotune(BLOCKS in [1, 2])
@grid(ceil_div(M, BM), ceil_div(N, BN))
@pipeline(STAGES)
@dynshared
kernel product(A: tensor<f32>[M, K], B: tensor<f32>[K, N], C: tensor<f32>[M, N]) {
  let top = ctx.block.x * BM
  let left = ctx.block.y * BN
  var total: tile<f32>[BM, BN] = 0.0
  for k in range(0, K, BK) {
    total += dot(A[top :+ BM, k :+ BK], B[k :+ BK, left :+ BN])
  }
  C[top :+ BM, left :+ BN] = total
}
