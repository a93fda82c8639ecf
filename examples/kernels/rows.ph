// y = W x, in tiles and lanes. K is a multiple of 128. Launch it with ceil(N / 4) blocks.
//
// A tile shared by the block, read lane by lane: one warp to a row.
@autotune(K in [512])
@launch(128)
kernel rows(W: tensor<f32>[N, K], x: tensor<f32>[1, K], y: tensor<f32>[N]) {
  let row = ctx.block.x * ctx.warps + ctx.warp
  var xs = x[0 :+ 1, :]
  var part = 0.0
  if row < N {
    for<unroll 2> k in range(0, K, ctx.lanes * 4) {
      let at = k + ctx.lane * 4
      part += sum(W[row, at :+ 4] * xs[0, at :+ 4])
    }
  }
  let whole = sum<over ctx.lane>(part)
  if row < N && ctx.lane == 0 { y[row] = whole }
}
