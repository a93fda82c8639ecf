// Keys and values in f16.

import "../../common/constants.ph"
import "../layer.ph"

const LINES = PAGE
const IS_F16 = true
const ZEROS = vec<u32, 4>(0)

fn encode(values: vec<f32, 8>) -> vec<u32, 4> { return f16(values) as vec<u32, 4> }
fn decode(stored: vec<u32, 4>) -> vec<f16, 8> { return stored as vec<f16, 8> }

fn run_at(kv_block: tensor<f16>[LINES, HEAD_DIM], page_offset: i32, dim: i32, later: int) -> any {
  return (kv_block[page_offset, dim] as tensor<f16>[LINES, HEAD_DIM])[later, :8]
}

fn read(kv_block: tensor<f16>[LINES, HEAD_DIM], page_offset: i32, dim: i32, later: int) -> vec<u32, 4> {
  return load(run_at(kv_block, page_offset, dim, later)) as vec<u32, 4>
}

fn write(kv_block: tensor<f16>[LINES, HEAD_DIM], page_offset: i32, dim: i32, stored: vec<u32, 4>) {
  store(kv_block[page_offset, dim :+ 8], decode(stored))
}
