// The Hadamard rotation of a projection's input, for models whose weights are stored in that basis:
//
//   x = H (signs * x) / sqrt(HADAMARD_SIZE), for each HADAMARD_SIZE columns

import "prologue.ph"

// A power of two up to 1,024, or 0 for no rotation.
param HADAMARD_SIZE = 0
// Heads are permuted first: head k + KEY_HEADS * r moves to r + (heads / KEY_HEADS) * k.
param HEAD_DIM = INPUTS
param KEY_HEADS = 1

// The column of the input that goes to `column`.
fn source_column(column: i32) -> i32 {
  if KEY_HEADS == 1 { return column }
  const REPEATS = INPUTS / HEAD_DIM / KEY_HEADS
  let place = column / HEAD_DIM
  return where(column < INPUTS, (place / REPEATS + place % REPEATS * KEY_HEADS) * HEAD_DIM + column % HEAD_DIM, INPUTS)
}

// Includes the factor that makes the transform orthogonal.
fn read_signs(signs: tensor<f32>[_], column: i32, count: int) -> vec<f32, count> {
  return if HADAMARD_SIZE > 0 {
    load<read_only>(signs[min(column, INPUTS - count) :+ count]) * (1.0 / sqrt(HADAMARD_SIZE))
  } else {
    1.0
  }
}

// The neighbouring warps that share one transform, when each has `k_slice` columns.
fn hadamard_warps(k_slice: int) -> int { return max(HADAMARD_SIZE / k_slice, 1) }
// The shared memory through which each of those warps passes its values to the others.
fn exchange_words(k_slice: int) -> int { return if hadamard_warps(k_slice) > 1 { k_slice } else { 0 } }

// The fast Walsh-Hadamard transform: butterflies within threads, within warps, and then between warps. sync() is a
// barrier of all the warps that call it. `again` says whether an earlier call may still be reading `exchange`.
fn hadamard<N>(var values: vec<f32, N>, exchange: tensor<f32>[_], again: any, sync: fn) {
  for<unroll> bit in range(0, 3) {
    let stride = 1 << bit
    if stride < min(HADAMARD_SIZE, N) {
      values = [values[i ^ stride] + if i & stride == 0 { values[i] } else { -values[i] } for i in range(0, N)]
    }
  }
  for<unroll> bit in range(0, 5) {
    let stride = 1 << bit
    if N * stride < HADAMARD_SIZE {
      values = fma(values, where(ctx.lane & stride == 0, 1.0, -1.0), shuffle_xor(values, stride))
    }
  }

  const WARPS = hadamard_warps(32 * N)
  if WARPS == 1 { return }
  fn quad(warp: i32, i: int) -> tensor<f32>[4] { return exchange[32 * (warp * N + i) + 4 * ctx.lane :+ 4] }
  if again { sync() }
  for<unroll> i in range(0, N, 4) { store(quad(ctx.warp, i), values[i :+ 4]) }
  sync()
  fn sign(warp: i32) -> f32 { return where(count_ones(warp & ctx.warp % WARPS) % 2 == 0, 1.0, -1.0) }
  values *= sign(ctx.warp)
  for<unroll> distance in range(1, WARPS) {
    let other = ctx.warp ^ distance
    values = fma(flatten([load(quad(other, i)) for i in range(0, N, 4)]), sign(other), values)
  }
}
