// Gathers the rows of the residual whose logits are wanted.

@launch(256)
@aligned(WIDTH = 16)
@grid(WANTED, ceil_div(WIDTH, 1024))
kernel gather_rows(residual: tensor<f32>[_, WIDTH], wanted: tensor<i32>[WANTED], gathered: tensor<f32>[WANTED, WIDTH]) {
  allow_next()
  wait_for_previous()
  let first = ctx.block.y * 1024
  gathered[ctx.block.x, first :+ 1024] = residual[wanted[ctx.block.x], first :+ 1024]
}
