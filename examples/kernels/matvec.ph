// y = W x, in lanes. A warp takes a row, and each of its lanes 16 bytes of that row at a time.
const RUN = 8

@autotune(WARPS in [4, 16])
@launch(WARPS * 32)
@grid(ceil_div(N, WARPS))
kernel matvec(W: tensor<f16>[N, K], x: tensor<f32>[K], y: tensor<f32>[N]) {
  let row = ctx.block.x * ctx.warps + ctx.warp
  if row >= N { return }

  var part = 0.0
  // `load` promises alignment, which rows have only if they are whole runs.
  if K % RUN == 0 {
    for<unroll 4> at in range(ctx.lane * RUN, K, ctx.lanes * RUN) {
      part += sum(f32(load<stream>(W[row, at :+ RUN])) * load<read_only>(x[at :+ RUN]))
    }
  } else {
    for at in range(ctx.lane, K, ctx.lanes) { part += W[row, at] * x[at] }
  }
  let whole = sum<over ctx.lane>(part)
  if ctx.lane == 0 { y[row] = whole }
}
