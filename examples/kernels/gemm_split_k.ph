// C += A B in f32, for a C with too few tiles to fill the card: SPLITS blocks share each tile's depth.
// They add their parts in no fixed order, so the last bits of C vary from run to run.
@autotune(BM in [128, 64], BN in [128, 64], BK in [if chip.async_copy { 32 } else { 16 }, 8, 16], SPLITS in [16, 8, 32])
@launch(128, 2)
@grid(ceil_div(M, BM), ceil_div(N, BN), SPLITS)
@dynshared
kernel product(A: tensor<f32>[M, K], B: tensor<f32>[K, N], C: tensor<f32>[M, N]) {
  let top = ctx.block.x * BM
  let left = ctx.block.y * BN
  let depth = ceil_div(K, SPLITS * BK) * BK
  let first = ctx.block.z * depth
  var total: tile<f32>[BM, BN] = 0.0
  for k in range(first, min(first + depth, K), BK) {
    total += dot(A[top :+ BM, k :+ BK], B[k :+ BK, left :+ BN])
  }

  // Lanes index a copy, which leaves `total` in registers while the loop runs.
  var part = total
  for row in range(ctx.warp, min(BM, M - top), ctx.warps) {
    for<unroll> lanes in range(0, BN, ctx.lanes) {
      let column = lanes + ctx.lane
      if left + column < N { atomic_add(C[top + row, left + column], part[row, column]) }
    }
  }
}
