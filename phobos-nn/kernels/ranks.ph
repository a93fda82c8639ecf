// What the kernels that choose tokens share.

// A warp takes a row's logits in groups.
const PER_LANE = 8
const GROUP = 32 * PER_LANE

// Orders tokens by logit, and equal ones by the lower id. A NaN outranks all, so that it is noticed.
fn rank_of(logit: f32, token: i32) -> u64 {
  let bits = where(logit == 0.0, 0, logit as i32)
  let ordered = where(logit != logit, 0xffffffff, (bits ^ bits >> 31 & 0x7fffffff) as u32 ^ 0x80000000)
  return u64(ordered) << 32 | u64(~u32(token))
}

fn logit_of(rank: u64) -> f32 {
  let bits = (u32(rank >> 32) ^ 0x80000000) as i32
  return (bits ^ bits >> 31 & 0x7fffffff) as f32
}

fn token_of(rank: u64) -> u32 { return ~u32(rank) }

// The ranks of finite logits lie between those of the two infinities.
fn is_finite(rank: u64) -> bool { return u32(rank >> 32) > 0x007fffff && u32(rank >> 32) < 0xff800000 }
