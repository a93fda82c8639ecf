// What the kernels of a gated delta net share: its shape, its inputs, and its part of a sequence's slot.
//
// For each token, a head's memory S decays and then learns: S = a S, S += k change', with
// change = b (v - S'k). The head's result is S'q.

import "std/math.ph"

param KEY_HEADS
param VALUE_HEADS
// Of key heads and value heads alike.
param SIZE
param TAPS
// The width of a projected row, and where its four pieces start.
param PROJECTED
param CHANNELS_AT
param GATE_AT
param BETA_AT
param ALPHA_AT

// The convolution's channels are strands of SIZE: the queries, then the keys, then the values.
const STRANDS = 2 * KEY_HEADS + VALUE_HEADS
const QUERY_SCALE = 1.0 / sqrt(SIZE)

fn strands_of(head: i32) -> vec<i32, 3> {
  let key_head = i32(u32(head) % KEY_HEADS)
  return [key_head, KEY_HEADS + key_head, 2 * KEY_HEADS + head]
}

// Of the value heads that share a query and a key, the first keeps their inputs.
fn keeps_strand(head: i32, strand: i32) -> bool { return head < KEY_HEADS || strand >= 2 * KEY_HEADS }

// The most rows of one sequence in a stepped pass.
const STEPS = 8
// A pass overwrites no input that it reads, or that a pass which drops some of its rows will.
const RECENT = TAPS - 1 + STEPS
// Decode stores its memory once so many lessons are due, which saves most of what it would write.
const BACKLOG = 4
const LESSONS = BACKLOG + STEPS

// Memory lags behind its sequence. A stepped pass only notes its rows' lessons, and a later pass takes in
// those before its own first position. That keeps the update out of decode's critical path, and makes
// dropping rejected drafts free.
record State {
  // S transposed: by head, value dimension and key dimension.
  memory: tensor<f32>[VALUE_HEADS, SIZE, SIZE]
  // The convolution's inputs, by position modulo RECENT.
  recent: tensor<f32>[RECENT, STRANDS, SIZE]
  // A row's key and its change.
  lessons: tensor<f32>[VALUE_HEADS, LESSONS, 2, SIZE]
  decays: tensor<f32>[VALUE_HEADS, LESSONS]
  // How many positions are in each head's memory, which may hold anything if none are. Its lessons go on from there.
  learned: tensor<i32>[VALUE_HEADS]
}

// `layer_bytes` in `gpu/slots.rs` is the other side.
const RECENT_AT = VALUE_HEADS * SIZE * SIZE
const LESSONS_AT = RECENT_AT + RECENT * STRANDS * SIZE
const DECAYS_AT = LESSONS_AT + VALUE_HEADS * LESSONS * 2 * SIZE
const LEARNED_AT = DECAYS_AT + VALUE_HEADS * LESSONS
const LAYER_WORDS = ceil_div(LEARNED_AT + VALUE_HEADS, 64) * 64

record Net {
  projected: tensor<f32>[ROWS, PROJECTED]
  // The last is on the newest token.
  taps: tensor<f32>[TAPS, STRANDS, SIZE]
  // Each head's rate of decay, and the bias of its alpha.
  rates: tensor<f32>[VALUE_HEADS, 2]
  gain: tensor<f32>[SIZE]
  epsilon: f32
  layer: i32
  places: tensor<i32>[ROWS, 4]
  // Each sequence's first row and its number of rows, which is zero past the last sequence.
  spans: tensor<i32>[SEQUENCES, 2]
  slots: table<f32>[SEQUENCES, LAYERS, LAYER_WORDS]
}

fn state_of(net: Net, sequence: i32) -> State {
  let words = net.slots[sequence, net.layer]
  return State(
    words[0] as tensor<f32>[VALUE_HEADS, SIZE, SIZE],
    words[RECENT_AT] as tensor<f32>[RECENT, STRANDS, SIZE],
    words[LESSONS_AT] as tensor<f32>[VALUE_HEADS, LESSONS, 2, SIZE],
    words[DECAYS_AT] as tensor<f32>[VALUE_HEADS, LESSONS],
    words[LEARNED_AT] as tensor<i32>[VALUE_HEADS],
  )
}

// How many of a head's lessons come before `position`. A new sequence has none, whatever its slot holds.
fn lessons_due(state: State, head: i32, position: i32) -> i32 { return clamp(position - state.learned[head], 0, LESSONS) }

fn recent_at(state: State, position: i32) -> any { return state.recent[i32(u32(position) % RECENT)] }

// The input of some channels at a position before this pass. Those before the first position are zero.
fn recall_input(state: State, position: i32, strand: i32, at: i32, count: int) -> vec<f32, count> {
  return where(position >= 0, load(recent_at(state, position + RECENT)[strand, at :+ count]), 0.0)
}

// `inputs` ends with the newest. Spelled with `fma`, so that every copy of it rounds the same way.
fn convolve<T>(taps: vec<T, TAPS>, inputs: vec<T, TAPS>) -> T {
  var total = taps[0] * inputs[0]
  for<unroll> tap in range(1, TAPS) { total = fma(taps[tap], inputs[tap], total) }
  return silu(total)
}

// The a and b of the update.
record Gates { decay: f32, strength: f32 }

fn read_gates(net: Net, row: i32, head: i32, rate: vec<f32, 2>) -> Gates {
  let alpha = net.projected[row, ALPHA_AT + head] + rate[1]
  // A head with a long memory has a tiny softplus, which the chip's logarithm would round away.
  let tail = exp(-abs(alpha))
  let softened = relu(alpha) + where(tail < 0.02, tail * (1.0 - tail * (0.5 - tail * (1.0 / 3.0))), log(1.0 + tail))
  return Gates(exp(rate[0] * softened), sigmoid(net.projected[row, BETA_AT + head]))
}

// A warp holds one strand or result as this many neighbours in each lane.
const PER_LANE = SIZE / 32

// The gated norm of a result that the warp holds.
fn conclude(net: Net, result: vec<f32, PER_LANE>, gain_and_gate: vec<f32, PER_LANE>) -> vec<f32, PER_LANE> {
  let squares = sum<over ctx.lane>(sum(result * result))
  return result * gain_and_gate * rsqrt(squares * (1.0 / SIZE) + net.epsilon)
}
