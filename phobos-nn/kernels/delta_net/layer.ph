// What the kernels of a gated delta net share: its shape, its inputs, and its part of a sequence's state.
//
// A head's recurrent state is a matrix S. For each token, with a the decay and b = beta:
//
//   S = a S
//   delta = b (v - S'k)
//   S += k delta'
//   output = S'q

import "../common/constants.ph"
import "constants.ph"
import "std/math.ph"

param KEY_HEADS
param VALUE_HEADS
// Of key heads and value heads alike.
param HEAD_DIM
param TAPS
// The width of a projected row, and where its four pieces start.
param PROJECTED
param CHANNELS_AT
param GATE_AT
param BETA_AT
param ALPHA_AT

// The convolution's channels, in heads of HEAD_DIM: the queries, then the keys, then the values.
const QKV_HEADS = 2 * KEY_HEADS + VALUE_HEADS
const QUERY_SCALE = 1.0 / sqrt(HEAD_DIM)

// The query, key and value of a value head.
fn qkv_heads_of(head: i32) -> vec<i32, 3> {
  let key_head = i32(u32(head) % KEY_HEADS)
  return [key_head, KEY_HEADS + key_head, 2 * KEY_HEADS + head]
}

// Of the value heads that share a query and a key, the first stores their convolution state.
fn stores_conv_state(head: i32, qkv_head: i32) -> bool { return head < KEY_HEADS || qkv_head >= 2 * KEY_HEADS }

const CONV_ROWS = conv_rows(TAPS)

// S lags behind its sequence. Decode only records each row's rank-1 update (a, k, delta), and a later pass applies
// those that come before its own first position. That keeps the update off decode's critical path, and makes rejecting
// drafts free.
record State {
  // S transposed: by head, value dimension and key dimension.
  recurrent: tensor<f32>[VALUE_HEADS, HEAD_DIM, HEAD_DIM]
  // The convolution's inputs, by position modulo CONV_ROWS.
  conv: tensor<f32>[CONV_ROWS, QKV_HEADS, HEAD_DIM]
  // The pending rank-1 updates: a row's k and its delta, and below its a.
  updates: tensor<f32>[VALUE_HEADS, MAX_PENDING, 2, HEAD_DIM]
  decays: tensor<f32>[VALUE_HEADS, MAX_PENDING]
  // How many positions each head's S includes. If none, S may hold anything. The pending updates go on from there.
  applied: tensor<i32>[VALUE_HEADS]
}

const FIELD_WORDS = [field_words(i, VALUE_HEADS, HEAD_DIM, QKV_HEADS * HEAD_DIM, TAPS) for i in range(0, STATE_FIELDS)]
const FIELD_STARTS = cumsum(FIELD_WORDS) - FIELD_WORDS
const LAYER_WORDS = ceil_div(sum(FIELD_WORDS), STATE_ALIGNMENT) * STATE_ALIGNMENT

record Net {
  projected: tensor<f32>[ROWS, PROJECTED]
  // The convolution's weights. The last tap is on the newest token.
  taps: tensor<f32>[TAPS, QKV_HEADS, HEAD_DIM]
  // Each head's rate of decay, and the bias of its alpha.
  rates: tensor<f32>[VALUE_HEADS, 2]
  gain: tensor<f32>[HEAD_DIM]
  epsilon: f32
  layer: i32
  row_info: tensor<i32>[ROWS, ROW_INFO_WORDS]
  // Each sequence's first row and its number of rows, which is zero past the last sequence.
  spans: tensor<i32>[SEQUENCES, 2]
  states: table<f32>[SEQUENCES, LAYERS, LAYER_WORDS]
}

fn state_of(net: Net, sequence: i32) -> State {
  let words = net.states[sequence, net.layer]
  return State(
    words[FIELD_STARTS[RECURRENT]] as tensor<f32>[VALUE_HEADS, HEAD_DIM, HEAD_DIM],
    words[FIELD_STARTS[CONV]] as tensor<f32>[CONV_ROWS, QKV_HEADS, HEAD_DIM],
    words[FIELD_STARTS[UPDATES]] as tensor<f32>[VALUE_HEADS, MAX_PENDING, 2, HEAD_DIM],
    words[FIELD_STARTS[DECAYS]] as tensor<f32>[VALUE_HEADS, MAX_PENDING],
    words[FIELD_STARTS[APPLIED]] as tensor<i32>[VALUE_HEADS],
  )
}

// How many of a head's updates come before `position`. A new sequence has none, whatever its state holds.
fn pending_count(state: State, head: i32, position: i32) -> i32 {
  return clamp(position - state.applied[head], 0, MAX_PENDING)
}

fn conv_row(state: State, position: i32) -> any { return state.conv[i32(u32(position) % CONV_ROWS)] }

// The convolution's input at a position before this pass. Inputs before the first position are zero.
fn past_input(state: State, position: i32, qkv_head: i32, at: i32, count: int) -> vec<f32, count> {
  return where(position >= 0, load(conv_row(state, position + CONV_ROWS)[qkv_head, at :+ count]), 0.0)
}

// silu(sum of taps * inputs), where `inputs` ends with the newest. Spelled with `fma`, so that every inlined copy
// rounds the same way.
fn convolve<T>(taps: vec<T, TAPS>, inputs: vec<T, TAPS>) -> T {
  var total = taps[0] * inputs[0]
  for<unroll> tap in range(1, TAPS) { total = fma(taps[tap], inputs[tap], total) }
  return silu(total)
}

// a = exp(rate * softplus(alpha + bias)), and b = sigmoid(beta).
record Gates { decay: f32, beta: f32 }

fn read_gates(net: Net, row: i32, head: i32, rate: vec<f32, 2>) -> Gates {
  let alpha = net.projected[row, ALPHA_AT + head] + rate[1]
  // A head that decays slowly has a tiny softplus, which the chip's logarithm would round away.
  let tail = exp(-abs(alpha))
  let softplus = relu(alpha) + where(tail < 0.02, tail * (1.0 - tail * (0.5 - tail * (1.0 / 3.0))), log(1.0 + tail))
  return Gates(exp(rate[0] * softplus), sigmoid(net.projected[row, BETA_AT + head]))
}

// A warp holds one head's vector as this many neighbours in each lane.
const PER_LANE = HEAD_DIM / 32

// rms_norm(result) * gain * silu(gate), of a result that the warp holds.
fn gated_norm(net: Net, result: vec<f32, PER_LANE>, gain_and_gate: vec<f32, PER_LANE>) -> vec<f32, PER_LANE> {
  let squares = sum<over ctx.lane>(sum(result * result))
  return result * gain_and_gate * rsqrt(squares * (1.0 / HEAD_DIM) + net.epsilon)
}
