// A projection of 1 to 8 rows: one fused stage of decode.
//
// A block owns a run of the matrix's strips, and each of its warps owns a span of their columns. Weights
// start to flow at once. Only then does a warp wait for the previous stage, and stage its own span of
// the input as f16, so that no barrier stands between the wait and the first product. Tensor cores
// multiply, with a row of the batch in each column, which keeps a row's result the same in any batch.

import "input.ph" as source
import "streams/async.ph" as async_stream
import "streams/bulk.ph" as bulk_stream
import "streams/direct.ph" as direct_stream
import "streams/stream.ph"
import "weights/layout.ph"
import "weights/matrix.ph"

// A file of `outputs/`.
param OUTPUT
param MAX_ROWS = 1

const STREAM = if chip.bulk_copy { bulk_stream } else if chip.async_copy { async_stream } else { direct_stream }

// How the columns are shared out depends on the matrix and the chip alone, as it sets the order of the sums.
const WIDEST_UNIT = max([FORMATS[part].COLUMNS for part in range(0, 3)])
const MOST_WARPS = if chip.sm_shared_bytes > 200 * 1024 { 16 } else { 8 }
const SPAN = if WIDEST_UNIT <= 128 && (INPUTS <= 128 * MOST_WARPS || longest_span(128) > 600) { 128 } else { 256 }
fn span_words(FORMAT: module, span: int) -> int { return span / FORMAT.COLUMNS * unit_words(FORMAT) }
fn longest_span(span: int) -> int { return max([span_words(FORMATS[part], span) for part in range(0, 3)]) }
const SPAN_WORDS = longest_span(SPAN)
// Neighbouring warps share a copy of 9 to 14 KB, and a turn of all warps takes at most 3.4 KB for each possible one.
const CREW = if SPAN_WORDS <= 900 { 4 } else if SPAN_WORDS <= 1200 { 2 } else { 1 }
const WARPS_THAT_FIT = min(MOST_WARPS, max(850 * MOST_WARPS / SPAN_WORDS / CREW * CREW, 2))
// A wide matrix is swept in several passes, each over one span for every warp.
const PASSES = ceil_div(INPUTS, SPAN * WARPS_THAT_FIT)
const WARPS = max(ceil_div(INPUTS, SPAN * PASSES * CREW) * CREW, 2)

// The strips whose partial sums are held at once. Each thread finishes at most one pair of them.
const BATCH = min(if MAX_ROWS == 1 { 8 } else { 2 }, 4 * WARPS / MAX_ROWS)
// Padded so that the lanes of a tensor-core operand fall in different banks.
const PITCH = SPAN + 8
// With dependent launch a single row leaves half of the SM to the next stage, which loads meanwhile.
const BLOCKS_PER_SM = if chip.dependent_launch && MAX_ROWS == 1 { 2 } else { 1 }
const SHARED_BYTES = min(chip.sm_shared_bytes / BLOCKS_PER_SM - 1024, chip.block_shared_bytes)
const RING_BYTES = SHARED_BYTES - WARPS * MAX_ROWS * (2 * PITCH + 4 * STRIP * BATCH + 4) - 2048

// Spelled with `fma`, so that it rounds the same way for any number of rows.
fn sum_of_squares<N>(values: vec<f32, N>) -> f32 {
  var total = 0.0
  for<unroll> i in range(0, N) { total = fma(values[i], values[i], total) }
  return total
}

// The warp's products for one strip: outputs 2p and 2p + 1 of rows 2t and 2t + 1, in lane 4p + t.
fn multiply(FORMAT: module, words: tensor<u32>[_], streamed: bool, x: tensor<f16>[_], columns: i32) -> vec<f32, 4> {
  var sums: vec<f32, 2, 4> = 0.0
  for<unroll> unit in range(0, SPAN / FORMAT.COLUMNS) {
    if INPUTS % (SPAN * WARPS) != 0 && unit * FORMAT.COLUMNS >= columns { break }
    let packed = load_unit(FORMAT, words[unit * unit_words(FORMAT) :+ unit_words(FORMAT)], streamed)
    for<unroll> step in range(0, unit_steps(FORMAT)) {
      let weights = FORMAT.unpack(packed, step)
      let inputs = load(x[unit * FORMAT.COLUMNS + step * STEP + ctx.lane % 4 * 16 :+ 16])
      for<unroll> j in range(0, 4) { sums[j % 2] = mma(fragment(weights, j), inputs[4 * j :+ 4], sums[j % 2]) }
    }
  }
  return sums[0] + sums[1]
}

