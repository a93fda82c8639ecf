// The first projection of the routed experts, for 1 to 8 rows.
//
// Which weights it needs is known only once the router has ended. So every block then chooses the experts for
// itself, and streams an equal run of their strips.

import "experts/choose.ph"
import "experts/hidden.ph"
import "experts/routing.ph"
import "experts/sweep.ph"
import "experts/weights.ph"
import "input.ph" as source
import "weights/codebooks.ph"
import "weights/layout.ph"
import "weights/matrix.ph"

const STRIPS = bands(STRIP)
const INTERLEAVED = OUTPUTS_B == 0
// The rounds whose partial sums are held at once.
const BATCH = if MAX_ROWS == 1 { 4 } else { 2 }
const RING_BYTES = SPARE_BYTES - codebook_bytes(FORMATS) - 4 * MAX_ROWS * (BATCH * WARPS * STRIP + PASSES * ACROSS)

@launch(THREADS, BLOCKS_PER_SM)
@dynshared
kernel experts_gate_up(
  input: source.Input,
  scores: tensor<f32>[ROWS, SCORE_PITCH],
  experts: HOME.Experts,
  hidden: tensor<f32>[ROWS, USED, if INTERLEAVED { OUTPUTS_A / 2 } else { 2 * OUTPUTS_A }],
  queues: tensor<u64>[_, 16],
  failed: tensor<u32>[1],
) {
  let codebooks = open_codebooks(FORMATS, ctx.warps)
  let routing = open_routing(experts, weighted = false)
  // The block's run of all the visits' strips.
  var first = 0
  var count = 0
  fn begin() -> i32 {
    wait_for_previous()
    // Only now, so that the next stage can read the scores, and load its weights, while this one runs.
    allow_next()
    routing.settle(scores, ROWS)
    fn start_of(block: i32) -> i32 { return i32(u32(routing.visits() * STRIPS * block) / u32(ctx.blocks.x)) }
    first = start_of(ctx.block.x)
    count = start_of(ctx.block.x + 1) - first
    return ceil_div(count, GROUPS)
  }
  fn nth_task(n: i32) -> Task { return task_of(routing, (first + n) / STRIPS, (first + n) % STRIPS, n < count) }
  fn task(round: i32, group: i32) -> Task { return nth_task(round * GROUPS + group) }
  let stream = open_stream(experts, begin, task, RING_BYTES, queues[ctx.block.x], failed)
  if ctx.warp >= WARPS { return }

  shared partial: tensor<f32>[BATCH * GROUPS, MAX_ROWS, ACROSS, STRIP]
  shared squares: tensor<f32>[MAX_ROWS, PASSES * ACROSS]
  fn read(task: Task, row: i32, column: i32, count: int) -> vec<f32, count> {
    let values = source.read_input(input, row, column, count)
    let gain = source.read_gain(input, column, count)
    let of_span = sum<over ctx.lane>(source.sum_of_squares(values))
    if ctx.lane == 0 { squares[row, column / SPAN] = of_span }
    return values * gain
  }
  let sweep = open_sweep(experts, stream, codebooks, read, same_inputs = true)

  let rounds = ceil_div(count, GROUPS)
  for<unroll 1> done in range(0, rounds, BATCH) {
    if done > 0 { barrier(1, 32 * WARPS) }
    for<unroll 1> round in range(done, min(done + BATCH, rounds)) {
      fn deliver(row: i32, output: i32, pair: vec<f32, 2>) {
        store(partial[(round - done) * GROUPS + ctx.warp / ACROSS, row, ctx.warp % ACROSS, output :+ 2], pair)
      }
      sweep.take(round, task(round, ctx.warp / ACROSS), deliver)
    }
    barrier(1, 32 * WARPS)

    for<unroll 1> at in range(ctx.thread, BATCH * GROUPS * MAX_ROWS * 8, 32 * WARPS) {
      let held = at / (8 * MAX_ROWS)
      let row = at / 8 % MAX_ROWS
      let output = at % 8 * 2
      let finished = nth_task(done * GROUPS + held)
      if finished.rows >> u32(row) & 1 == 0 { continue }
      let by_warp = load(partial[held, row, :, output :+ 2])
      let pair = [sum(by_warp[:, i]) for i in range(0, 2)] * source.norm_factor(input, sum(squares[row]))
      store_hidden(hidden[row, routing.slot(finished.visit, row)], INTERLEAVED, finished.strip * STRIP + output, pair)
    }
  }
}
