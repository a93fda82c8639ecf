// Keys and values as bytes, with an f16 scale for each 32. A sheet has all its codes and then its scales.

import "std/math.ph"
import "../heads.ph"

const BLOCK = 32
const LINES = PAGE / 2 + PAGE / BLOCK
const PLAIN = false
// Two words of codes, each plus 128, and the scale.
const ZEROS = vec<u32, 3>(0)
// The largest value whose scale is exact and whose product stays within f16.
const LARGEST = 127.0 * 512.0

fn codes_of(sheet: tensor<f16>[LINES, HEAD]) -> any { return sheet as tensor<u32>[PAGE, HEAD / 8, 2] }
fn scales_of(sheet: tensor<f16>[LINES, HEAD]) -> any { return sheet[PAGE / 2] as tensor<u16>[PAGE, HEAD / BLOCK] }

// Four neighbouring lanes hold a block.
fn encode(unbounded: vec<f32, 8>) -> vec<u32, 3> {
  let values = clamp(unbounded, -LARGEST, LARGEST)
  let peak = combine_lanes(max(abs(values)), max, mask = 3)
  let codes = u8(i32(round(values * (127.0 / max(peak, 1.0e-30)))) + 128) as vec<u32, 2>
  return [codes[0], codes[1], u32(f16(peak * (1.0 / 127.0)) as u16)]
}

// A byte under the exponent 0x64 is 1024 plus itself.
fn decode(stored: vec<u32, 3>) -> vec<f16, 8> {
  let biased = [permute(stored[pair / 2], 0x64646464, 0x4140 + pair % 2 * 0x0202) for pair in range(0, 4)]
  return (biased as vec<f16, 8> - 1152.0) * (u16(stored[2]) as f16)
}

fn read(sheet: tensor<f16>[LINES, HEAD], slot: i32, dimension: i32, later: int) -> vec<u32, 3> {
  let codes = load((codes_of(sheet)[slot, dimension / 8] as tensor<u32>[PAGE, HEAD / 4])[later, :2])
  let scale = (scales_of(sheet)[slot, dimension / BLOCK] as tensor<u16>[PAGE, HEAD / BLOCK])[later, 0]
  return [codes[0], codes[1], u32(scale)]
}

fn write(sheet: tensor<f16>[LINES, HEAD], slot: i32, dimension: i32, stored: vec<u32, 3>) {
  store(codes_of(sheet)[slot, dimension / 8], stored[:2])
  if dimension % BLOCK == 0 { scales_of(sheet)[slot, dimension / BLOCK] = u16(stored[2]) }
}
