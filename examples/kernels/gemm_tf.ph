// C = A B in f32, with A and B rounded to f16 on their way to the tensor cores.

// Blocks go down a band of this many tiles before they move right, so those that run together share L2.
const BAND = 16

@autotune(BM in [128, 64, 256], BN in [if chip.wgmma { 256 } else { 128 }, 64, 128], BK in [32, 64])
@launch(256)
@grid(min(BAND, ceil_div(M, BM)), ceil_div(N, BN), ceil_div(M, BAND * BM))
@aligned(K = 4, N = 4)
@tensorcore(f16)
@dynshared
kernel gemm_tf(A: tensor<f32>[M, K], B: tensor<f32>[K, N], C: tensor<f32>[M, N]) {
  let top = (ctx.block.z * BAND + ctx.block.x) * BM
  let left = ctx.block.y * BN
  if top >= M { return }
  var total: tile<f32>[BM, BN] = 0.0
  for k in range(0, K, BK) {
    total += dot(A[top :+ BM, k :+ BK], B[k :+ BK, left :+ BN])
  }
  C[top :+ BM, left :+ BN] = total
}
