// Copies experts from the host's memory into slots of the cache, and repacks them on the way.
//
// A block takes a strip at a time. The bus needs long runs and a format reads single bytes, so the strip first lands
// whole in the block's own scratch. Meanwhile other blocks keep the bus busy.

import "experts/slots.ph"
import "weights/layout.ph"
import "weights/repack.ph"

param WIDTH
param HIDDEN
param GATE_FORMAT
param UP_FORMAT
param DOWN_FORMAT
// Of a row in the model's file.
param GATE_ROW_BYTES
param UP_ROW_BYTES
param DOWN_ROW_BYTES
// Gate and up alternate row by row.
param INTERLEAVED
param LANDING_WORDS

const THREADS = 128
// The loads of 16 bytes that a thread has in flight.
const AT_ONCE = 8

// The host has an expert as its gate, up and down, as the file has them.
const UP_AT = HIDDEN * GATE_ROW_BYTES
const DOWN_AT = UP_AT + HIDDEN * UP_ROW_BYTES
const EXPERT_BYTES = DOWN_AT + WIDTH * DOWN_ROW_BYTES

const STRIPS = (2 * HIDDEN + WIDTH) / STRIP
const DRAFT_WORDS = max([draft_words(GATE_FORMAT), draft_words(UP_FORMAT), draft_words(DOWN_FORMAT)])

// A line of `arrivals` is a home, but for this column, which says where in `mirror` the expert is.
const SOURCE = HELD

// Copies `rows` rows, and pads each to `pitch` bytes with zeros.
fn land(to: tensor<u8>[_], from: tensor<u8>[_], rows: int, row_bytes: int, pitch: int) {
  if pitch == row_bytes && rows * pitch % 16 == 0 {
    const LINES = rows * pitch / 16
    let source = from[0] as tensor<u32>[LINES, 4]
    let target = to[0] as tensor<u32>[LINES, 4]
    for<unroll 1> first in range(ctx.thread, LINES, AT_ONCE * THREADS) {
      var lines: vec<u32, AT_ONCE, 4> = 0
      for<unroll> i in range(0, AT_ONCE) {
        if first + i * THREADS < LINES { lines[i] = load(source[first + i * THREADS]) }
      }
      for<unroll> i in range(0, AT_ONCE) {
        if first + i * THREADS < LINES { store(target[first + i * THREADS], lines[i]) }
      }
    }
  } else {
    for at in range(ctx.thread, rows * pitch, THREADS) {
      var byte = u8(0)
      if at % pitch < row_bytes { byte = from[at / pitch * row_bytes + at % pitch] }
      to[at] = byte
    }
  }
}

// Any grid serves, for which `landing` has room.
@launch(THREADS)
kernel experts_fetch(
  mirror: tensor<u32>[_, EXPERT_BYTES / 4],
  // In the host's memory. The first line starts with how many follow.
  arrivals: tensor<i32>[_, 4],
  slabs: table<u32>[MOST_SLABS],
  landing: tensor<u32>[_, LANDING_WORDS],
  // The experts that the next kernels are to run.
  map: tensor<i32>[COUNT, 4],
  homes: tensor<i32>[COUNT, 4],
) {
  shared drafts: tensor<u32>[THREADS, DRAFT_WORDS]
  let landed = landing[ctx.block.x, 0] as tensor<u8>[4 * LANDING_WORDS]
  if ctx.block.x == ctx.blocks.x - 1 { copy_map(homes, map) }

  let jobs = arrivals[0, 0] * STRIPS
  for<unroll 1> job in range(ctx.block.x, jobs, ctx.blocks.x) {
    let home = load(arrivals[1 + job / STRIPS])
    let expert = mirror[home[SOURCE], 0] as tensor<u8>[EXPERT_BYTES]

    // A strip of the matrix that is at word `word` of the slab. Its rows come from each of `starts` in turn.
    fn move(FORMAT: module, outputs: int, inputs: int, row_bytes: int, starts: any, word: i32, strip: i32) {
      const UNITS = ceil_div(inputs, FORMAT.COLUMNS)
      const RUNS = len(starts)
      const RUN = STRIP / RUNS
      const PITCH = UNITS * FORMAT.FILE_BYTES
      require(STRIP * PITCH <= len(landed), "a strip must fit its landing")
      for<unroll> run in range(0, RUNS) {
        let from = expert[starts[run] + strip * RUN * row_bytes :+ RUN * row_bytes]
        land(landed[run * RUN * PITCH :+ RUN * PITCH], from, RUN, row_bytes, PITCH)
      }
      barrier()
      let file = landed[0] as tensor<u8>[RUNS, RUN, UNITS, FORMAT.FILE_BYTES]
      let packed = strips_at(slabs, home[SLAB], word, FORMAT, outputs, inputs)[strip]
      let pair = ctx.lane / 4
      for<unroll 1> unit in range(ctx.warp, UNITS, ctx.warps) {
        let rows = if RUNS == 2 { file[:, pair, unit] } else { file[0, 2 * pair :+ 2, unit] }
        repack_unit(FORMAT, rows, drafts[ctx.thread], packed[unit])
      }
      barrier()
    }

    let strip = job % STRIPS
    if strip >= 2 * HIDDEN / STRIP {
      move(DOWN_FORMAT, WIDTH, HIDDEN, DOWN_ROW_BYTES, [DOWN_AT], home[DOWN], strip - 2 * HIDDEN / STRIP)
    } else if INTERLEAVED {
      move(GATE_FORMAT, 2 * HIDDEN, WIDTH, GATE_ROW_BYTES, [0, UP_AT], home[GATE_UP], strip)
    } else if strip < HIDDEN / STRIP {
      move(GATE_FORMAT, HIDDEN, WIDTH, GATE_ROW_BYTES, [0], home[GATE_UP], strip)
    } else {
      let word = home[GATE_UP] + matrix_words(GATE_FORMAT, HIDDEN, WIDTH)
      move(UP_FORMAT, HIDDEN, WIDTH, UP_ROW_BYTES, [UP_AT], word, strip - HIDDEN / STRIP)
    }
  }
}
