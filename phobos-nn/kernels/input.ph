// The input of a projection, and what is done to it on the way in.

import "std/math.ph"

// A multiple of 16.
param INPUTS
// The input is the residual, to which a branch's result must first be added, after a norm of its own.
param UPDATED = false
// RMS-normalise the input. Its scalar factor is applied to the products.
param NORMED = false
// The input is silu(gate) * up, of a row that holds the one after the other.
param GATED = false

record Input {
  values: tensor<f32>[ROWS, if GATED { 2 * INPUTS } else { INPUTS }]
  gain: tensor<f32>[if NORMED { INPUTS } else { 0 }]
  epsilon: f32
  update: tensor<f32>[ROWS, if UPDATED { INPUTS } else { 0 }]
  update_gain: tensor<f32>[if UPDATED { INPUTS } else { 0 }]
  update_epsilon: f32
  // Where the projection leaves the sum, for later stages.
  updated: tensor<f32>[ROWS, if UPDATED { INPUTS } else { 0 }]
}

// Columns past the end are zero.
fn read_input(input: Input, row: i32, column: i32, count: int) -> vec<f32, count> {
  var values: vec<f32, count> = 0.0
  if column < INPUTS {
    values = load(input.values[row, column :+ count])
    if GATED { values = silu(values) * load(input.values[row, INPUTS + column :+ count]) }
  }
  return values
}

fn read_gain(input: Input, column: i32, count: int) -> vec<f32, count> {
  return if NORMED { load<read_only>(input.gain[min(column, INPUTS - count) :+ count]) } else { 1.0 }
}

record Gains { norm: any, update: any }

fn read_gains(input: Input, column: i32, count: int) -> Gains {
  let at = min(column, INPUTS - count)
  return Gains(read_gain(input, column, count), if UPDATED { load<read_only>(input.update_gain[at :+ count]) } else { f32(0.0) })
}

// What follows is spelled with `fma`, so that it rounds the same way for any number of rows.
fn sum_of_squares<N>(values: vec<f32, N>) -> f32 {
  var total = 0.0
  for<unroll> i in range(0, N) { total = fma(values[i], values[i], total) }
  return total
}

// This thread's part in a row's sum of squares, when the block's first `threads` share the work.
fn share_of_squares(row: tensor<f32>[INPUTS], threads: int) -> f32 {
  const SWEEPS = ceil_div(INPUTS, 8 * threads)
  var mine: vec<f32, SWEEPS, 8> = 0.0
  for<unroll> sweep in range(0, SWEEPS) {
    let at = 8 * (sweep * threads + ctx.thread)
    if at < INPUTS { mine[sweep] = load(row[at :+ 8]) }
  }
  return sum([sum_of_squares(mine[sweep]) for sweep in range(0, SWEEPS)])
}

fn inverse_rms(squares: f32, epsilon: f32) -> f32 { return rsqrt(fma(squares, 1.0 / INPUTS, epsilon)) }
fn norm_factor(input: Input, squares: f32) -> f32 { return inverse_rms(squares, input.epsilon) }

// Adds the update, whose whole row has this sum of `squares`, to the `values` from `column`.
fn updated<N>(input: Input, row: i32, column: i32, values: vec<f32, N>, gains: Gains, squares: f32) -> vec<f32, N> {
  var update: vec<f32, N> = 0.0
  if column < INPUTS { update = load(input.update[row, column :+ N]) }
  return fma(update * gains.update, inverse_rms(squares, input.update_epsilon), values)
}

// Tensor cores take f16, in which an outlier would overflow. So activations are multiplied by the power
// of two that brings their peak to the top of its range, and the products by the inverse.
record Scaling { apply: f32, undo: f32 }

fn scaling_for(peak: f32) -> Scaling {
  let exponent = min(max(peak as i32 >> 23, 15), 254)
  return Scaling((268 - exponent << 23) as f32, (exponent - 14 << 23) as f32)
}
