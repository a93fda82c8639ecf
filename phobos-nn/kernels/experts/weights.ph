// Where the experts' weights are. The settings of `weights/matrix.ph` describe one expert's matrix.

import "../weights/layout.ph"
import "../weights/matrix.ph"
import "homes/cached.ph" as cached
import "homes/resident.ph" as resident

// The device has only some of the experts. Kernels pass over the others.
param CACHED = false

// Has a record `Experts`, and holds(experts, expert), part_a(experts, expert) and part_b(experts, expert). Gate and up
// alternate row by row in part a. If their formats differ, they are a and b.
const HOME = if CACHED { cached } else { resident }

// Calls visit(part, band) as `in_part` does, for the matrix of one expert.
fn in_expert(experts: HOME.Experts, expert: i32, band: i32, height: int, visit: fn) {
  const BANDS_A = ceil_div(OUTPUTS_A, height)
  if OUTPUTS_B == 0 || band < BANDS_A {
    visit(Part(FORMAT_A, HOME.part_a(experts, expert), 0), band)
  } else {
    visit(Part(FORMAT_B, HOME.part_b(experts, expert), OUTPUTS_A), band - BANDS_A)
  }
}
