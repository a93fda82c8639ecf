// Tensor-core instructions, on whatever the inputs hold.

@launch(32)
@grid(1)
kernel matrix_loads(from: tensor<f16>[32, 8], to: tensor<f16>[6, 32, 8]) {
  shared rows: tensor<f16>[32, 8]
  let lane = ctx.lane
  store(rows[lane, :], load(from[lane, :]))
  sync_warp()
  for<unroll> i in range(0, 3) {
    store(to[i, lane, 0 :+ (2 << i)], load_matrix(rows[31 - lane, :], 1 << i))
    store(to[3 + i, lane, 0 :+ (2 << i)], load_matrix<transposed>(rows[lane, :], 1 << i))
  }
}

@launch(32)
@grid(1)
kernel products(
  halves: tensor<f16>[32, 16], brains: tensor<bf16>[32, 16], bytes: tensor<i8>[32, 32],
  sums: tensor<f32>[3, 32, 4], counts: tensor<i32>[32, 4],
) {
  let lane = ctx.lane
  store(sums[0, lane, :], mma(load(halves[lane, 0 :+ 4]), load(halves[lane, 8 :+ 2]), load(sums[0, lane, :])))
  store(sums[1, lane, :], mma(load(halves[lane, 0 :+ 8]), load(halves[lane, 8 :+ 4]), load(sums[1, lane, :])))
  if chip.bf16 {
    store(sums[2, lane, :], mma(load(brains[lane, 0 :+ 8]), load(brains[lane, 8 :+ 4]), load(sums[2, lane, :])))
  }
  if chip.deep_mma {
    store(counts[lane, :], mma(load(bytes[lane, 0 :+ 16]), load(bytes[lane, 16 :+ 8]), load(counts[lane, :])))
  }
}

// Four-bit codes become an `a` fragment, as a quantised product makes them.
fn unpack(word: u32, affine: vec<f16, 2>) -> vec<f16, 8> {
  fn pair(index: int) -> vec<f16, 2> {
    let codes = logic3(word >> 4 * index, 0x000f000f, 0x64006400, 0xea) as vec<f16, 2> - 1024.0
    return fma(codes, [affine[0], affine[0]], [affine[1], affine[1]])
  }
  return flatten([pair(index) for index in range(0, 4)])
}

// Two warpgroups multiply while a third gives them its registers.
@launch(384)
@grid(1)
kernel warpgroup_product(
  codes: tensor<u32>[K, 256, 4], affine: tensor<f16>[256, 2], b: tensor<f16>[2, 128, 64],
  out: tensor<f32>[256, 64], narrow: tensor<f16>[256, 64],
) {
  shared staged: tensor<f16>[2, 128, 64]
  let t = ctx.thread
  if t < 256 { store(staged[t / 128, t % 128, :], load(b[t / 128, t % 128, :])) }
  fence_async()
  barrier()
  if ctx.warp >= 8 {
    release_registers(40)
    return
  }
  take_registers(232)
  var sums: vec<f32, 64> = 0.0
  let scales = load(affine[t, :]) * 0.001953125
  for step in range(0, K) {
    let words = load<stream>(codes[step, t, :])
    for<unroll> k in range(0, 4) {
      wgmma_wait(2)
      wgmma(sums, unpack(words[k], scales), staged[step % 2, :, 16 * k :+ 16])
    }
  }
  wgmma_wait(0, sums)
  store(out[t, :], sums)
  store(narrow[t, :], f16(sums))
}

@launch(128)
@grid(1)
kernel warpgroup_bf16(a: tensor<bf16>[128, 8], b: tensor<bf16>[16, 64], out: tensor<f32>[128, 8]) {
  shared staged: tensor<bf16>[16, 64]
  let t = ctx.thread
  store(staged[t / 8, t % 8 * 8 :+ 8], load(b[t / 8, t % 8 * 8 :+ 8]))
  fence_async()
  barrier()
  var sums = load(out[t, :])
  wgmma(sums, load(a[t, :]), staged[:, 48 :+ 16])
  wgmma_wait(0, sums)
  store(out[t, :], sums)
}
