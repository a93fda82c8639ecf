// Keys and values in f16.

import "../heads.ph"

const LINES = PAGE
const PLAIN = true
const ZEROS = vec<u32, 4>(0)

fn encode(values: vec<f32, 8>) -> vec<u32, 4> { return f16(values) as vec<u32, 4> }
fn decode(stored: vec<u32, 4>) -> vec<f16, 8> { return stored as vec<f16, 8> }

fn run_at(sheet: tensor<f16>[LINES, HEAD], slot: i32, dimension: i32, later: int) -> any {
  return (sheet[slot, dimension] as tensor<f16>[LINES, HEAD])[later, :8]
}

fn read(sheet: tensor<f16>[LINES, HEAD], slot: i32, dimension: i32, later: int) -> vec<u32, 4> {
  return load(run_at(sheet, slot, dimension, later)) as vec<u32, 4>
}

fn write(sheet: tensor<f16>[LINES, HEAD], slot: i32, dimension: i32, stored: vec<u32, 4>) {
  store(sheet[slot, dimension :+ 8], decode(stored))
}
