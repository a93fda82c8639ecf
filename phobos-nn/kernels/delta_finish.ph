// Ends a prompt's gated delta net: applies the gated norm in place, and brings the rest of the state level
// with the memory. A block takes one value head of one chunk.

import "delta/chunks.ph"
import "delta/net.ph"
import "std/math.ph"

const WARP_ROWS = 8

@launch(32 * CHUNK / WARP_ROWS)
@grid(CHUNKS, VALUE_HEADS)
kernel delta_finish(net: Net, chunks: tensor<i32>[CHUNKS, 2], mixed: tensor<f32>[ROWS, VALUE_HEADS, SIZE]) {
  allow_next()
  let chunk = chunk_of(net, chunks[ctx.block.x])
  let state = state_of(net, chunk.sequence)
  let head = ctx.block.y
  let at = ctx.lane * PER_LANE
  let gain = load(net.gain[at :+ PER_LANE])
  let first = ctx.warp * WARP_ROWS
  wait_for_previous()
  if first >= chunk.rows { return }

  let rows = [chunk.first_row + min(first + i, chunk.rows - 1) for i in range(0, WARP_ROWS)]
  let results = [load(mixed[rows[i], head, at :+ PER_LANE]) for i in range(0, WARP_ROWS)]
  let gates = [load(net.projected[rows[i], GATE_AT + head * SIZE + at :+ PER_LANE]) for i in range(0, WARP_ROWS)]
  for<unroll> i in range(0, WARP_ROWS) {
    let result = conclude(net, results[i], gain * silu(gates[i]))
    if first + i < chunk.rows { store(mixed[rows[i], head, at :+ PER_LANE], result) }
  }

  let strands = strands_of(head)
  for<unroll 1> row in range(max(first, chunk.onwards - (TAPS - 1)), min(first + WARP_ROWS, chunk.rows)) {
    let inputs = [
      load(net.projected[chunk.first_row + row, CHANNELS_AT + strands[i] * SIZE + at :+ PER_LANE]) for i in range(0, 3)
    ]
    for<unroll> i in range(0, 3) {
      let place = recent_at(state, chunk.position + row)[strands[i], at :+ PER_LANE]
      if keeps_strand(head, strands[i]) { store(place, inputs[i]) }
    }
  }
  if chunk.before == 0 && ctx.thread == 0 { state.learned[head] = chunk.position + chunk.onwards }
}
