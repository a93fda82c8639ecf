// The matrix of a projection: up to three parts, one below the other, each in a format of its own.

import "layout.ph"

param INPUTS
param FORMAT_A
param FORMAT_B = FORMAT_A
param FORMAT_C = FORMAT_A
// Each a multiple of STRIP.
param OUTPUTS_A
param OUTPUTS_B = 0
param OUTPUTS_C = 0

const FORMATS = [FORMAT_A, FORMAT_B, FORMAT_C]
const OUTPUTS = [OUTPUTS_A, OUTPUTS_B, OUTPUTS_C]

fn units(FORMAT: module) -> int { return ceil_div(INPUTS, FORMAT.COLUMNS) }

record Matrix {
  a: tensor<u32>[OUTPUTS_A / STRIP, units(FORMAT_A), unit_words(FORMAT_A)]
  b: tensor<u32>[OUTPUTS_B / STRIP, units(FORMAT_B), unit_words(FORMAT_B)]
  c: tensor<u32>[OUTPUTS_C / STRIP, units(FORMAT_C), unit_words(FORMAT_C)]
}

// `first_output` is the part's first row in the whole matrix.
record Part { FORMAT: module, weights: tensor<u32>[_, _, _], first_output: int }

// How many bands of `height` rows cover the matrix, when none crosses from one part into the next.
fn bands(height: int) -> int { return sum(ceil_div(OUTPUTS, height)) }

// Calls visit(part, band) with the part that a band lies in, and the band's number within it.
fn in_part(matrix: Matrix, band: i32, height: int, visit: fn) {
  let counts = ceil_div(OUTPUTS, height)
  if OUTPUTS_B == 0 || band < counts[0] {
    visit(Part(FORMAT_A, matrix.a, 0), band)
  } else if OUTPUTS_C == 0 || band < counts[0] + counts[1] {
    visit(Part(FORMAT_B, matrix.b, OUTPUTS_A), band - counts[0])
  } else {
    visit(Part(FORMAT_C, matrix.c, OUTPUTS_A + OUTPUTS_B), band - counts[0] - counts[1])
  }
}
