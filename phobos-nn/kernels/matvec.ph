// A projection of 1 to 8 rows: one fused stage of decode.
//
// A block owns a run of the strips of one part of the matrix, and each of its warps owns a span of their
// columns. Weights start to flow at once. Only then does a warp wait for the previous stage, and stage its own
// span of the input as f16, so that only a rotation puts a barrier between the wait and the first product. Tensor
// cores multiply, with a row of the batch in each column, which keeps a row's result the same in any batch.

import "input.ph" as source
import "rotation.ph"
import "streams/async.ph" as async_stream
import "streams/bulk.ph" as bulk_stream
import "streams/direct.ph" as direct_stream
import "streams/stream.ph"
import "weights/codebooks.ph"
import "weights/layout.ph"
import "weights/matrix.ph"
import "weights/multiply.ph"

// A file of `outputs/`.
param OUTPUT
param MAX_ROWS = 1

const STREAM = if chip.bulk_copy { bulk_stream } else if chip.async_copy { async_stream } else { direct_stream }
const IS_LARGE_SM = chip.sm_shared_bytes > 200 * 1024
// Limits in words: of one copy, of a turn of all warps, and of both together, which a ring must hold.
const LONGEST_COPY = 3600
const LONGEST_TURN = if IS_LARGE_SM { 13600 } else { 6800 }
const LEAST_RING = if IS_LARGE_SM { LONGEST_TURN + LONGEST_COPY } else { 9000 }

// A wide matrix is swept in several passes, each over one span for every warp. The warps of a crew share a copy.
record Sweep { span: int, span_words: int, crew: int, passes: int, warps: int }

// This depends on the format, the width and the chip alone, as it sets the order of the sums.
fn sweep_of(FORMAT: module) -> Sweep {
  fn words(span: int) -> int { return span / FORMAT.COLUMNS * unit_words(FORMAT) }
  // Below 3.5 bits a weight the latency of unpacking sets the pace, and more warps hide it. Twenty have the
  // registers for a single pass.
  const MOST_WARPS = if !IS_LARGE_SM { 8 } else if words(256) < 448 && INPUTS <= 20 * 256 { 20 } else { 16 }
  const SPAN = if FORMAT.COLUMNS <= 128 && (INPUTS <= 128 * MOST_WARPS || words(256) > 1200) { 128 } else { 256 }
  const MULTIPLE = max(run_warps(SPAN), if words(SPAN) <= 900 { 4 } else if words(SPAN) <= 1200 { 2 } else { 1 })
  const WARPS_THAT_FIT = min(MOST_WARPS, max([LONGEST_TURN / words(SPAN) / MULTIPLE * MULTIPLE, MULTIPLE, 2]))
  const PASSES = ceil_div(INPUTS, SPAN * WARPS_THAT_FIT)
  const WARPS = max(ceil_div(INPUTS, SPAN * PASSES * MULTIPLE) * MULTIPLE, 2)
  const COPY = min(LONGEST_COPY, LEAST_RING - WARPS * words(SPAN))
  const CREW = max([if WARPS % n == 0 && n * words(SPAN) <= COPY { n } else { 1 } for n in range(1, WARPS + 1)])
  return Sweep(SPAN, words(SPAN), CREW, PASSES, WARPS)
}

// With dependent launch a single row leaves half of the SM to the next stage, which loads meanwhile.
const BLOCKS_PER_SM = if chip.dependent_launch && MAX_ROWS == 1 { 2 } else { 1 }
const THREADS = 32 * (max([sweep_of(FORMATS[part]).warps for part in range(0, len(FORMATS))]) + STREAM.LOADERS)

// The strips whose partial sums are held at once. Each thread finishes at most one pair of them.
fn batch_of(sweep: Sweep) -> int { return min(if MAX_ROWS == 1 { 8 } else { 2 }, 4 * sweep.warps / MAX_ROWS) }
// Padded so that the lanes of a tensor-core operand fall in different banks.
fn pitch_of(sweep: Sweep) -> int { return sweep.span + 8 }

// Every part lays the block's shared memory out in its own way. These are the words at which each use ends.
record Ends { codebook: int, shown: int, staged: int, partial: int, squares: int }

fn ends_of(FORMAT: module) -> Ends {
  const SWEEP = sweep_of(FORMAT)
  const LINES = SWEEP.warps * MAX_ROWS
  const CODEBOOK = codebook_bytes([FORMAT]) / 4
  const SHOWN = CODEBOOK + SWEEP.warps * shown_words(SWEEP.span)
  const STAGED = SHOWN + LINES * pitch_of(SWEEP) / 2
  const PARTIAL = STAGED + LINES * batch_of(SWEEP) * STRIP
  return Ends(CODEBOOK, SHOWN, STAGED, PARTIAL, ceil_div(PARTIAL + 2 * LINES, 32) * 32)
}

