// Sums each row of x. It does little but read, so its rate is the card's read bandwidth.
const WIDTH = 4096
const RUN = 4

@autotune(THREADS in [256, 512])
@launch(THREADS)
@grid(N)
kernel read(x: tensor<f32>[N, WIDTH], sums: tensor<f32>[N]) {
  var part = 0.0
  for<unroll> first in range(0, WIDTH, THREADS * RUN) {
    part += sum(load<stream>(x[ctx.block.x, first + ctx.thread * RUN :+ RUN]))
  }
  let whole = sum<over ctx.thread>(part)
  if ctx.thread == 0 { sums[ctx.block.x] = whole }
}
