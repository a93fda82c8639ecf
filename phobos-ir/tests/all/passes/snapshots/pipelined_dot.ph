// One warp and two `mma.sync`s a round, from two buffers for each operand.
@launch(32)
@aligned(K = 16)
@tensorcore
@pipeline(2)
kernel pipelined_dot(A: tensor<f16>[16, K], B: tensor<f16>[K, 16], C: tensor<f32>[16, 16]) {
  var total: tile<f32>[16, 16] = 0.0
  for k in range(0, K, 16) { total += dot(A[:, k :+ 16], B[k :+ 16, :]) }
  C[:, :] = total
}
