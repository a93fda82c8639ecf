// A logit and its token as one integer, so that an argmax is an integer `max`.

import "constants.ph"

// The logits of a group that a lane takes.
const PER_LANE = GROUP / 32

// Orders tokens by logit, and equal logits by the lower id. A NaN has the largest key, so that it is noticed.
fn argmax_key(logit: f32, token: i32) -> u64 {
  let bits = where(logit == 0.0, 0, logit as i32)
  let ordered = where(logit != logit, 0xffffffff, (bits ^ bits >> 31 & 0x7fffffff) as u32 ^ 0x80000000)
  return u64(ordered) << 32 | u64(~u32(token))
}

fn logit_of(key: u64) -> f32 {
  let bits = (u32(key >> 32) ^ 0x80000000) as i32
  return (bits ^ bits >> 31 & 0x7fffffff) as f32
}

fn token_of(key: u64) -> u32 { return ~u32(key) }

// The keys of finite logits lie between those of the two infinities.
fn is_finite(key: u64) -> bool { return u32(key >> 32) > 0x007fffff && u32(key >> 32) < 0xff800000 }
