// C = A B in f32, on tensor cores, with room for f16 copies of A and B. Large products are faster this way than
// by gemm_tf.ph, which reads every f32 operand again for each tile that uses it.

fn round_to_f16(from: tensor<f32>[ROWS, COLUMNS], to: tensor<f16>[ROWS, COLUMNS]) {
  const HEIGHT = 64
  const WIDTH = 256
  let across = ceil_div(COLUMNS, WIDTH)
  for piece in range(ctx.block.x, ceil_div(ROWS, HEIGHT) * across, ctx.blocks.x) {
    let top = piece / across * HEIGHT
    let left = piece % across * WIDTH
    to[top :+ HEIGHT, left :+ WIDTH] = from[top :+ HEIGHT, left :+ WIDTH]
  }
}

// Blocks go down a band of this many tiles before they move right, so those that run together share L2.
const BAND = 16

@autotune(BM in [128, 64, 256], BN in [if chip.wgmma { 256 } else { 128 }, 64, 128], BK in [64, 32])
@launch(256)
@persistent
@aligned(K = 8, N = 8)
@tensorcore
@dynshared
kernel gemm_round_first(
  A: tensor<f32>[M, K], B: tensor<f32>[K, N], C: tensor<f32>[M, N], A16: tensor<f16>[M, K], B16: tensor<f16>[K, N],
) {
  round_to_f16(A, A16)
  round_to_f16(B, B16)
  grid_barrier()
  let across = ceil_div(N, BN)
  for tile in range(ctx.block.x, ceil_div(M, BAND * BM) * BAND * across, ctx.blocks.x) {
    let top = (tile / (BAND * across) * BAND + tile % BAND) * BM
    let left = tile / BAND % across * BN
    if top < M {
      var total: tile<f32>[BM, BN] = 0.0
      for k in range(0, K, BK) {
        total += dot(A16[top :+ BM, k :+ BK], B16[k :+ BK, left :+ BN])
      }
      C[top :+ BM, left :+ BN] = total
    }
  }
}