// The rest is the stream's, but for what its mbarriers take.
const MOST_WORDS = (min(chip.sm_shared_bytes / BLOCKS_PER_SM - 1024, chip.block_shared_bytes) - 2304) / 4
fn words_wanted(FORMAT: module) -> int {
  const SWEEP = sweep_of(FORMAT)
  return ends_of(FORMAT).squares + STREAM.MOST_TURNS * SWEEP.warps * SWEEP.span_words
}
const SPACE_WORDS = min(max([words_wanted(FORMATS[part]) for part in range(0, len(FORMATS))]), MOST_WORDS)

// How many blocks each part of the matrix has.
record Teams { a: i32, b: i32, c: i32, d: i32 }

@launch(THREADS, BLOCKS_PER_SM)
@dynshared
kernel matvec(
  input: source.Input,
  signs: tensor<f32>[if RUN > 0 { INPUTS } else { 0 }],
  matrix: Matrix,
  teams: Teams,
  output: OUTPUT.Output,
  queues: tensor<u64>[_, 16],
  failed: tensor<u32>[1],
) {
  allow_next()
  shared space: tensor<u32>[SPACE_WORDS]
  fn project(part: Part, member: i32, team: i32) {
    let first_strip = i32(u32(len(part.weights) * member) / u32(team))
    let strips = i32(u32(len(part.weights) * (member + 1)) / u32(team)) - first_strip
    project_strips(input, signs, part, first_strip, strips, output, space, queues[ctx.block.x], failed)
  }
  among_parts(matrix, ctx.block.x, [teams.a, teams.b, teams.c, teams.d], project)
}

