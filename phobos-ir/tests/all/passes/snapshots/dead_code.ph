// The sum is never stored, so its loop goes. The ordered load stays, though nothing reads it.
kernel dead_code(x: tensor<f32>[N], flag: tensor<i32>[1]) {
  var total = 0.0
  for i in range(ctx.thread, N, ctx.threads) { total += x[i] }
  let seen = load<acquire>(flag[0])
  if ctx.thread < N { x[ctx.thread] = 1.0 }
}
