// y += a * x. The last block's tile is masked at the end of the vectors.
@autotune(BLOCK in [1024, 4096])
@launch(256)
@grid(ceil_div(N, BLOCK))
kernel saxpy(x: tensor<f32>[N], y: tensor<f32>[N], a: f32) {
  let first = ctx.block.x * BLOCK
  y[first :+ BLOCK] += a * x[first :+ BLOCK]
}
