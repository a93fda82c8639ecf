// The f16 copies that cuBLAS needs before it can put f32 data on the tensor cores.
const BLOCK = 2048

@launch(256)
@grid(ceil_div(N, BLOCK))
@aligned(N = 8)
kernel narrow(wide: tensor<f32>[N], copy: tensor<f16>[N]) {
  let first = ctx.block.x * BLOCK
  copy[first :+ BLOCK] = wide[first :+ BLOCK]
}
