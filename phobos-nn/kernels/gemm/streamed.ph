// Multiplies with `wgmma` when jobs are short, and their rows so few that the weights set the pace. A warp takes
// one strip, and one more warp keeps rings of weights and of activations filled, running on from job to job.

import "../pass.ph"
import "../weights/codebooks.ph"
import "../weights/layout.ph"
import "../weights/matrix.ph"
import "job.ph"

const WARPS = 8
const STRIPS = 1
const BLOCKS_PER_SM = 2

fn threads(tile_rows: int) -> int { return 32 * (WARPS + 1) }
fn blocks_per_sm(tile_rows: int) -> int { return BLOCKS_PER_SM }

const STAGES = 6
const UNIT_WORDS = max([unit_words(FORMATS[part]) for part in range(0, len(FORMATS))])
const MOST_SLOTS = 3

// `full` and `empty` have an mbarrier for each place in a ring.
record Ring { full: tensor<u64>[_], empty: tensor<u64>[_] }

fn open_ring(places: int) -> Ring {
  shared full: tensor<u64>[places]
  shared empty: tensor<u64>[places]
  if ctx.thread < places {
    mbarrier_init(full[ctx.thread], 1)
    mbarrier_init(empty[ctx.thread], WARPS)
    fence_async()
  }
  return Ring(full, empty)
}

fn run(TILE_ROWS: int, narrowed: tensor<f16>[_, _, STEP], each_job: fn, finish: fn, failed: tensor<u32>[1]) {
  const SPARE_BYTES = chip.sm_shared_bytes / BLOCKS_PER_SM - 3072 - codebook_bytes(FORMATS) - 2 * STAGES * TILE_ROWS * STEP
  const SLOTS = min(max(SPARE_BYTES / (4 * WARPS * UNIT_WORDS), 1), MOST_SLOTS)
  shared inputs: tensor<f16>[STAGES, TILE_ROWS, STEP]
  shared weights: tensor<u32>[SLOTS, WARPS, UNIT_WORDS]
  let stages = open_ring(STAGES)
  let slots = open_ring(SLOTS)
  let codebooks = open_codebooks(FORMATS, ctx.warps)
  barrier()
  var stage = Cursor(0, 0)
  var slot = Cursor(0, 0)

  fn supply(job: Job, rows: int) {
    const FORMAT = job.part.FORMAT
    const BYTES = 4 * unit_words(FORMAT)
    for<unroll 1> unit in range(first_unit(job), end_unit(job)) {
      await_phase(slots.empty[slot.slot], slot.parity ^ 1, failed)
      if elect() {
        mbarrier_arrive(slots.full[slot.slot], WARPS * BYTES)
        for<unroll> warp in range(0, WARPS) {
          let strip = min(job.first_strip + warp, len(job.part.weights) - 1)
          copy_bulk<evict_first>(weights[slot.slot, warp], job.part.weights[strip, unit], BYTES, slots.full[slot.slot])
        }
      }
      slot = advanced(slot, 1, SLOTS)
      wait_for_previous()
      for<unroll 1> step in range(unit * unit_steps(FORMAT), (unit + 1) * unit_steps(FORMAT)) {
        await_phase(stages.empty[stage.slot], stage.parity ^ 1, failed)
        if elect() {
          mbarrier_arrive(stages.full[stage.slot], 2 * rows * STEP)
          copy_bulk(inputs[stage.slot], narrowed[step, job.first_row], 2 * rows * STEP, stages.full[stage.slot])
        }
        stage = advanced(stage, 1, STAGES)
      }
    }
  }

  fn multiply(job: Job, rows: int) {
    const FORMAT = job.part.FORMAT
    wait_for_previous()
    var sums: vec<f32, rows / 8, 4> = 0.0
    for<unroll 1> unit in range(first_unit(job), end_unit(job)) {
      await_phase(slots.full[slot.slot], slot.parity, failed)
      let packed = load_unit(FORMAT, weights[slot.slot, ctx.warp], streamed = false)
      // An arrival does not wait for loads from the slot, and the next bulk copy into it could overtake them.
      // `inputs` needs no such fence: `wgmma` reads in the async proxy, in which bulk copies write.
      fence_async()
      sync_warp()
      if ctx.lane == 0 { mbarrier_arrive(slots.empty[slot.slot]) }
      slot = advanced(slot, 1, SLOTS)
      for<unroll> step in range(0, unit_steps(FORMAT)) {
        await_phase(stages.full[stage.slot], stage.parity, failed)
        let unpacked = unpack_step(FORMAT, packed, step, codebooks)
        let operands = [fragment(unpacked, j) for j in range(0, 4)]
        wgmma_fence(sums, operands[0], operands[1], operands[2], operands[3])
        for<unroll> j in range(0, 4) { wgmma_start(sums, operands[j], inputs[stage.slot, :rows, 16 * j :+ 16]) }
        wgmma_commit()
        // Three other warps unpack meanwhile.
        wgmma_wait(0, sums)
        if ctx.lane == 0 { mbarrier_arrive(stages.empty[stage.slot]) }
        stage = advanced(stage, 1, STAGES)
      }
    }
    finish(job, job.first_strip + ctx.warp, sums)
    // Keeps LLVM from merging the ends of the three heights. Their sums would share registers, and ptxas serialise them.
    sync_warp()
  }

  // Calls work(job, rows) for each job, with a quarter, a half or the whole of the tile.
  fn each_fitted(work: fn) {
    fn fit(job: Job) {
      if job.rows <= TILE_ROWS / 4 {
        work(job, TILE_ROWS / 4)
      } else if job.rows <= TILE_ROWS / 2 {
        work(job, TILE_ROWS / 2)
      } else {
        work(job, TILE_ROWS)
      }
    }
    each_job(fit)
  }
  if ctx.warp == WARPS { each_fitted(supply) } else { each_fitted(multiply) }
}
