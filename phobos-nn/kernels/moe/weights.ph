// Where the experts' weights are. The settings of `linear/matrix.ph` describe one expert's matrix.

import "../linear/matrix.ph"
import "../quant/layout.ph"
import "storage/cached.ph" as cached
import "storage/resident.ph" as resident

// The device has only some of the experts. Kernels pass over the others.
param CACHED = false

// Has a record `Experts`, and holds(experts, expert), part_a(experts, expert) and part_b(experts, expert). Gate and up
// alternate row by row in part a. If their formats differ, they are a and b.
const STORAGE = if CACHED { cached } else { resident }

// Calls visit(part, m_tile) as `in_part` does, for the matrix of one expert.
fn in_expert(experts: STORAGE.Experts, expert: i32, m_tile: i32, tile_m: int, visit: fn) {
  const M_TILES_A = ceil_div(OUTPUTS_A, tile_m)
  if OUTPUTS_B == 0 || m_tile < M_TILES_A {
    visit(Part(FORMAT_A, STORAGE.part_a(experts, expert), 0), m_tile)
  } else {
    visit(Part(FORMAT_B, STORAGE.part_b(experts, expert), OUTPUTS_A), m_tile - M_TILES_A)
  }
}