fn project_strips(
  input: source.Input,
  signs: tensor<f32>[_],
  part: Part,
  first_strip: i32,
  strips: i32,
  output: OUTPUT.Output,
  space: tensor<u32>[SPACE_WORDS],
  queue: tensor<u64>[16],
  failed: tensor<u32>[1],
) {
  const FORMAT = part.FORMAT
  const SWEEP = sweep_of(FORMAT)
  const SPAN = SWEEP.span
  const PASSES = SWEEP.passes
  const WARPS = SWEEP.warps
  const BATCH = batch_of(SWEEP)
  const ENDS = ends_of(FORMAT)
  let rows = if MAX_ROWS == 1 { 1 } else { len(input.values) }
  fn first_column(pass: i32, warp: i32) -> i32 { return (pass * WARPS + warp) * SPAN }

  // Turns go batch by batch, within that pass by pass, and within that strip by strip.
  fn locate(turn: i32, warp: i32, warps: int, visit: fn) {
    let done = turn / (BATCH * PASSES) * BATCH
    let pass = if PASSES == 1 { 0 } else { i32(u32(turn - done * PASSES) / u32(min(strips - done, BATCH))) }
    let strip = first_strip + turn - done * (PASSES - 1) - pass * min(strips - done, BATCH)
    let unit = min(first_column(pass, warp) / FORMAT.COLUMNS, units(FORMAT))
    visit(part.weights[strip, unit], min(units(FORMAT) - unit, warps * SPAN / FORMAT.COLUMNS) * unit_words(FORMAT))
  }
  fn turns() -> i32 { return strips * PASSES }
  let weights = Source(turns, WARPS, SWEEP.crew, SWEEP.span_words, locate, queue, failed)
  // A long rotation needs many warps, whose turn of f16 may leave a small chip no room for a ring.
  const HAS_RING = RUN == 0 || SPACE_WORDS - ENDS.squares >= (WARPS + SWEEP.crew) * SWEEP.span_words
  const CHOSEN = if HAS_RING { STREAM } else { direct_stream }
  let stream = CHOSEN.open(weights, space[ENDS.squares : SPACE_WORDS])
  if ctx.warp >= WARPS { return }
  let codebooks = open_codebooks_in(space, [FORMAT], WARPS)

  let shown = space[ENDS.codebook] as tensor<f32>[max(ENDS.shown - ENDS.codebook, 4)]
  let staged = space[ENDS.shown] as tensor<f16>[WARPS, MAX_ROWS, pitch_of(SWEEP)]
  let partial = space[ENDS.staged] as tensor<f32>[WARPS, BATCH, MAX_ROWS, STRIP]
  // Of the input, and of the update to it.
  let squares_by_warp = space[ENDS.partial] as tensor<f32>[2, MAX_ROWS, WARPS]
  const MINE = SPAN / ctx.lanes
  fn my_column(pass: i32) -> i32 { return first_column(pass, ctx.warp) + ctx.lane * MINE }
  fn present(row: any) -> i32 { return min(row, rows - 1) }
  fn read_rows(pass: i32) -> vec<f32, MAX_ROWS, MINE> {
    return [source.read_input(input, present(row), source_of(my_column(pass)), MINE) for row in range(0, MAX_ROWS)]
  }
  fn read_gains(pass: i32) -> source.Gains {
    let gains = source.read_gains(input, source_of(my_column(pass)), MINE)
    return source.Gains(gains.norm * read_signs(signs, my_column(pass), MINE), gains.update)
  }
  fn meet() { barrier(1, 32 * WARPS) }
  // The pair of outputs that this thread finishes in each batch.
  let my_row = ctx.thread / (8 * BATCH)
  let my_strip = ctx.thread / 8 % BATCH
  let my_output = ctx.thread % 8 * 2

  var gains = read_gains(0)
  wait_for_previous()
  if strips == 0 { return }
  var values = read_rows(0)
  var undo: vec<f32, 2> = 0.0

  // Stages what `values` holds, and starts to load the pass after it.
  fn stage(pass: i32, first_time: bool) {
    sync_warp()
    for<unroll> row in range(0, MAX_ROWS) {
      if source.UPDATED {
        values[row] = source.updated(input, present(row), my_column(pass), values[row], gains, sum(squares_by_warp[1, row]))
        let keeps = first_time && part.first_output == 0 && first_strip == 0 && row < rows && my_column(pass) < INPUTS
        if keeps { store(input.updated[row, my_column(pass) :+ MINE], values[row]) }
      }
      if RUN > 0 && row >= rows { break }
      var gained = values[row] * gains.norm
      hadamard(gained, shown, again = PASSES > 1 || row > 0, meet = meet)
      let scaling = source.scaling_for(max<over ctx.lane>(max(abs(gained))))
      store(staged[ctx.warp, row, ctx.lane * MINE :+ MINE], f16(gained * scaling.apply))
      if MAX_ROWS == 1 || ctx.lane % 4 == row / 2 { undo[row % 2] = scaling.undo }
      if source.NORMED {
        let squares = sum<over ctx.lane>(source.sum_of_squares(values[row]))
        if first_time && ctx.lane == 0 {
          squares_by_warp[0, row, ctx.warp] = if pass == 0 { squares } else { squares_by_warp[0, row, ctx.warp] + squares }
        }
      }
    }
    sync_warp()
    if PASSES > 1 {
      values = read_rows((pass + 1) % PASSES)
      gains = read_gains((pass + 1) % PASSES)
    }
  }

  fn take_turn(turn: i32, pass: i32, sums_so_far: tensor<f32>[MAX_ROWS, STRIP]) {
    var sums: vec<f32, 4> = 0.0
    fn use(words: tensor<u32>[_], streamed: bool) {
      fn inputs(octet: int, column: i32) -> vec<f16, 16> {
        return load(staged[ctx.warp, if RUN > 0 { present(ctx.lane / 4) } else { ctx.lane / 4 % MAX_ROWS }, column :+ 16])
      }
      let columns = if INPUTS % (SPAN * WARPS) == 0 { SPAN } else { INPUTS - first_column(pass, ctx.warp) }
      sums = multiply(FORMAT, words, streamed, codebooks, SPAN, columns, 1, inputs)[0]
    }
    stream.next(turn, SWEEP.span_words, use)
    for<unroll> i in range(0, min(MAX_ROWS, 2)) {
      let row = ctx.lane % 4 * 2 + i
      if row >= rows { continue }
      let pair = sums_so_far[row, ctx.lane / 4 * 2 :+ 2]
      var total = [sums[i], sums[2 + i]] * undo[i]
      if pass > 0 { total += load(pair) }
      store(pair, total)
    }
  }

  fn output_at(done: i32) -> i32 { return part.first_output + (first_strip + done + my_strip) * STRIP + my_output }
  fn finishes(done: i32) -> bool { return my_row < rows && done + my_strip < strips }
  // These loads are issued before the input is first used, and so arrive with it.
  var prepared = OUTPUT.UNPREPARED
  if finishes(0) { prepared = OUTPUT.prepare(output, my_row, output_at(0)) }
  if source.UPDATED {
    let shares = [source.share_of_squares(input.update[present(row)], 32 * WARPS) for row in range(0, MAX_ROWS)]
    for<unroll> row in range(0, MAX_ROWS) {
      let squares = sum<over ctx.lane>(shares[row])
      if ctx.lane == 0 { squares_by_warp[1, row, ctx.warp] = squares }
    }
    meet()
  }
  if PASSES == 1 { stage(0, true) }

  for<unroll 1> done in range(0, strips, BATCH) {
    let batch = min(strips - done, BATCH)
    for<unroll 1> pass in range(0, PASSES) {
      if PASSES > 1 { stage(pass, done == 0) }
      for<unroll 1> strip in range(0, batch) {
        take_turn(done * PASSES + pass * batch + strip, pass, partial[ctx.warp, strip])
      }
    }
    meet()
    if finishes(done) {
      let by_warp = load(partial[:, my_strip, my_row, my_output :+ 2])
      var pair = [sum(by_warp[:, i]) for i in range(0, 2)]
      if source.NORMED { pair *= source.norm_factor(input, sum(squares_by_warp[0, my_row])) }
      OUTPUT.finish(output, my_row, output_at(done), prepared, pair)
    }
    if done + BATCH >= strips { break }
    if finishes(done + BATCH) { prepared = OUTPUT.prepare(output, my_row, output_at(done + BATCH)) }
    meet()
  }
}