@launch(32 * (WARPS + STREAM.LOADERS), BLOCKS_PER_SM)
@dynshared
kernel matvec(
  input: source.Input,
  matrix: Matrix,
  output: OUTPUT.Output,
  queues: tensor<u64>[_, 16],
  failed: tensor<u32>[1],
) {
  allow_next()
  let rows = if MAX_ROWS == 1 { 1 } else { ROWS }
  let first_strip = i32(u32(bands(STRIP) * ctx.block.x) / u32(ctx.blocks.x))
  let strips = i32(u32(bands(STRIP) * (ctx.block.x + 1)) / u32(ctx.blocks.x)) - first_strip
  fn first_column(pass: i32, warp: i32) -> i32 { return (pass * WARPS + warp) * SPAN }

  // Turns go batch by batch, within that pass by pass, and within that strip by strip.
  fn locate(turn: i32, warp: i32, warps: int, visit: fn) {
    let done = turn / (BATCH * PASSES) * BATCH
    let pass = if PASSES == 1 { 0 } else { i32(u32(turn - done * PASSES) / u32(min(strips - done, BATCH))) }
    fn in_strip(part: Part, strip: i32) {
      let unit = min(first_column(pass, warp) / part.FORMAT.COLUMNS, units(part.FORMAT))
      let count = min(units(part.FORMAT) - unit, warps * SPAN / part.FORMAT.COLUMNS)
      visit(part.weights[strip, unit], count * unit_words(part.FORMAT))
    }
    in_part(matrix, first_strip + turn - done * (PASSES - 1) - pass * min(strips - done, BATCH), STRIP, in_strip)
  }
  let weights = Source(strips * PASSES, WARPS, CREW, SPAN_WORDS, locate, queues[ctx.block.x], failed)
  let stream = STREAM.open(weights, RING_BYTES)
  if ctx.warp >= WARPS { return }

  shared staged: tensor<f16>[WARPS, MAX_ROWS, PITCH]
  shared partial: tensor<f32>[WARPS, BATCH, MAX_ROWS, STRIP]
  shared squares_by_warp: tensor<f32>[MAX_ROWS, WARPS]
  const MINE = SPAN / ctx.lanes
  fn my_column(pass: i32) -> i32 { return first_column(pass, ctx.warp) + ctx.lane * MINE }
  fn read_rows(pass: i32) -> vec<f32, MAX_ROWS, MINE> {
    return [source.read_input(input, min(row, rows - 1), my_column(pass), MINE) for row in range(0, MAX_ROWS)]
  }
  // The pair of outputs that this thread finishes in each batch.
  let my_row = ctx.thread / (8 * BATCH)
  let my_strip = ctx.thread / 8 % BATCH
  let my_output = ctx.thread % 8 * 2

  var gain = source.read_gain(input, my_column(0), MINE)
  wait_for_previous()
  if strips == 0 { return }
  var values = read_rows(0)
  var undo: vec<f32, 2> = 0.0

  // Stages what `values` holds, and starts to load the pass after it.
  fn stage(pass: i32, first_time: bool) {
    sync_warp()
    for<unroll> row in range(0, MAX_ROWS) {
      let gained = values[row] * gain
      let scaling = source.scaling_for(max<over ctx.lane>(max(abs(gained))))
      store(staged[ctx.warp, row, ctx.lane * MINE :+ MINE], f16(gained * scaling.apply))
      if MAX_ROWS == 1 || ctx.lane % 4 == row / 2 { undo[row % 2] = scaling.undo }
      if source.NORMED {
        let squares = sum<over ctx.lane>(sum_of_squares(values[row]))
        if first_time && ctx.lane == 0 {
          squares_by_warp[row, ctx.warp] = if pass == 0 { squares } else { squares_by_warp[row, ctx.warp] + squares }
        }
      }
    }
    sync_warp()
    if PASSES > 1 {
      values = read_rows((pass + 1) % PASSES)
      gain = source.read_gain(input, my_column((pass + 1) % PASSES), MINE)
    }
  }

  fn take_turn(turn: i32, pass: i32, strip: i32, sums_so_far: tensor<f32>[MAX_ROWS, STRIP]) {
    var sums: vec<f32, 4> = 0.0
    fn in_strip(part: Part, ignored: i32) {
      fn use(words: tensor<u32>[_], streamed: bool) {
        let x = staged[ctx.warp, ctx.lane / 4 % MAX_ROWS]
        sums = multiply(part.FORMAT, words, streamed, x, INPUTS - first_column(pass, ctx.warp))
      }
      stream.next(turn, span_words(part.FORMAT, SPAN), use)
    }
    in_part(matrix, strip, STRIP, in_strip)
    for<unroll> i in range(0, min(MAX_ROWS, 2)) {
      let row = ctx.lane % 4 * 2 + i
      if row >= rows { continue }
      let pair = sums_so_far[row, ctx.lane / 4 * 2 :+ 2]
      var total = [sums[i], sums[2 + i]] * undo[i]
      if pass > 0 { total += load(pair) }
      store(pair, total)
    }
  }

  fn output_at(done: i32) -> i32 { return (first_strip + done + my_strip) * STRIP + my_output }
  fn finishes(done: i32) -> bool { return my_row < rows && done + my_strip < strips }
  // These loads are issued before the input is first used, and so arrive with it.
  var prepared = OUTPUT.UNPREPARED
  if finishes(0) { prepared = OUTPUT.prepare(output, my_row, output_at(0)) }
  if PASSES == 1 { stage(0, true) }

  for<unroll 1> done in range(0, strips, BATCH) {
    let batch = min(strips - done, BATCH)
    for<unroll 1> pass in range(0, PASSES) {
      if PASSES > 1 { stage(pass, done == 0) }
      for<unroll 1> strip in range(0, batch) {
        take_turn(done * PASSES + pass * batch + strip, pass, first_strip + done + strip, partial[ctx.warp, strip])
      }
    }
    barrier(1, 32 * WARPS)
    if finishes(done) {
      let by_warp = load(partial[:, my_strip, my_row, my_output :+ 2])
      var pair = [sum(by_warp[:, i]) for i in range(0, 2)]
      if source.NORMED { pair *= source.norm_factor(input, sum(squares_by_warp[my_row])) }
      OUTPUT.finish(output, my_row, output_at(done), prepared, pair)
    }
    if done + BATCH >= strips { break }
    if finishes(done + BATCH) { prepared = OUTPUT.prepare(output, my_row, output_at(done + BATCH)) }
    barrier(1, 32 * WARPS)
  }
}
