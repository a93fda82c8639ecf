// The input of a projection, and what is done to it on the way in.

import "std/math.ph"

// A multiple of 16.
param INPUTS
// RMS-normalise the input. Its scalar factor is applied to the products.
param NORMED = false
// The input is silu(gate) * up, of a row that holds the one after the other.
param GATED = false

record Input {
  values: tensor<f32>[ROWS, if GATED { 2 * INPUTS } else { INPUTS }]
  gain: tensor<f32>[if NORMED { INPUTS } else { 0 }]
  epsilon: f32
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

fn norm_factor(input: Input, squares: f32) -> f32 { return rsqrt(squares * (1.0 / INPUTS) + input.epsilon) }

// Tensor cores take f16, in which an outlier would overflow. So activations are multiplied by the power
// of two that brings their peak to the top of its range, and the products by the inverse.
record Scaling { apply: f32, undo: f32 }

fn scaling_for(peak: f32) -> Scaling {
  let exponent = min(max(peak as i32 >> 23, 15), 254)
  return Scaling((268 - exponent << 23) as f32, (exponent - 14 << 23) as f32)
}
