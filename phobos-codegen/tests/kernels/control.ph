// Parameters, the context and control flow.

@launch(96)
@grid(3, 2, 2)
kernel context(out: tensor<i32>[2, 2, 3, 96, 8]) {
  let position = [ctx.thread, ctx.lane, ctx.warp, ctx.thread / 4 % 8]
  out[ctx.block.z, ctx.block.y, ctx.block.x, ctx.thread, 0 :+ 4] = position
  out[ctx.block.z, ctx.block.y, ctx.block.x, ctx.thread, 4 :+ 4] = [ctx.blocks.x, ctx.blocks.y, ctx.blocks.z, ctx.warp / 2]
}

@launch(32)
@grid(1)
kernel parameters(
  flag: bool, byte: i8, wide: i64, short: u16, half: f16, brain: bf16, single: f32, double: f64,
  integers: tensor<i64>[N], floats: tensor<f64>[4],
) {
  if ctx.thread == 0 {
    integers[0 :+ 4] = [i64(flag), i64(byte), wide, i64(short)]
    integers[N - 1] = i64(N)
    floats[0 :+ 4] = [f64(half), f64(brain), f64(single), double]
  }
}

fn first_multiple(from: i32, of: i32) -> i32 {
  for i in range(from, from + 6) {
    if i % of == 0 { return i }
  }
  return -1
}

@launch(64)
@grid(1)
kernel branches(x: tensor<u32>[64], out: tensor<i32>[64, 4]) {
  let limit = i32(x[ctx.thread] % 40)
  var total = 0
  for i in range(-3, limit, 2) {
    if i == 5 { continue }
    if i > 30 { break }
    for<unroll 4> j in range(0, i) { total += i * j }
  }
  out[ctx.thread, 0] = total

  var steps = 0
  var n = limit + 1
  while n != 1 {
    n = if n % 2 == 0 { n / 2 } else { 3 * n + 1 }
    steps += 1
  }
  out[ctx.thread, 1] = steps
  out[ctx.thread, 2] = first_multiple(limit, 7)
  if limit < 20 { return }
  var rounds = 0
  for i in range(u8(limit), u8(250), u8(3)) { rounds += i32(i) }
  out[ctx.thread, 3] = rounds
}

// Each warp runs a different number of rounds, so every remainder occurs.
@launch(256)
@grid(1)
kernel unrolled_collectives(x: tensor<i32>[256]) {
  var value = x[ctx.thread]
  for<unroll 3> i in range(1, 2 * ctx.warp, 2) {
    value = value * 3 + shuffle_xor(value, i)
  }
  x[ctx.thread] = value
}

@launch(128)
@grid(1)
kernel collectives(x: tensor<u32>[128], y: tensor<f32>[128], out: tensor<u32>[8, 128]) {
  shared exchange: tensor<u32>[128]
  let t = ctx.thread
  let own = x[t]
  out[0, t] = shuffle(own, i32(own % 32))
  out[1, t] = shuffle_xor(own, 5)
  out[2, t] = shuffle_up(own, 3)
  out[3, t] = shuffle_down(own, 7)
  out[4, t] = ballot(own % 3 == 0)
  out[5, t] = count_ones(ballot(elect()))
  y[t] = shuffle_xor(y[t], 16)

  exchange[t] = own
  sync_warp()
  out[6, t] = exchange[t ^ 1]
  if ctx.warp < 2 { barrier(1, 64) } else { barrier(2, 64) }
  let partner = exchange[t ^ 32]
  barrier()
  out[7, t] = partner + exchange[127 - t]
}
