// The best split of each feature, from the sums of `histogram.ph`: the last bin that goes left, and what the
// split gains. A feature where no split gains anything gives bin -1.

param BINS = 256

@launch(128)
@grid(FEATURES)
kernel best_split(
  sums: tensor<f32>[FEATURES, 2, BINS],
  regularizer: f32,
  least_hessian: f32,
  gains: tensor<f32>[FEATURES],
  splits: tensor<i32>[FEATURES],
) {
  fn score(gradient: any, hessian: any) -> any { return gradient * gradient / (hessian + regularizer) }

  let feature = ctx.block.x
  let gradients = sums[feature, 0, :]
  let hessians = sums[feature, 1, :]
  let gradient = sum(gradients)
  let hessian = sum(hessians)

  // One scan gives the left side of every split.
  let left_gradient = cumsum(gradients)
  let left_hessian = cumsum(hessians)
  let both_sides = score(left_gradient, left_hessian) + score(gradient - left_gradient, hessian - left_hessian)
  let allowed = min(left_hessian, hessian - left_hessian) >= least_hessian
  let gain = where(allowed, 0.5 * (both_sides - score(gradient, hessian)), 0.0)

  let best = max(gain)
  let bin = min(where(gain == best, iota(BINS), BINS))
  if ctx.thread == 0 {
    gains[feature] = max(best, 0.0)
    splits[feature] = if best > 0.0 { bin } else { -1 }
  }
}
