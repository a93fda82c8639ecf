// C = A B in full f32 precision, without tensor cores. Any sizes will do.
@autotune(BM in [128, 64], BN in [128, 64], BK in [if chip.async_copy { 32 } else { 16 }, 8, 16], THREADS in [128, 256])
@launch(THREADS, 2)
@grid(ceil_div(M, BM), ceil_div(N, BN))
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
