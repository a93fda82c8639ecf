// Turns the QKV projection's outputs into queries, keys and values: q = rope(rms_norm(x + bias) * gain), likewise k,
// and v = x + bias.
//
// HEAD_LANES lanes take one vector. Sums of products are spelled with `fma`, so that a key has the same bits wherever
// it is computed.

import "layer.ph"
import "std/math.ph"

// Queries carry the softmax's scale, and the factor that turns `exp` into `exp2`.
const SCORE_SCALE = LOG2_E / sqrt(HEAD_DIM)

// An outlier saturates, since an infinity would turn every later position into NaN.
fn saturated(values: any) -> any { return clamp(values, -65504.0, 65504.0) }

fn my_run(vector: tensor<f32>[HEAD_DIM]) -> vec<f32, 8> { return load(vector[min(my_dim(), HEAD_DIM - 8) :+ 8]) }

// RoPE's cosine and sine for each of the lane's pairs.
fn rope_at(qkv: Qkv, position: i32) -> vec<f32, 4, 2> {
  let inv_freq = load(qkv.inv_freq[min(my_dim(), HEAD_DIM - 8) / 2 :+ 4])
  fn rotation_of(pair: int) -> vec<f32, 2> {
    let angle = f32(i32(u64(u32(position)) * inv_freq[pair] >> 32)) * (PI / (1 << 31))
    return [cos(angle), sin(angle)] * where(my_dim() + 2 * pair < ROTARY_DIM, qkv.magnitude, 1.0)
  }
  // The shuffle changes nothing, but keeps the compiler from putting this work off until after a wait.
  return shuffle([rotation_of(pair) for pair in range(0, 4)], ctx.lane)
}

// All that a vector needs besides the projection's output. It can be loaded before the wait.
record VectorParams { row: i32, vector: i32, bias: vec<f32, 8>, gain: vec<f32, 8>, cos_sin: vec<f32, 4, 2> }

fn params_for(qkv: Qkv, row: i32, vector: i32, cos_sin: vec<f32, 4, 2>) -> VectorParams {
  // Only the addition of a negative zero can be compiled away.
  let bias = if BIASED { my_run(qkv.biases[vector]) } else { vec<f32, 8>(-0.0) }
  let gain = if HEAD_NORMS { my_run(qkv.gains[i32(vector >= FIRST_KEY)]) } else { vec<f32, 8>(1.0) }
  return VectorParams(row, vector, bias, gain, cos_sin)
}

// Gives the lane's 8 dimensions of each of the vectors. The whole warp must call this.
fn make_vectors(qkv: Qkv, all_params: any) -> any {
  let products = [my_run(qkv.vectors[all_params[i].row, all_params[i].vector]) for i in range(0, len(all_params))]
  return [make_vector(products[i] + all_params[i].bias, all_params[i], qkv.epsilon) for i in range(0, len(all_params))]
}

fn make_vector(biased: vec<f32, 8>, params: VectorParams, epsilon: f32) -> vec<f32, 8> {
  var normed = biased
  if HEAD_NORMS {
    var squares: vec<f32, 2> = 0.0
    for<unroll> i in range(0, 8, 2) { squares = fma(biased[i :+ 2], biased[i :+ 2], squares) }
    let total = combine_lanes(where(in_head(), squares[0] + squares[1], 0.0), add, mask = HEAD_LANES - 1)
    normed = biased * params.gain * rsqrt(fma(total, 1.0 / HEAD_DIM, epsilon))
  }
  fn rotated(pair: int) -> vec<f32, 2> {
    let rotor = params.cos_sin[pair]
    return fma([normed[2 * pair], normed[2 * pair]], rotor, [-rotor[1], rotor[0]] * normed[2 * pair + 1])
  }
  let scaled = flatten([rotated(pair) for pair in range(0, 4)]) * where(params.vector < HEADS, SCORE_SCALE, 1.0)
  return saturated(where(params.vector >= FIRST_VALUE, biased, scaled))
}

fn read_gate(qkv: Qkv, row: i32, head: i32, dim: i32, count: int) -> vec<f32, count> {
  return if HEAD_GATES { load(qkv.vectors[row, FIRST_GATE + head, dim :+ count]) } else { 0.0 }
}

fn gated(result: any, gate: any) -> any { return if HEAD_GATES { result * sigmoid(gate) } else { result } }
