// How a decode stage streams strips of the routed experts, and multiplies each by the rows that picked it.
//
// The warps form groups. In a round each group takes one strip, and each of its warps a span of the columns, or
// one in each pass if the strip is wide. How columns are shared out sets the order of the sums, so it depends on
// the matrix and the chip alone.

import "../input.ph" as source
import "../streams/async.ph" as async_stream
import "../streams/bulk.ph" as bulk_stream
import "../streams/direct.ph" as direct_stream
import "../streams/stream.ph"
import "../weights/codebooks.ph"
import "../weights/layout.ph"
import "../weights/matrix.ph"
import "../weights/multiply.ph"
import "choose.ph"
import "routing.ph"
import "weights.ph"

const STREAM = if chip.bulk_copy { bulk_stream } else if chip.async_copy { async_stream } else { direct_stream }

const SPAN = max([128, FORMAT_A.COLUMNS, FORMAT_B.COLUMNS])
fn span_words(FORMAT: module) -> int { return SPAN / FORMAT.COLUMNS * unit_words(FORMAT) }
const SPAN_WORDS = max(span_words(FORMAT_A), span_words(FORMAT_B))
// A turn of all the warps must leave about half of the ring free.
const MOST_WARPS = if chip.sm_shared_bytes > 200 * 1024 { 16 } else { 8 }
const WARPS_THAT_FIT = min(MOST_WARPS, 850 * MOST_WARPS / SPAN_WORDS)
// Each warp of a group leaves a partial sum of every pick in shared memory.
const PASSES = ceil_div(INPUTS, SPAN * min(WARPS_THAT_FIT, 8 * MOST_WARPS / max(USED, 8)))
// The warps of a group.
const ACROSS = ceil_div(INPUTS, SPAN * PASSES)
// Neighbouring warps share a copy of up to 14 KB, or half of that where the ring is small.
const CREW = max([if ACROSS % crew == 0 && crew * SPAN_WORDS <= 225 * MOST_WARPS { crew } else { 1 } for crew in range(1, 5)])
// Padded so that the lanes of a tensor-core operand fall in different banks.
const PITCH = SPAN + 8
fn suits(groups: int) -> bool {
  let least_ring = 4 * STREAM.LOADERS * (groups * ACROSS + CREW) * SPAN_WORDS
  let bytes = ROUTING_BYTES + least_ring + MAX_ROWS * ACROSS * (groups * 2 * PITCH + USED * 4 * STRIP)
  return USED % groups == 0 && groups * ACROSS <= WARPS_THAT_FIT && bytes <= chip.block_shared_bytes - 16 * 1024
}
const GROUPS = max([if suits(groups) { groups } else { 1 } for groups in range(1, 9)])
const WARPS = GROUPS * ACROSS
const THREADS = 32 * (WARPS + STREAM.LOADERS)

// With dependent launch a single row leaves half of the SM to the next stage, which loads meanwhile.
const BLOCKS_PER_SM = if chip.dependent_launch && MAX_ROWS == 1 { 2 } else { 1 }
// For mbarriers, alignment, and what a persistent kernel needs.
const RESERVED_BYTES = 2560
// The shared memory that is left for the ring and the caller.
const SPARE_BYTES = min(chip.sm_shared_bytes / BLOCKS_PER_SM - 1024, chip.block_shared_bytes) -
  ROUTING_BYTES - WARPS * MAX_ROWS * 2 * PITCH - RESERVED_BYTES

// A group's work in a round: a strip of the expert of a visit. No rows means none.
record Task { visit: i32, expert: i32, rows: u32, strip: i32 }

fn task_of(routing: Routing, visit: i32, strip: i32, exists: bool) -> Task {
  if CACHED && MAX_ROWS > 1 && !exists { return Task(visit, 0, 0, strip) }
  let present = routing.visit(where(exists, visit, 0))
  return Task(visit, present.expert, where(exists, present.rows, 0), strip)
}

fn first_column(pass: i32, warp: i32) -> i32 { return (pass * ACROSS + warp % ACROSS) * SPAN }

