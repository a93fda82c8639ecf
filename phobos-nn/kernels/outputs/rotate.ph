// Ends the projection to queries, keys and values: turns the first two by their position, and files the
// last two in the KV cache.

import "std/math.ph"
import "../attention/cache.ph"
import "../pass.ph"

record Output {
  queries: tensor<f16>[ROWS, HEADS, HEAD]
  cache: tensor<f16>[_, KV_HEADS, PAGE_HALVES]
  places: tensor<i32>[ROWS, 4]
  // How far each pair of a head turns with each position, in 2^-64 of a turn. Multiplying wraps away the
  // whole turns, so the angle is as exact at the end of a long context as at its start.
  rates: tensor<u64>[HEAD / 2]
}

record Prepared { position: i32, page: i32, rate: u64 }

const F16_MAX = 65504.0
const UNPREPARED = Prepared(0, 0, 0)

fn prepare(output: Output, row: i32, at: i32) -> Prepared {
  let place = load<read_only>(output.places[row])
  return Prepared(place[POSITION], place[PAGE_OF_ROW], load<read_only>(output.rates[u32(at) % HEAD / 2]))
}

fn finish(output: Output, row: i32, at: i32, prepared: Prepared, pair: vec<f32, 2>) {
  let head = i32(u32(at) / HEAD)
  let dimension = u32(at) % HEAD
  let turn = i32(u64(u32(prepared.position)) * prepared.rate >> 32)
  let turned = rotate(pair, f32(turn) * (PI / (1 << 31)))
  let is_value = head >= HEADS + KV_HEADS
  let halves = f16(clamp(where(is_value, pair, turned * where(head < HEADS, SCORE_SCALE, 1.0)), -F16_MAX, F16_MAX))
  let slot = u32(prepared.position) % PAGE
  if head < HEADS {
    store(output.queries[row, head, dimension :+ 2], halves)
  } else if is_value {
    let page = output.cache[prepared.page, head - HEADS - KV_HEADS]
    for<unroll> i in range(0, 2) { page[value_place(slot, dimension) + 2 * i] = halves[i] }
  } else {
    store(output.cache[prepared.page, head - HEADS, key_place(slot, dimension) :+ 2], halves)
  }
}
