// Some of a layer's experts are in slots of the cache, and a map says where.

import "../../weights/layout.ph"
import "../../weights/matrix.ph"
import "../slots.ph"

param COUNT
// Whether the matrix is an expert's second.
param IS_DOWN = false

record Experts { slabs: table<u32>[MOST_SLABS], homes: tensor<i32>[COUNT, 4] }

fn holds(experts: Experts, expert: i32) -> bool { return experts.homes[expert, HELD] != 0 }

fn part_from(experts: Experts, expert: i32, skipped: int, FORMAT: module, outputs: int) -> tensor<u32>[_, _, _] {
  let home = load(experts.homes[expert])
  return strips_at(experts.slabs, home[SLAB], home[if IS_DOWN { DOWN } else { GATE_UP }] + skipped, FORMAT, outputs, INPUTS)
}

fn part_a(experts: Experts, expert: i32) -> tensor<u32>[_, _, _] { return part_from(experts, expert, 0, FORMAT_A, OUTPUTS_A) }
fn part_b(experts: Experts, expert: i32) -> tensor<u32>[_, _, _] {
  return part_from(experts, expert, matrix_words(FORMAT_A, OUTPUTS_A, INPUTS), FORMAT_B, OUTPUTS_B)
}
