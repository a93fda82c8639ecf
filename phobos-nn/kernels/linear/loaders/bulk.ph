// The bulk copy (TMA) loader. A producer warp fills one ring, and never waits for activations. Each buffer serves
// `copy_warps` consumer warps.

import "../../common/pipeline.ph"
import "loader.ph"

const PRODUCER_WARPS = 1
const MAX_DEPTH = 32

// More than this in flight on an SM does not raise the bandwidth, and activations queue behind it.
const BYTES_IN_FLIGHT = 40 * 1024

// A stage starts while the one before it still loads weights. If it filled its ring at once, the memory would idle
// later, during the hand-over between the two. So producers queue, as at a ticket lock: the high half of the word
// counts those that have arrived, and the low half those that still have copies to issue. Only speed depends on it.
const ARRIVAL = 1 << 32
const POLLS = 256

fn await_queue(var queue: u64) {
  var seen = u64(0)
  if ctx.lane == 0 { seen = atomic_add(queue, ARRIVAL + 1) }
  seen = shuffle(seen, 0)
  let ahead = u32(seen >> 32)
  for<unroll 1> poll in range(0, POLLS) {
    let gone = u32(seen >> 32) - u32(seen)
    if any<over ctx.lane>(i32(gone - ahead) >= 0) { break }
    seen = load<relaxed>(queue)
  }
}

fn open(plan: LoadPlan, space: tensor<u32>[_]) -> Loader {
  const COPIES = plan.warps / plan.copy_warps
  const BUFFER_WORDS = plan.copy_warps * plan.slice_words
  const DEPTH = min(len(space) / BUFFER_WORDS, 32)
  // Consumers know a buffer's phase only by its parity. An iteration takes COPIES buffers. With at most DEPTH - COPIES
  // in flight, a buffer's previous copy has completed by the time that any consumer waits for its next.
  const WINDOW = min(DEPTH - COPIES, max(BYTES_IN_FLIGHT / (4 * BUFFER_WORDS), 2))
  require(WINDOW > 0, "the ring must hold more than one iteration")
  let ring = space as tensor<u32>[DEPTH, BUFFER_WORDS]
  shared full: tensor<u64>[DEPTH]
  shared empty: tensor<u64>[DEPTH]

  if ctx.warp == plan.warps {
    if ctx.lane < DEPTH {
      mbarrier_init(full[ctx.lane], 1)
      mbarrier_init(empty[ctx.lane], plan.copy_warps)
    }
    fence_async()
  }
  barrier()
  if ctx.warp == plan.warps { await_queue(plan.queue[0]) }
  let iters = plan.begin()

  if ctx.warp == plan.warps {
    // A fresh mbarrier says that its phase of parity 1 has ended, so the first lap does not wait.
    var filling = PipelineState(0, 0)
    var oldest = PipelineState(DEPTH - WINDOW, 1)
    fn fill(words: tensor<u32>[_], count: i32) {
      await_phase(empty[filling.index], filling.phase ^ 1, plan.failed)
      await_phase(full[oldest.index], oldest.phase, plan.failed)
      if elect() {
        mbarrier_arrive(full[filling.index], 4 * count)
        if count > 0 { copy_bulk<evict_first>(ring[filling.index], words, 4 * count, full[filling.index]) }
      }
      filling = advanced(filling, 1, DEPTH)
      oldest = advanced(oldest, 1, DEPTH)
    }
    for<unroll 1> iter in range(0, iters) {
      for<unroll 1> warp in range(0, plan.warps, plan.copy_warps) { plan.locate(iter, warp, plan.copy_warps, fill) }
    }
    if elect() { atomic_add(plan.queue[0], u64(-1)) }
  }

  var reading = PipelineState(ctx.warp / plan.copy_warps, 0)
  fn next(iter: i32, slice_words: int, use: fn) {
    await_phase(full[reading.index], reading.phase, plan.failed)
    use(ring[reading.index, ctx.warp % plan.copy_warps * slice_words :+ slice_words], false)
    // An arrival does not wait for loads from the buffer, and the next bulk copy into it could overtake them.
    fence_async()
    sync_warp()
    if elect() { mbarrier_arrive(empty[reading.index]) }
    reading = advanced(reading, COPIES, DEPTH)
  }
  return Loader(next)
}
