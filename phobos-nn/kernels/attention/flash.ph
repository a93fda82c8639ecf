// One warp's online softmax over the KV cache, for one or two octets of queries that share a KV head.
//
// Scores come out of the tensor core with lanes 4q to 4q + 3 holding query q. That is also the form of
// its second operand, so values are mixed transposed: lane 4p + t ends with dimensions 2p and 2p + 1 of
// each chunk, for queries 2t and 2t + 1.

import "cache.ph"

// The tiles that are taken at once, as far as registers allow.
const TILES = if HEAD > 128 { 1 } else { 2 }
const STRIDE = TILES * TILE

// By octet: the largest score of the lane's query, and the lane's share of the weights' total. `mixed` goes
// by octet and chunk.
record Softmax { top: any, total: any, mixed: any }

// Finite, so that the difference of two is a number.
const NO_SCORE = -1.0e30

fn empty_softmax(octets: int) -> Softmax {
  return Softmax(vec<f32, octets>(NO_SCORE), vec<f32, octets>(0.0), vec<f32, octets, CHUNKS, 4>(0.0))
}

fn load_query(query: tensor<f16>[HEAD]) -> vec<f16, CHUNKS, 4> {
  return [load(query[16 * chunk + ctx.lane % 4 * 4 :+ 4]) for chunk in range(0, CHUNKS)]
}

// Takes a value that goes by the lane's query to the layout of a chunk of `mixed`.
fn by_mixed(value: f32) -> vec<f32, 4> {
  let pair = [shuffle(value, ctx.lane % 4 * 8 + 4 * i) for i in range(0, 2)]
  return flatten([pair, pair])
}

// The last position that each of the lane's queries may see, and the last that has been written.
record Horizon { seen: any, written: i32 }

// Takes in the STRIDE positions from `first`. Unless `masked`, all of them are within the horizon.
fn absorb<OCTETS>(
  var softmax: Softmax, queries: vec<f16, OCTETS, CHUNKS, 4>, page: tensor<f16>[PAGE_HALVES], first: i32,
  horizon: Horizon, masked: bool,
) {
  let tiles = tiles_of(page)[u32(first) % PAGE / TILE :+ TILES, :, :, ctx.lane]
  let keys = load(tiles[:, 0])
  var values = load(tiles[:, 1])
  // The positions of the lane's four scores and values in a tile.
  let offsets = ctx.lane % 4 * 2 + [0, 1, 8, 9]

  var scores: vec<f32, OCTETS, TILES, 4> = 0.0
  for<unroll> tile in range(0, TILES) {
    for<unroll> half in range(0, 2) {
      var sums: vec<f32, 4> = 0.0
      for<unroll> chunk in range(0, CHUNKS) {
        let upper = queries[0, chunk]
        let lower = if OCTETS == 2 { queries[1, chunk] } else { vec<f16, 4>(0.0) }
        sums = mma(flatten([upper[:2], lower[:2], upper[2:], lower[2:]]), keys[tile, chunk, 4 * half :+ 4], sums)
      }
      for<unroll> octet in range(0, OCTETS) { scores[octet, tile, 2 * half :+ 2] = sums[2 * octet :+ 2] }
    }
    if masked {
      let positions = first + tile * TILE + offsets
      for<unroll> octet in range(0, OCTETS) {
        scores[octet, tile] = where(positions <= horizon.seen[octet], scores[octet, tile], -INFINITY)
      }
      // A weight of zero would not hide a NaN that the page's last owner left.
      let kept = where(positions <= horizon.written, u16(0xffff), 0) as vec<u32, 2>
      for<unroll> chunk in range(0, CHUNKS) {
        let words = values[tile, chunk] as vec<u32, 2, 2> & kept
        values[tile, chunk] = words as vec<f16, 8>
      }
    }
  }

  for<unroll> octet in range(0, OCTETS) {
    let top = max(softmax.top[octet], combine_lanes(max(scores[octet]), max, mask = 3))
    let fade = exp2(softmax.top[octet] - top)
    let weights = exp2(scores[octet] - top)
    softmax.top[octet] = top
    softmax.total[octet] = softmax.total[octet] * fade + sum(weights)
    let fades = by_mixed(fade)
    for<unroll> chunk in range(0, CHUNKS) {
      var mixed = softmax.mixed[octet, chunk] * fades
      for<unroll> tile in range(0, TILES) { mixed = mma(values[tile, chunk], f16(weights[tile]), mixed) }
      softmax.mixed[octet, chunk] = mixed
    }
  }
}