// Starts to fetch the strips. The whole block calls begin(), which gives the number of rounds; only after that is
// task(round, group) asked.
fn open_stream(experts: HOME.Experts, begin: fn, task: fn, bytes: int, queue: tensor<u64>[_], failed: tensor<u32>[1]) -> Stream {
  fn turns() -> i32 { return begin() * PASSES }
  fn locate(turn: i32, warp: i32, warps: int, visit: fn) {
    let wanted = task(turn / PASSES, warp / ACROSS)
    fn in_strip(part: Part, strip: i32) {
      let unit = min(first_column(turn % PASSES, warp) / part.FORMAT.COLUMNS, units(part.FORMAT))
      let count = min(units(part.FORMAT) - unit, warps * SPAN / part.FORMAT.COLUMNS)
      visit(part.weights[strip, unit], where(wanted.rows != 0, count * unit_words(part.FORMAT), 0))
    }
    in_expert(experts, wanted.expert, wanted.strip, STRIP, in_strip)
  }
  // Many picks of wide experts may leave a small chip no room for a ring.
  const CHOSEN = if STREAM.LOADERS == 0 && bytes < 4 * WARPS * SPAN_WORDS { direct_stream } else { STREAM }
  shared space: tensor<u32>[max(min(bytes / 16 * 4, CHOSEN.MOST_TURNS * WARPS * SPAN_WORDS), 4)]
  return CHOSEN.open(Source(turns, WARPS, CREW, SPAN_WORDS, locate, queue, failed), space)
}

// Puts a warp's span of one row in shared memory as f16, and gives the factor that its products need.
fn stage<N>(staged: tensor<f16>[_], values: vec<f32, N>) -> f32 {
  let scaling = source.scaling_for(max<over ctx.lane>(max(abs(values))))
  sync_warp()
  store(staged[ctx.lane * N :+ N], f16(values * scaling.apply))
  sync_warp()
  return scaling.undo
}

// take(round, task, deliver) does the warp's part of a round, and calls deliver(row, output, pair) with its share
// of each two neighbouring outputs of the strip. Every computing warp takes every round, in order.
record Sweep { take: fn }

// A warp calls read(task, row, column, count) for each lane's inputs. If `same_inputs`, the task makes no difference.
fn open_sweep(experts: HOME.Experts, stream: Stream, codebooks: Codebooks, read: fn, same_inputs: bool) -> Sweep {
  const MINE = SPAN / ctx.lanes
  shared staged: tensor<f16>[WARPS, MAX_ROWS, PITCH]
  var ready = u32(0)
  // A lane's sums are for these two rows.
  let my_rows = ctx.lane % 4 * 2 + [0, 1]
  var undo: vec<f32, 2> = 0.0

  fn stage_rows(task: Task, pass: i32) {
    if PASSES > 1 || !same_inputs { ready = 0 }
    while task.rows & ~ready != 0 {
      let row = if MAX_ROWS == 1 { 0 } else { 31 - i32(leading_zeros(task.rows & ~ready)) }
      let values = read(task, row, first_column(pass, ctx.warp) + ctx.lane * MINE, MINE)
      undo = where(my_rows == row, stage(staged[ctx.warp, row], values), undo)
      ready |= u32(1 << row)
      if MAX_ROWS == 1 { break }
    }
  }

  fn take(round: i32, task: Task, deliver: fn) {
    fn has(row: i32) -> bool { return task.rows >> u32(row) & 1 != 0 }
    // A tensor core has a column for every row. Those that the task lacks repeat one that it has.
    let my_column = if MAX_ROWS == 1 { 0 } else { where(has(ctx.lane / 4), ctx.lane / 4, 31 - i32(leading_zeros(task.rows | 1))) }
    fn inputs(octet: int, column: i32) -> vec<f16, 16> { return load(staged[ctx.warp, my_column, column :+ 16]) }
    var totals: vec<f32, 4> = 0.0
    for<unroll 1> pass in range(0, PASSES) {
      stage_rows(task, pass)
      let columns = if INPUTS % (SPAN * ACROSS) == 0 { SPAN } else { INPUTS - first_column(pass, ctx.warp) }
      fn in_strip(part: Part, strip: i32) {
        fn use(words: tensor<u32>[_], streamed: bool) {
          if task.rows == 0 { return }
          let sums = multiply(part.FORMAT, words, streamed, codebooks, SPAN, columns, 1, inputs)[0]
          totals = fma(sums, flatten([undo, undo]), totals)
        }
        stream.next(round * PASSES + pass, span_words(part.FORMAT), use)
      }
      in_expert(experts, task.expert, task.strip, STRIP, in_strip)
    }
    for<unroll> i in range(0, min(MAX_ROWS, 2)) {
      if has(my_rows[i]) { deliver(if MAX_ROWS == 1 { 0 } else { my_rows[i] }, ctx.lane / 4 * 2, [totals[i], totals[2 + i]]) }
    }
  }
  return Sweep(take)
}
