// Replaces each row's likeliest token, from `greedy.ph`, with one that is drawn as `sampling/mod.rs` draws it.
//
// Top-k, top-p and the draw itself all ask one question: going down from the likeliest token, at which does
// the sum of some weight reach a goal? A histogram answers it with no sort, by narrowing to one bin until a
// single token is left there. Weights are integers, so the order of the atomics changes nothing. Groups whose
// peak is too low are never read, which under top-k leaves about k of them.

import "ranks.ph"

// The columns of `draws`.
const TEMPERATURE = 0
const TOP_K = 1
const TOP_P = 2
const MIN_P = 3
const POINT = 4

// One thread to a bin.
const BIN_BITS = 10
const BINS = 1 << BIN_BITS
// The likeliest token's weight, and the depth at which a weight rounds to nothing.
const FULL_WEIGHT = 2147483648.0
const WEIGHTLESS = 22.0

// Rises as tokens get less likely. `depth` is the distance below the largest logit.
fn key_of(depth: f32, id: i32) -> u64 { return u64((depth + 1.0) as u32 - 0x3f800000) << 32 | u64(u32(id)) }
fn last_key_at(depth: f32) -> u64 { return key_of(depth, -1) }

fn bit_length(x: u64) -> i32 {
  let high = u32(x >> 32)
  return where(high == 0, 32 - i32(leading_zeros(u32(x))), 64 - i32(leading_zeros(high)))
}

@launch(BINS)
@aligned(PITCH = 16)
@grid(ROWS)
kernel sample(
  logits: tensor<f32>[ROWS, PITCH],
  vocabulary: i32,
  peaks: tensor<f32>[ROWS, GROUPS],
  draws: tensor<f32>[_, 5],
  first_draw: i32,
  best: tensor<u64>[ROWS],
) {
  allow_next()
  let row = ctx.block.x
  let draw = [draws[first_draw + row, column] for column in range(0, 5)]
  wait_for_previous()
  let likeliest = best[row]
  if draw[TEMPERATURE] == 0.0 || !is_finite(likeliest) { return }
  let top = logit_of(likeliest)

  // Each visits at least the items whose keys are up to `last`.
  fn each_peak(last: u64, visit: fn) {
    for group in range(ctx.thread, GROUPS, BINS) { visit(top - peaks[row, group], group) }
  }
  fn each_token(last: u64, visit: fn) {
    // Likely tokens tend to be neighbours, so neighbouring groups go to different warps.
    for base in range(ctx.warp, GROUPS, BINS) {
      let mine = base + ctx.lane * ctx.warps
      var live = ballot(mine < GROUPS && key_of(top - peaks[row, min(mine, GROUPS - 1)], 0) <= last)
      while live != 0 {
        let lane = 31 - i32(leading_zeros(live))
        live ^= u32(1) << u32(lane)
        let first = (base + lane * ctx.warps) * GROUP + ctx.lane * PER_LANE
        if first < PITCH {
          let values = load(logits[row, first :+ PER_LANE])
          for<unroll> i in range(0, PER_LANE) {
            if first + i < vocabulary { visit(top - values[i], first + i) }
          }
        }
      }
    }
  }

  // A bin's weight in two words, since shared memory adds those fastest, and the largest id in it.
  shared bins: tensor<u32>[3, BINS]
  shared by_warp: tensor<u64>[32]
  // The first and last key that are still in question, and what is left of the goal.
  shared narrowed: tensor<u64>[3]

  // The key of the item at which the weights reach `goal_for(total)`, among the keys up to `limit`.
  fn find(each: fn, values: tensor<f32>[_], weigh: fn, limit: u64, goal_for: fn) -> u64 {
    var first = u64(0)
    var last = limit
    var goal = u64(0)
    while first != last {
      let shift = u64(max(bit_length(last - first) - BIN_BITS, 0))
      for<unroll> part in range(0, 3) { bins[part, ctx.thread] = 0 }
      barrier()
      fn count(depth: f32, id: i32) {
        let key = key_of(depth, id)
        if key < first || key > last { return }
        let weight = weigh(depth)
        if weight == 0 { return }
        let bin = i32(key - first >> shift)
        if atomic_add(bins[0, bin], weight) > ~weight { atomic_add(bins[1, bin], 1) }
        atomic_max(bins[2, bin], u32(id))
      }
      each(last, count)
      barrier()

      let mine = u64(bins[1, ctx.thread]) << 32 | u64(bins[0, ctx.thread])
      var through = cumsum<over ctx.lane>(mine)
      if ctx.lane == 31 { by_warp[ctx.warp] = through }
      barrier()
      let warps_through = cumsum<over ctx.lane>(by_warp[ctx.lane])
      through += shuffle(warps_through, ctx.warp) - by_warp[ctx.warp]
      let total = shuffle(warps_through, 31)
      if total == 0 { break }
      let aim = where(goal == 0, max(min(goal_for(total), total), 1), goal)
      if through - mine < aim && aim <= through {
        let id = i32(bins[2, ctx.thread])
        let depth = top - values[id]
        let start = first + (u64(ctx.thread) << shift)
        let is_alone = u64(weigh(depth)) == mine
        narrowed[0] = where(is_alone, key_of(depth, id), start)
        narrowed[1] = where(is_alone, key_of(depth, id), min(start + (u64(1) << shift) - 1, last))
        narrowed[2] = aim - (through - mine)
      }
      barrier()
      first = narrowed[0]
      last = narrowed[1]
      goal = narrowed[2]
    }
    return first
  }

  var limit = last_key_at(INFINITY)
  let top_k = draw[TOP_K] as u32
  if top_k > 0 && top_k < u32(vocabulary) {
    fn one(depth: f32) -> u32 { return 1 }
    fn kth(total: u64) -> u64 { return u64(top_k) }
    // At least k tokens are as high as the k-th peak.
    if top_k <= u32(GROUPS) { limit = find(each_peak, peaks[row], one, limit, kth) | 0xffffffff }
    limit = find(each_token, logits[row], one, limit, kth)
  }

  // Where the probability at `temperature` reaches this share of its total, or with `past` 1 exceeds it.
  fn find_share(temperature: f32, share: f32, past: u64) -> u64 {
    let scale = -LOG2_E / temperature
    fn weigh(depth: f32) -> u32 { return u32(exp2(depth * scale) * FULL_WEIGHT) }
    fn goal_for(total: u64) -> u64 { return u64(f32(total) * share) + past }
    return find(each_token, logits[row], weigh, min(limit, last_key_at(WEIGHTLESS * temperature)), goal_for)
  }
  if draw[TOP_P] < 1.0 { limit = find_share(1.0, draw[TOP_P], 0) }
  if draw[MIN_P] > 0.0 { limit = min(limit, last_key_at(max(-log(draw[MIN_P]), 0.0))) }
  let token = i32(u32(find_share(min(max(draw[TEMPERATURE], 1e-30), 1e30), draw[POINT], 1)))
  if ctx.thread == 0 { best[row] = rank_of(top, token) }
}
