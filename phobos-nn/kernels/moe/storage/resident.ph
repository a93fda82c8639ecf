// All of a layer's experts are on the device, one after another.

import "../../linear/matrix.ph"
import "../../quant/constants.ph"
import "../../quant/layout.ph"

param EXPERTS

record Experts {
  a: tensor<u32>[EXPERTS, OUTPUTS_A / STRIP, units(FORMAT_A), unit_words(FORMAT_A)]
  b: tensor<u32>[EXPERTS, OUTPUTS_B / STRIP, units(FORMAT_B), unit_words(FORMAT_B)]
}

fn holds(experts: Experts, expert: i32) -> bool { return true }
fn part_a(experts: Experts, expert: i32) -> tensor<u32>[_, _, _] { return experts.a[expert] }
fn part_b(experts: Experts, expert: i32) -> tensor<u32>[_, _, _] { return experts.b[expert] }
