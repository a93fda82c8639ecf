// Turns what the projection gives into queries, keys and values: the bias, the head's norm and the rotation.
//
// A team takes one vector. Sums of products are spelled with `fma`, so that a key has the same bits wherever
// it is computed.

import "std/math.ph"
import "heads.ph"

// Queries carry the softmax's scale, and the factor that turns `exp` into `exp2`.
const SCORE_SCALE = LOG2_E / sqrt(HEAD)

// An outlier saturates, since an infinity would turn every later position into NaN.
fn saturated(values: any) -> any { return clamp(values, -65504.0, 65504.0) }

fn my_run(vector: tensor<f32>[HEAD]) -> vec<f32, 8> { return load(vector[min(my_dimension(), HEAD - 8) :+ 8]) }

// The cosine and sine for each of the lane's pairs.
fn turns_at(projection: Projection, position: i32) -> vec<f32, 4, 2> {
  let rates = load(projection.rates[min(my_dimension(), HEAD - 8) / 2 :+ 4])
  fn turn(pair: int) -> vec<f32, 2> {
    let angle = f32(i32(u64(u32(position)) * rates[pair] >> 32)) * (PI / (1 << 31))
    return [cos(angle), sin(angle)] * where(my_dimension() + 2 * pair < ROTATED, projection.magnitude, 1.0)
  }
  // The shuffle changes nothing, but keeps the compiler from putting this work off until after a wait.
  return shuffle([turn(pair) for pair in range(0, 4)], ctx.lane)
}

// All that a vector needs besides its product, none of which waits for the projection.
record Recipe { row: i32, vector: i32, bias: vec<f32, 8>, gain: vec<f32, 8>, turns: vec<f32, 4, 2> }

fn recipe_for(projection: Projection, row: i32, vector: i32, turns: vec<f32, 4, 2>) -> Recipe {
  // Only the addition of a negative zero can be compiled away.
  let bias = if BIASED { my_run(projection.biases[vector]) } else { vec<f32, 8>(-0.0) }
  let gain = if HEAD_NORMS { my_run(projection.gains[i32(vector >= FIRST_KEY)]) } else { vec<f32, 8>(1.0) }
  return Recipe(row, vector, bias, gain, turns)
}

// Gives the lane's run of each recipe's vector. The whole warp must call this.
fn make_vectors(projection: Projection, recipes: any) -> any {
  let products = [my_run(projection.vectors[recipes[i].row, recipes[i].vector]) for i in range(0, len(recipes))]
  return [make_vector(products[i] + recipes[i].bias, recipes[i], projection.epsilon) for i in range(0, len(recipes))]
}

fn make_vector(biased: vec<f32, 8>, recipe: Recipe, epsilon: f32) -> vec<f32, 8> {
  var normed = biased
  if HEAD_NORMS {
    var squares: vec<f32, 2> = 0.0
    for<unroll> i in range(0, 8, 2) { squares = fma(biased[i :+ 2], biased[i :+ 2], squares) }
    let total = combine_lanes(where(in_head(), squares[0] + squares[1], 0.0), add, mask = TEAM - 1)
    normed = biased * recipe.gain * rsqrt(fma(total, 1.0 / HEAD, epsilon))
  }
  fn turned(pair: int) -> vec<f32, 2> {
    let turn = recipe.turns[pair]
    return fma([normed[2 * pair], normed[2 * pair]], turn, [-turn[1], turn[0]] * normed[2 * pair + 1])
  }
  let scaled = flatten([turned(pair) for pair in range(0, 4)]) * where(recipe.vector < HEADS, SCORE_SCALE, 1.0)
  return saturated(where(recipe.vector >= FIRST_VALUE, biased, scaled))
}

fn read_gate(projection: Projection, row: i32, head: i32, dimension: i32, count: int) -> vec<f32, count> {
  return if HEAD_GATES { load(projection.vectors[row, FIRST_GATE + head, dimension :+ count]) } else { 0.0 }
}

fn gated(result: any, gate: any) -> any { return if HEAD_GATES { result * sigmoid(gate) } else { result } }
