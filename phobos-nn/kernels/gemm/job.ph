// What a block multiplies at a time. The other files here do the multiplying, and each has:
//   WARPS, STRIPS             the warps that compute, and the strips of a job that each takes
//   threads(tile_rows), blocks_per_sm(tile_rows)
//   run(tile_rows, narrowed, each_job, finish, failed)
//
// each_job(visit) calls visit(job) for each of the block's jobs, and finish(job, strip, sums) gets a warp's
// results. `run` waits for the previous stage only after its first weights are on their way.

import "../weights/layout.ph"
import "../weights/matrix.ph"

// Columns are shared out in chunks, which hold whole units of any format.
const CHUNK = 256
const CHUNKS = ceil_div(INPUTS, CHUNK)

// Chunks `from` up to `to` of a band of strips, by a tile of the batch's rows. Only the first `rows` of
// these matter, and `finish` may get sums for little more. `tile` is the caller's own.
record Job { part: Part, first_strip: i32, first_row: i32, rows: any, from: i32, to: i32, tile: i32 }

fn first_unit(job: Job) -> i32 { return job.from * (CHUNK / job.part.FORMAT.COLUMNS) }
fn end_unit(job: Job) -> i32 { return min(job.to * (CHUNK / job.part.FORMAT.COLUMNS), units(job.part.FORMAT)) }

// Registers hold only the next unit, which is too little to keep the memory busy when rows are few. So each
// warp keeps about this much of its strip on the way to L2.
const WORDS_AHEAD = 1536
const LINE_WORDS = 32

// `strip` is a strip's units, of which `unit` is about to be multiplied.
fn look_ahead(job: Job, strip: tensor<u32>[_, _], unit: i32) {
  const WORDS = unit_words(job.part.FORMAT)
  let words = strip as tensor<u32>[units(job.part.FORMAT) * WORDS]
  let at = unit * WORDS + WORDS_AHEAD + ctx.lane * LINE_WORDS
  if ctx.lane * LINE_WORDS < WORDS && at < end_unit(job) * WORDS { prefetch(words[at]) }
}

fn start_looking_ahead(job: Job, strip: tensor<u32>[_, _]) {
  const WORDS = unit_words(job.part.FORMAT)
  let words = strip as tensor<u32>[units(job.part.FORMAT) * WORDS]
  for<unroll> base in range(0, WORDS_AHEAD, ctx.lanes * LINE_WORDS) {
    let ahead = base + ctx.lane * LINE_WORDS
    let at = first_unit(job) * WORDS + ahead
    if ahead < WORDS_AHEAD && at < end_unit(job) * WORDS { prefetch(words[at]) }
  }
}
