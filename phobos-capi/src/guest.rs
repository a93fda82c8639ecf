//! Sharing a card with the host program.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;

use crate::boundary::{fill, put, required, update};
use crate::error::{attempt, or_default, phobos_error};
use crate::model::{phobos_load_options, phobos_model};

/// Does all work on the card in this CUcontext, such as one that is shared with graphics, and so on that
/// context's card. It must outlive the model and its sessions. The default, NULL, is the card's primary context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_load_options_set_cuda_context(
    options: Option<&mut phobos_load_options>,
    context: *mut c_void,
) {
    // SAFETY: the promise above.
    update(options, |options| phobos_load_options(unsafe { options.0.cuda_context(context) }));
}

/// The CUDA priority of the model's streams among others in the same context. Lower numbers go first, and
/// the driver clamps them to the card's range. The default, 0, is the last.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_load_options_set_stream_priority(
    options: Option<&mut phobos_load_options>,
    priority: i32,
) {
    update(options, |options| phobos_load_options(options.0.stream_priority(priority)));
}

/// The most shared memory for one kernel's block, which a context that is shared with graphics gives as
/// CU_LIMIT_SHMEM_SIZE. The default is all that the chip has. Kernels are compiled for the limit, so a pack
/// must be made for it too.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_load_options_set_shared_memory_limit(
    options: Option<&mut phobos_load_options>,
    bytes: u32,
) {
    update(options, |options| phobos_load_options(options.0.shared_memory_limit(bytes)));
}

/// Has the model work on the card for at most `slice_ms` milliseconds, and then leave it alone for the rest
/// of `period_ms`, which is usually one frame and at most 10,000. It applies to all sessions, from the next
/// pass on, and may change at any time. The CPU is not paced.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_model_set_pace(
    model: Option<&phobos_model>,
    slice_ms: f64,
    period_ms: f64,
) -> Option<Box<phobos_error>> {
    let duration = |milliseconds: f64| {
        Duration::try_from_secs_f64(milliseconds / 1e3)
            .map_err(|_| phobos_error::invalid(format!("a pace cannot be {milliseconds} ms")))
    };
    attempt(|| Ok(required(model, "model")?.model.set_pace(duration(slice_ms)?, duration(period_ms)?)?))
}

/// Lets the model work at full speed, as it does when it is loaded.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_model_clear_pace(model: Option<&phobos_model>) {
    or_default(|| model.map(|model| model.model.clear_pace()));
}

/// What the model has taken of the card since its pace was last set: the number of slices, and the
/// milliseconds of the longest and of them all. Pass NULL for a result that you do not want.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_model_slices(
    model: Option<&phobos_model>,
    count: Option<&mut MaybeUninit<u64>>,
    longest_ms: Option<&mut MaybeUninit<f64>>,
    total_ms: Option<&mut MaybeUninit<f64>>,
) {
    let slices = or_default(|| Some(model?.model.slices()));
    put(count, slices.count);
    put(longest_ms, slices.longest.as_secs_f64() * 1e3);
    put(total_ms, slices.total.as_secs_f64() * 1e3);
}

/// Stops all work once the present pass has ended, moves what the sessions have read to the host's memory,
/// and frees everything on the card. A model on the CPU only stops. Pausing twice does no more than once.
///
/// Until phobos_model_resume, polls find nothing new and calls that need a pass wait. On the thread that
/// paused they could wait for ever, so there they fail with PHOBOS_ERROR_PAUSED. All else works, cancelling,
/// saving and restoring included.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_model_pause(model: Option<&phobos_model>) -> Option<Box<phobos_error>> {
    attempt(|| Ok(required(model, "model")?.model.pause()?))
}

/// Loads the weights again, and has every session and reply go on from where it was. After an error, such as
/// too little memory on the card, the model is still paused and nothing is lost.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_model_resume(model: Option<&phobos_model>) -> Option<Box<phobos_error>> {
    attempt(|| Ok(required(model, "model")?.model.resume()?))
}

/// 1 while the model is paused, and otherwise 0.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_model_is_paused(model: Option<&phobos_model>) -> c_int {
    or_default(|| Some(model?.model.is_paused().into()))
}

/// Fills `streams` with the CUstreams on which the model works, for a host that schedules them against its
/// graphics. They are valid until the model is paused or freed, and resuming makes new ones. Off a card
/// there are none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_model_cuda_streams(
    model: Option<&phobos_model>,
    streams: *mut *mut c_void,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) {
    // SAFETY: the header's rule for arrays.
    unsafe { fill(&or_default(|| Some(model?.model.cuda_streams())), streams, capacity, count) };
}
