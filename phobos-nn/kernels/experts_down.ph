// The second projection of the routed experts and the shared one, for 1 to 8 rows.
//
// A block owns a run of the residual's strips, and adds each row's experts to them in the order of its picks.
// The stage before it starts it only once the router has ended. So ahead of its own wait it chooses the experts,
// fills its ring with their weights, and multiplies by the shared expert.

import "experts/choose.ph"
import "experts/hidden.ph"
import "experts/routing.ph"
import "experts/sweep.ph"
import "experts/weights.ph"
import "std/math.ph"
import "weights/codebooks.ph"
import "weights/layout.ph"
import "weights/matrix.ph"
import "weights/multiply.ph"

// `hidden` holds gate and up, which have yet to be combined.
param GATED = false
param SHARED_FORMAT = FORMAT_A
// Off for a layer's second round, of the experts that were copied in.
param ADDS_SHARED = SHARED > 0

const STRIPS = OUTPUTS_A / STRIP
const ALL_FORMATS = [FORMAT_A, SHARED_FORMAT]
const SHARED_SPAN = max(128, SHARED_FORMAT.COLUMNS)
const SHARED_SPANS = ceil_div(SHARED, SHARED_SPAN)
const RING_BYTES = SPARE_BYTES - codebook_bytes(ALL_FORMATS) - 2 * WARPS * SHARED_SPAN -
  4 * MAX_ROWS * (USED * ACROSS + SHARED_SPANS) * STRIP

// `hidden` holds gate and then up.
record SharedExpert {
  hidden: tensor<f32>[ROWS, 2 * SHARED]
  weights: tensor<u32>[STRIPS, ceil_div(SHARED, SHARED_FORMAT.COLUMNS), unit_words(SHARED_FORMAT)]
}

// A warp's share of the shared expert's strip: one span, for one row.
fn multiply_shared(
  expert: SharedExpert,
  codebooks: Codebooks,
  staged: tensor<f16>[SHARED_SPAN],
  strip: i32,
  row: i32,
  span: i32,
) -> vec<f32, 2> {
  const MINE = SHARED_SPAN / ctx.lanes
  let column = span * SHARED_SPAN
  let undo = stage(staged, read_hidden(expert.hidden[row], SHARED, true, column + ctx.lane * MINE, MINE))
  fn inputs(octet: int, column: i32) -> vec<f16, 16> { return load(staged[column :+ 16]) }
  let words = expert.weights[strip, column / SHARED_FORMAT.COLUMNS]
  let sums = multiply(SHARED_FORMAT, words, true, codebooks, SHARED_SPAN, SHARED - column, 1, inputs)[0]
  return [sums[0], sums[2]] * undo
}

@launch(THREADS, BLOCKS_PER_SM)
@dynshared
kernel experts_down(
  hidden: tensor<f32>[ROWS, USED, if GATED { 2 * INPUTS } else { INPUTS }],
  scores: tensor<f32>[ROWS, SCORE_PITCH],
  experts: HOME.Experts,
  shared_expert: SharedExpert,
  residual: tensor<f32>[ROWS, OUTPUTS_A],
  queues: tensor<u64>[_, 16],
  failed: tensor<u32>[1],
) {
  let rows = if MAX_ROWS == 1 { 1 } else { ROWS }
  let first_strip = i32(u32(STRIPS * ctx.block.x) / u32(ctx.blocks.x))
  let strips = i32(u32(STRIPS * (ctx.block.x + 1)) / u32(ctx.blocks.x)) - first_strip
  let codebooks = open_codebooks(ALL_FORMATS, ctx.warps)
  let routing = open_routing(experts, weighted = true)
  routing.settle(scores, rows)
  // Any sooner, and the next stage's loader might queue ahead of this one's.
  allow_next()
  let visits = routing.visits()
  let rounds = ceil_div(visits, GROUPS)

  fn task_in(strip: i32, round: i32, group: i32) -> Task {
    return task_of(routing, round * GROUPS + group, first_strip + strip, round * GROUPS + group < visits)
  }
  fn task(round: i32, group: i32) -> Task { return task_in(round / rounds, round % rounds, group) }
  fn begin() -> i32 { return strips * rounds }
  let stream = open_stream(experts, begin, task, RING_BYTES, queues[ctx.block.x], failed)
  if ctx.warp >= WARPS { return }

  shared partial: tensor<f32>[MAX_ROWS, USED, ACROSS, STRIP]
  shared partial_shared: tensor<f32>[MAX_ROWS, max(SHARED_SPANS, 1), STRIP]
  shared staged_shared: tensor<f16>[WARPS, SHARED_SPAN]
  fn read(task: Task, row: i32, column: i32, count: int) -> vec<f32, count> {
    return read_hidden(hidden[row, routing.slot(task.visit, row)], INPUTS, GATED, column, count)
  }
  let sweep = open_sweep(experts, stream, codebooks, read, same_inputs = false)

  // The outputs of a strip that this thread finishes.
  const FINISHES = ceil_div(MAX_ROWS * STRIP, 32 * WARPS)
  let my_rows = [ctx.thread / STRIP + 2 * WARPS * i for i in range(0, FINISHES)]
  let my_output = ctx.thread % STRIP
  var before: vec<f32, FINISHES> = 0.0
  var gate: vec<f32, FINISHES> = 0.0
  // All that needs nothing from the stage before.
  fn prepare(strip: i32) {
    for<unroll> i in range(0, FINISHES) {
      if my_rows[i] >= rows { continue }
      before[i] = residual[my_rows[i], (first_strip + strip) * STRIP + my_output]
      if ADDS_SHARED { gate[i] = scores[my_rows[i], SHARED_GATE] }
    }
    if !ADDS_SHARED { return }
    for<unroll 1> at in range(ctx.warp, rows * SHARED_SPANS, WARPS) {
      let row = at / SHARED_SPANS
      let span = at % SHARED_SPANS
      let pair = multiply_shared(shared_expert, codebooks, staged_shared[ctx.warp], first_strip + strip, row, span)
      if ctx.lane % 4 == 0 { store(partial_shared[row, span, ctx.lane / 2 :+ 2], pair) }
    }
  }

  if strips > 0 { prepare(0) }
  wait_for_previous()
  for<unroll 1> strip in range(0, strips) {
    if strip > 0 {
      barrier(1, 32 * WARPS)
      prepare(strip)
    }
    for<unroll 1> round in range(0, rounds) {
      let mine = task_in(strip, round, ctx.warp / ACROSS)
      fn deliver(row: i32, output: i32, pair: vec<f32, 2>) {
        store(partial[row, routing.slot(mine.visit, row), ctx.warp % ACROSS, output :+ 2], pair)
      }
      sweep.take(strip * rounds + round, mine, deliver)
    }
    barrier(1, 32 * WARPS)

    for<unroll> i in range(0, FINISHES) {
      let row = my_rows[i]
      if row >= rows { continue }
      var total = before[i]
      for<unroll> slot in range(0, USED) {
        if CACHED && routing.weights[row, slot] < 0.0 { continue }
        total = fma(routing.weights[row, slot], sum(load(partial[row, slot, :, my_output])), total)
      }
      if ADDS_SHARED { total = fma(sigmoid(gate[i]), sum(load(partial_shared[row, :, my_output])), total) }
      residual[row, (first_strip + strip) * STRIP + my_output] = total
    }
  }
}
