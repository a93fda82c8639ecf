// One warp fills a ring with bulk copies, and never waits for activations. Each slot serves a crew of warps.

import "../pass.ph"
import "stream.ph"

const LOADERS = 1
const MOST_TURNS = 32

// More than this in flight on an SM does not raise the bandwidth, and activations queue behind it.
const BYTES_IN_FLIGHT = 40 * 1024

// A stage starts while the one before it still streams. If it filled its ring at once, the memory would
// idle later, during the hand-over between the two. So loaders queue: the high half of the word counts those
// that have come, and the low half those that still have copies to issue. Nothing but speed depends on it.
const CAME = 1 << 32
const POLLS = 256

fn await_turn(var queue: u64) {
  var seen = u64(0)
  if ctx.lane == 0 { seen = atomic_add(queue, CAME + 1) }
  seen = shuffle(seen, 0)
  let ahead = u32(seen >> 32)
  for<unroll 1> poll in range(0, POLLS) {
    let gone = u32(seen >> 32) - u32(seen)
    if any<over ctx.lane>(i32(gone - ahead) >= 0) { break }
    seen = load<relaxed>(queue)
  }
}

fn open(source: Source, space: tensor<u32>[_]) -> Stream {
  const CREWS = source.warps / source.crew
  const SLOT_WORDS = source.crew * source.span_words
  const SLOTS = min(len(space) / SLOT_WORDS, 32)
  // A crew knows a slot's phase only by its parity. Staying CREWS short of the whole ring means that the
  // slot's previous copy has landed by the time that any crew asks for its next.
  const WINDOW = min(SLOTS - CREWS, max(BYTES_IN_FLIGHT / (4 * SLOT_WORDS), 2))
  require(WINDOW > 0, "the ring must hold more than one turn")
  let ring = space as tensor<u32>[SLOTS, SLOT_WORDS]
  shared full: tensor<u64>[SLOTS]
  shared empty: tensor<u64>[SLOTS]

  if ctx.warp == source.warps {
    if ctx.lane < SLOTS {
      mbarrier_init(full[ctx.lane], 1)
      mbarrier_init(empty[ctx.lane], source.crew)
    }
    fence_async()
  }
  barrier()
  if ctx.warp == source.warps { await_turn(source.queue[0]) }
  let turns = source.begin()

  if ctx.warp == source.warps {
    // A fresh mbarrier says that its phase of parity 1 has ended, so the first lap does not wait.
    var filling = Cursor(0, 0)
    var landing = Cursor(SLOTS - WINDOW, 1)
    fn fill(words: tensor<u32>[_], count: i32) {
      await_phase(empty[filling.slot], filling.parity ^ 1, source.failed)
      await_phase(full[landing.slot], landing.parity, source.failed)
      if elect() {
        mbarrier_arrive(full[filling.slot], 4 * count)
        if count > 0 { copy_bulk<evict_first>(ring[filling.slot], words, 4 * count, full[filling.slot]) }
      }
      filling = advanced(filling, 1, SLOTS)
      landing = advanced(landing, 1, SLOTS)
    }
    for<unroll 1> turn in range(0, turns) {
      for<unroll 1> warp in range(0, source.warps, source.crew) { source.locate(turn, warp, source.crew, fill) }
    }
    if elect() { atomic_add(source.queue[0], u64(-1)) }
  }

  var reading = Cursor(ctx.warp / source.crew, 0)
  fn next(turn: i32, span_words: int, use: fn) {
    await_phase(full[reading.slot], reading.parity, source.failed)
    use(ring[reading.slot, ctx.warp % source.crew * span_words :+ span_words], false)
    // An arrival does not wait for loads from the slot, and the next bulk copy into it could overtake them.
    fence_async()
    sync_warp()
    if elect() { mbarrier_arrive(empty[reading.slot]) }
    reading = advanced(reading, CREWS, SLOTS)
  }
  return Stream(next)
}
