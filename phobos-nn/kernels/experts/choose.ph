// Chooses a row's experts: those with the highest scores, and of equal ones the lower.

param COUNT
// At most one for each lane.
param USED
// The width of the shared expert, if there is one.
param SHARED = 0

// A row's scores are padded to whole strips. The shared expert's gate starts the strip after them.
const SHARED_GATE = ceil_div(COUNT, 16) * 16
const SCORE_PITCH = if SHARED > 0 { SHARED_GATE + 16 } else { SHARED_GATE }

const PER_LOAD = if COUNT > 64 { 4 } else { ceil_div(COUNT, 32) }
const PER_LANE = ceil_div(COUNT, 32 * PER_LOAD) * PER_LOAD
// The words of shared memory that `choose` needs.
const ROOM = USED * PER_LANE + USED
const EXPERT_MASK = min([if 1 << bits >= 32 * PER_LANE { (1 << bits) - 1 } else { 1 << 30 } for bits in range(5, 10)])

record Pick { expert: i32, weight: f32 }

// Orders experts as one number, which is never negative and never equal to another's. The expert takes the place of
// the score's last bits, which the router's f16 operands have left as noise. A NaN outranks all, so that it spoils
// the row's weights and the pass fails.
fn key_of(score: f32, expert: i32) -> i32 {
  let bits = (score + 0.0) as i32
  let ordered = where(score != score, 0x7fffffff, ((bits ^ bits >> 31 & 0x7fffffff) >> 1) + 0x40000000)
  return where(expert < COUNT, ordered, 0) & ~EXPERT_MASK | EXPERT_MASK - expert
}

// 1 or 0. A comparison would wait for a predicate.
fn outranks(key: i32, other: i32) -> i32 { return i32((other - key) as u32 >> 31) }

// How many of the lanes in a ballot come before this one.
fn lanes_before(lanes: u32) -> i32 { return i32(count_ones(lanes & (u32(1) << u32(ctx.lane)) - 1)) }

// Called by a whole warp. Each of the first USED lanes gets a pick, from the highest score down.
//
// USED searches for a maximum would be one long chain of shuffles. Instead the lanes rank their best keys all at
// once. That leaves few more than USED candidates, which are ranked in the same way.
fn choose(scores: tensor<f32>[_], room: tensor<i32>[ROOM]) -> Pick {
  let candidates = room[:USED * PER_LANE]
  let ranked = room[USED * PER_LANE :+ USED]
  let first = ctx.lane * PER_LANE
  let loads = [load(scores[min(first + i, SHARED_GATE - PER_LOAD) :+ PER_LOAD]) for i in range(0, PER_LANE, PER_LOAD)]
  let keys = [key_of(flatten(loads)[i], first + i) for i in range(0, PER_LANE)]

  let best = max(keys)
  let lanes_above = sum([outranks(shuffle(best, lane), best) for lane in range(0, ctx.lanes)])
  let least = shuffle(best, 31 - i32(leading_zeros(ballot(lanes_above == USED - 1))))
  var count = 0
  for<unroll> i in range(0, PER_LANE) {
    let standing = ballot(keys[i] >= least)
    if keys[i] >= least { candidates[count + lanes_before(standing)] = keys[i] }
    count += i32(count_ones(standing))
  }
  sync_warp()

  for<unroll 1> place in range(ctx.lane, count, ctx.lanes) {
    let key = candidates[place]
    var above = 0
    for<unroll 4> other in range(0, count) { above += outranks(candidates[other], key) }
    if above < USED { ranked[above] = EXPERT_MASK - (key & EXPERT_MASK) }
  }
  sync_warp()

  let expert = ranked[min(ctx.lane, USED - 1)]
  let score = scores[expert]
  let share = where(ctx.lane < USED, exp(score - shuffle(score, 0)), 0.0)
  return Pick(expert, share / sum<over ctx.lane>(share))
}
