// residual += the weighted sum of the experts that the CPU ran, read from pinned host memory.

const THREADS = 128

@launch(THREADS)
@grid(ceil_div(QUADS, THREADS))
kernel experts_collect(cpu_results: tensor<f32>[QUADS, 4], residual: tensor<f32>[QUADS, 4]) {
  allow_next()
  let at = ctx.block.x * THREADS + ctx.thread
  let sum = load(cpu_results[min(at, QUADS - 1)])
  wait_for_previous()
  if at < QUADS { store(residual[at], load(residual[at]) + sum) }
}
