// A projection of many rows, on tensor cores.
//
// A tile is a band of the matrix by TILE_ROWS rows of the batch. Each warp loads its own strips straight
// into registers and unpacks them there; only the activations, which `narrow.ph` has readied, pass through
// shared memory. A file of `gemm/` does the multiplying, in the way that suits the chip.
//
// Blocks take tiles in turn. Tiles that would leave the last wave part empty are instead laid end to end,
// and their columns shared evenly. The last warp to finish a strip adds up the shares, in a fixed order.

import "gemm/job.ph"
import "gemm/warpgroups.ph" as warpgroups
import "gemm/warps.ph" as warps
import "weights/layout.ph"
import "weights/matrix.ph"

// A file of `outputs/`.
param OUTPUT
param TILE_ROWS
// Whether tiles may be shared.
param SHARES = false

const CORE = if chip.wgmma { warpgroups } else { warps }
const BAND_STRIPS = CORE.WARPS * CORE.STRIPS
const BAND = BAND_STRIPS * STRIP
const OCTETS = TILE_ROWS / 8
const THREADS = CORE.threads(TILE_ROWS)
const BLOCKS_PER_SM = CORE.blocks_per_sm(TILE_ROWS)

// The last `tiles` tiles are shared by the first `blocks` blocks, which are no fewer than they, and no more
// than their chunks. So a block has shares in at most two. `arrived` is zero between launches.
record Sharing {
  tiles: i32
  blocks: i32
  sums: tensor<f32>[_, 2, BAND_STRIPS, OCTETS, 32, 4]
  arrived: tensor<i32>[_, BAND_STRIPS]
}

fn start_of_share(sharing: Sharing, block: i32) -> i32 {
  return i32(u32(sharing.tiles * CHUNKS * block) / u32(sharing.blocks))
}

fn sharer_of(sharing: Sharing, chunk: i32) -> i32 {
  return i32(u32((chunk + 1) * sharing.blocks - 1) / u32(sharing.tiles * CHUNKS))
}

// Hands in a warp's share of a strip. If that was the last, it leaves the total in `sums` and gives true.
fn pool(sharing: Sharing, tile: i32, strip: i32, var sums: vec<f32, OCTETS, 4>) -> bool {
  let first = sharer_of(sharing, tile * CHUNKS)
  let last = sharer_of(sharing, (tile + 1) * CHUNKS - 1)
  let first_began_earlier = start_of_share(sharing, first) < tile * CHUNKS
  fn share_of(block: i32) -> any {
    return sharing.sums[block, i32(block == first && first_began_earlier), strip, :, ctx.lane]
  }
  store(share_of(ctx.block.x), sums)
  sync_warp()
  var before = 0
  if ctx.lane == 0 { before = atomic_add<acquire_release>(sharing.arrived[tile, strip], 1) }
  sync_warp()
  let is_last = shuffle(before, 0) == last - first
  if is_last {
    if ctx.lane == 0 { store<relaxed>(sharing.arrived[tile, strip], 0) }
    sums = load(share_of(first))
    for<unroll if OCTETS <= 4 { 4 } else { 1 }> block in range(first + 1, last + 1) { sums += load(share_of(block)) }
  }
  return is_last
}

// `narrowed` has room for whole tiles, whatever they hold past the last row.
@launch(THREADS, BLOCKS_PER_SM)
@dynshared
kernel gemm(
  narrowed: tensor<f16>[CHUNKS * CHUNK / STEP, _, STEP],
  scales: tensor<f32>[ROWS],
  matrix: Matrix,
  output: OUTPUT.Output,
  sharing: Sharing,
  failed: tensor<u32>[1],
) {
  allow_next()
  let across = ceil_div(ROWS, TILE_ROWS)
  let unshared = bands(BAND) * across - if SHARES { sharing.tiles } else { 0 }

  // Neighbouring tiles share their weights.
  fn each_job(visit: fn) {
    var next = ctx.block.x
    var chunk = 0
    var end = 0
    if SHARES && ctx.block.x < sharing.blocks {
      chunk = start_of_share(sharing, ctx.block.x)
      end = start_of_share(sharing, ctx.block.x + 1)
    }
    while next < unshared || SHARES && chunk < end {
      let whole = !SHARES || next < unshared
      let tile = where(whole, next, unshared + chunk / CHUNKS)
      let from = where(whole, 0, chunk % CHUNKS)
      let to = where(whole, CHUNKS, min(from + end - chunk, CHUNKS))
      if whole { next += ctx.blocks.x } else { chunk += to - from }
      fn in_band(part: Part, band: i32) {
        visit(Job(part, band * BAND_STRIPS, tile % across * TILE_ROWS, TILE_ROWS, from, to, tile))
      }
      in_part(matrix, tile / across, BAND, in_band)
    }
  }

  // Lane 4p + t holds outputs 2p and 2p + 1 of a strip, for rows 2t and 2t + 1 of each octet.
  fn finish(job: Job, strip: i32, share: vec<f32, OCTETS, 4>) {
    if strip >= len(job.part.weights) { return }
    var sums = share
    if SHARES && job.to - job.from < CHUNKS {
      if !pool(sharing, job.tile - unshared, strip - job.first_strip, sums) { return }
    }
    let at = job.part.first_output + strip * STRIP + ctx.lane / 4 * 2
    // Eight loads go out together, since none may pass a store.
    for<unroll> octet in range(0, OCTETS, 4) {
      let rows = [job.first_row + 8 * (octet + i / 2) + ctx.lane % 4 * 2 + i % 2 for i in range(0, 8)]
      let scale = [scales[min(rows[i], ROWS - 1)] for i in range(0, 8)]
      var prepared = [OUTPUT.UNPREPARED for i in range(0, 8)]
      for<unroll> i in range(0, 8) {
        if rows[i] < ROWS { prepared[i] = OUTPUT.prepare(output, rows[i], at) }
      }
      for<unroll> i in range(0, 8) {
        let four = sums[octet + i / 2]
        if rows[i] < ROWS { OUTPUT.finish(output, rows[i], at, prepared[i], [four[i % 2], four[2 + i % 2]] * scale[i]) }
      }
    }
  }

  CORE.run(TILE_ROWS, narrowed, each_job, finish, failed)
}
