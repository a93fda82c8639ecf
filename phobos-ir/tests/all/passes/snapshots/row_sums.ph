// Two warps, each with one row: a 16-byte load, a sum in the thread, five shuffles, and one lane's store.
@launch(64)
kernel row_sums(X: tensor<f32>[2, 128], y: tensor<f32>[2, 1]) {
  y[:, :] = rowsum(X[:, :])
}
