// The Hadamard rotation of a projection's input, for models whose weights are stored in that basis.

import "input.ph"

// The length of the runs that are transformed: a power of two up to 1,024, or 0 for no rotation.
param RUN = 0
// Of heads of this size, number k + KEY_HEADS * r first moves to place r + (heads / KEY_HEADS) * k.
param HEAD = INPUTS
param KEY_HEADS = 1

// The column of the input that goes to `column`.
fn source_of(column: i32) -> i32 {
  if KEY_HEADS == 1 { return column }
  const REPEATS = INPUTS / HEAD / KEY_HEADS
  let place = column / HEAD
  return where(column < INPUTS, (place / REPEATS + place % REPEATS * KEY_HEADS) * HEAD + column % HEAD, INPUTS)
}

// With the factor that makes the transform orthogonal.
fn read_signs(signs: tensor<f32>[_], column: i32, count: int) -> vec<f32, count> {
  return if RUN > 0 { load<read_only>(signs[min(column, INPUTS - count) :+ count]) * (1.0 / sqrt(RUN)) } else { 1.0 }
}

// The neighbouring warps that share a run, when each has `span` columns.
fn run_warps(span: int) -> int { return max(RUN / span, 1) }
// The shared memory through which each of them shows the others its span.
fn shown_words(span: int) -> int { return if run_warps(span) > 1 { span } else { 0 } }

// The Walsh-Hadamard transform of each run: within threads, within warps, and then between warps. All warps that
// call it meet at meet(). `again` says whether an earlier call may still be reading `shown`.
fn hadamard<N>(var values: vec<f32, N>, shown: tensor<f32>[_], again: any, meet: fn) {
  for<unroll> bit in range(0, 3) {
    let stride = 1 << bit
    if stride < min(RUN, N) {
      values = [values[i ^ stride] + if i & stride == 0 { values[i] } else { -values[i] } for i in range(0, N)]
    }
  }
  for<unroll> bit in range(0, 5) {
    let stride = 1 << bit
    if N * stride < RUN { values = fma(values, where(ctx.lane & stride == 0, 1.0, -1.0), shuffle_xor(values, stride)) }
  }

  const SHARERS = run_warps(32 * N)
  if SHARERS == 1 { return }
  fn quad(warp: i32, i: int) -> tensor<f32>[4] { return shown[32 * (warp * N + i) + 4 * ctx.lane :+ 4] }
  if again { meet() }
  for<unroll> i in range(0, N, 4) { store(quad(ctx.warp, i), values[i :+ 4]) }
  meet()
  fn sign(warp: i32) -> f32 { return where(count_ones(warp & ctx.warp % SHARERS) % 2 == 0, 1.0, -1.0) }
  values *= sign(ctx.warp)
  for<unroll> distance in range(1, SHARERS) {
    let other = ctx.warp ^ distance
    values = fma(flatten([load(quad(other, i)) for i in range(0, N, 4)]), sign(other), values)
  }
}
