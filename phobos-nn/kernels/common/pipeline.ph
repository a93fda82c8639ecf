// Producer-consumer pipelines: rings of shared-memory buffers, each with a full and an empty mbarrier.

// At least a second of polls, which is far more than any healthy wait takes.
const MAX_POLLS = 1 << 26

// Waits for a phase of an mbarrier. A trap would poison a context that the host program may share, so a
// wait that never ends sets `failed` and goes on. Every other long wait then ends too, and the pass fails.
fn await_phase(var mbarrier: u64, phase: i32, failed: tensor<u32>[1]) {
  if mbarrier_try_wait(mbarrier, phase) { return }
  for<unroll 1> tries in range(1, MAX_POLLS) {
    if mbarrier_try_wait(mbarrier, phase) { return }
    if tries % 256 == 0 && load<relaxed>(failed[0]) != 0 { return }
  }
  store<relaxed>(failed[0], 1)
}

// A buffer of the ring, and the parity of the phase that its mbarriers are in.
record PipelineState { index: i32, phase: i32 }

fn advanced(pipe: PipelineState, by: int, depth: int) -> PipelineState {
  let wraps = pipe.index >= depth - by
  return PipelineState(pipe.index + where(wraps, by - depth, by), pipe.phase ^ i32(wraps))
}
