// A projection of the routed experts for many rows: each tile of seats, by each band of its expert's matrix.

import "experts/hidden.ph"
import "experts/seats.ph"
import "experts/weights.ph"
import "gemm/job.ph"
import "gemm/streamed.ph" as streamed_core
import "gemm/warps.ph" as warps
import "weights/layout.ph"
import "weights/matrix.ph"

param TILE_ROWS
// The first projection fills `hidden`. The second fills `results`, and leaves its scales to `experts_combine.ph`.
param FIRST

const CORE = if chip.wgmma { streamed_core } else { warps }
const BAND_STRIPS = CORE.WARPS * CORE.STRIPS
const BAND = BAND_STRIPS * STRIP
const THREADS = CORE.threads(TILE_ROWS)
const BLOCKS_PER_SM = CORE.blocks_per_sm(TILE_ROWS)
const INTERLEAVED = OUTPUTS_B == 0

// `narrowed` and `scales` have room for a whole tile after any seat.
@launch(THREADS, BLOCKS_PER_SM)
@dynshared
kernel experts_gemm(
  tiles: tensor<i32>[TILES, 4],
  narrowed: tensor<f16>[CHUNKS * CHUNK / STEP, SEATS, STEP],
  scales: tensor<f32>[SEATS],
  experts: HOME.Experts,
  hidden: tensor<f32>[SEATS, if !FIRST { 0 } else if INTERLEAVED { OUTPUTS_A / 2 } else { 2 * OUTPUTS_A }],
  results: tensor<f16>[SEATS, if FIRST { 0 } else { OUTPUTS_A }],
  failed: tensor<u32>[1],
) {
  allow_next()
  fn each_job(visit: fn) {
    fn tile_of(job: i32) -> vec<i32, 4> { return load(tiles[min(job / bands(BAND), TILES - 1)]) }
    wait_for_previous()
    var job = ctx.block.x
    var upcoming = tile_of(job)
    while upcoming[SEATS_TAKEN] > 0 {
      let tile = upcoming
      upcoming = tile_of(job + ctx.blocks.x)
      fn in_band(part: Part, band: i32) {
        visit(Job(part, band * BAND_STRIPS, tile[FIRST_SEAT], tile[SEATS_TAKEN], 0, CHUNKS, 0))
      }
      if HOME.holds(experts, tile[EXPERT]) { in_expert(experts, tile[EXPERT], job % bands(BAND), BAND, in_band) }
      job += ctx.blocks.x
    }
  }

  // Lane 4p + t holds outputs 2p and 2p + 1 of a strip, for rows 2t and 2t + 1 of each octet.
  fn finish<OCTETS>(job: Job, strip: i32, sums: vec<f32, OCTETS, 4>) {
    if strip >= len(job.part.weights) { return }
    let at = job.part.first_output + strip * STRIP + ctx.lane / 4 * 2
    let first = ctx.lane % 4 * 2
    // The scales are loaded together, since none may pass a store.
    var scale: vec<f32, OCTETS, 2> = 1.0 / HEADROOM
    if FIRST { scale = [load(scales[job.first_row + 8 * octet + first :+ 2]) for octet in range(0, OCTETS)] }
    for<unroll> octet in range(0, OCTETS) {
      for<unroll> i in range(0, 2) {
        let row = 8 * octet + first + i
        if row >= job.rows { continue }
        let seat = job.first_row + row
        let pair = [sums[octet, i], sums[octet, 2 + i]] * scale[octet, i]
        if FIRST { store_hidden(hidden[seat], INTERLEAVED, at, pair) } else { store(results[seat, at :+ 2], f16(pair)) }
      }
    }
  }

  CORE.run(TILE_ROWS, narrowed, each_job, finish, failed)
}
