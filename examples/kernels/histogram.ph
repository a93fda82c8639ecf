// The histograms of one node of a gradient-boosted tree: for each feature and bin, the sums of the gradients
// and of the Hessians of the node's samples. It adds to `sums`, which `best_split.ph` then searches.

// No entry of `bins` reaches this.
param BINS = 256

// A block sums one feature of SHARE samples in shared memory, where atomics are cheap.
@autotune(SHARE in [2048, 16384])
@launch(256)
@grid(ceil_div(MEMBERS, SHARE), FEATURES)
kernel histogram(
  bins: tensor<u8>[FEATURES, SAMPLES],
  gradients: tensor<f32>[SAMPLES],
  hessians: tensor<f32>[SAMPLES],
  members: tensor<i32>[MEMBERS],
  sums: tensor<f32>[FEATURES, 2, BINS],
) {
  let feature = ctx.block.y
  let first = ctx.block.x * SHARE

  // The compiler puts the barriers around lane code that indexes a tile.
  var own: tile<f32>[2, BINS] = 0.0
  for member in range(first + ctx.thread, min(first + SHARE, MEMBERS), ctx.threads) {
    let sample = members[member]
    let bin = bins[feature, sample]
    atomic_add(own[0, bin], gradients[sample])
    atomic_add(own[1, bin], hessians[sample])
  }
  for bin in range(ctx.thread, BINS, ctx.threads) {
    atomic_add(sums[feature, 0, bin], own[0, bin])
    atomic_add(sums[feature, 1, bin], own[1, bin])
  }
}
