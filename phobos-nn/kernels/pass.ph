// What the host tells the kernels about a pass. It is uploaded before the first of them starts, so any
// may read it ahead of its wait.

// The columns of `places`, which has a line for each row of the pass.
const TOKEN = 0
const POSITION = 1
// The page of the KV cache that holds the row's position.
const PAGE_OF_ROW = 2
// Where the sequence's page table starts in `tables`.
const TABLE = 3

// About a second of tries at the least, and far more than any healthy wait takes.
const PATIENCE = 1 << 26

// Waits for a phase of an mbarrier. A trap would poison a context that the host program may share, so a
// wait that never ends sets `failed` and goes on. Every other long wait then ends too, and the pass fails.
fn await_phase(var mbarrier: u64, parity: i32, failed: tensor<u32>[1]) {
  if mbarrier_try_wait(mbarrier, parity) { return }
  for<unroll 1> tries in range(1, PATIENCE) {
    if mbarrier_try_wait(mbarrier, parity) { return }
    if tries % 256 == 0 && load<relaxed>(failed[0]) != 0 { return }
  }
  store<relaxed>(failed[0], 1)
}

// A place in a ring of slots, with the parity of the phase that its mbarriers are in.
record Cursor { slot: i32, parity: i32 }

fn advanced(cursor: Cursor, by: int, slots: int) -> Cursor {
  let wraps = cursor.slot >= slots - by
  return Cursor(cursor.slot + where(wraps, by - slots, by), cursor.parity ^ i32(wraps))
}
