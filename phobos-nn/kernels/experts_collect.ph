// Adds what the host's cores made of their experts to the residual.

const THREADS = 128

@launch(THREADS)
@grid(ceil_div(QUADS, THREADS))
kernel experts_collect(answer: tensor<f32>[QUADS, 4], residual: tensor<f32>[QUADS, 4]) {
  allow_next()
  let at = ctx.block.x * THREADS + ctx.thread
  let sum = load(answer[min(at, QUADS - 1)])
  wait_for_previous()
  if at < QUADS { store(residual[at], load(residual[at]) + sum) }
}
