// Starts a pass: fetches its brief from the host's memory, and fills in the tokens that the pass before chose.
//
// The host writes the next brief while this pass runs, so there are two, used in turns. Later kernels read
// the brief ahead of their waits, which is why this one does not let them start early.

import "pass.ph"

const THREADS = 256

// The brief goes in lines of four words. A grid of any size serves.
@launch(THREADS)
kernel receive(
  inbox: tensor<i32>[2, LINES, 4],
  turn: tensor<i32>[1],
  chosen: tensor<i32>[_],
  brief: tensor<i32>[LINES, 4],
  first_place: i32,
  rows: i32,
  length_at: i32,
) {
  let side = turn[0]
  // Both loads cross the bus, so the first line is fetched before it is known to be in use.
  let length = inbox[side, length_at, 0]
  var at = ctx.block.x * THREADS + ctx.thread
  if at >= LINES { return }
  while true {
    var line = load(inbox[side, at])
    if at >= first_place && at < first_place + rows && line[TOKEN] < 0 { line[TOKEN] = chosen[~line[TOKEN]] }
    store(brief[at], line)
    at += ctx.blocks.x * THREADS
    if at * 4 >= length { break }
  }
}
