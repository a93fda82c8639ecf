//! Sharing a card with the host program: its context, its frame time and, while paused, all of its memory.

use std::ffi::c_void;
use std::time::Duration;

use crate::engine::Limit;
use crate::error::require;
use crate::{LoadOptions, Model, Result, Slices};

const LONGEST_PERIOD: Duration = Duration::from_secs(10);

/// Sharing a card. None of these matters on the CPU.
impl LoadOptions {
    /// Does all work on the card in this `CUcontext`, such as one that is shared with graphics, and so on that
    /// context's card. The default, and what null restores, is the card's primary context.
    ///
    /// # Safety
    /// The context must outlive every model that is loaded with these options, and those models' sessions.
    pub unsafe fn cuda_context(mut self, context: *mut c_void) -> Self {
        self.backend.interop.context = (!context.is_null()).then(|| context.expose_provenance());
        self
    }

    /// The CUDA priority of the model's streams among others in the same context. Lower numbers go first, and
    /// the driver clamps them to the card's range. The default, 0, is the last.
    pub fn stream_priority(mut self, priority: i32) -> Self {
        self.backend.interop.stream_priority = priority;
        self
    }

    /// The most shared memory for one kernel's block, which a context that is shared with graphics gives as
    /// `CU_LIMIT_SHMEM_SIZE`. The default is all that the chip has. Kernels are compiled for the limit, so a
    /// pack must be made for it too.
    pub fn shared_memory_limit(mut self, bytes: u32) -> Self {
        self.backend.interop.shared_memory_limit = Some(bytes);
        self
    }
}

/// Sharing a card.
impl Model {
    /// Has the model work on the card for at most `slice`, and then leave it alone for the rest of `period`,
    /// which is usually one frame and at most 10 s. It applies to all sessions, from the next pass on, and may
    /// change at any time. The CPU is not paced.
    ///
    /// A kernel cannot be interrupted, so prompts are read in passes whose kernels take half a slice at the
    /// most, as far as the last pass foretells that.
    pub fn set_pace(&self, slice: Duration, period: Duration) -> Result<()> {
        require(!slice.is_zero() && slice <= period && period <= LONGEST_PERIOD, || {
            format!("a pace needs 0 < slice <= period <= {LONGEST_PERIOD:?}, not {slice:?} and {period:?}")
        })?;
        self.engine().set_pace(Some(Limit { slice, rest: period - slice }));
        Ok(())
    }

    /// Lets the model work at full speed, as it does when it is loaded.
    pub fn clear_pace(&self) {
        self.engine().set_pace(None);
    }

    /// What the model has taken of the card since [`Model::set_pace`] was last called.
    pub fn slices(&self) -> Slices {
        self.engine().slices()
    }

    /// Stops all work once the present pass has ended, moves what the sessions have read to the host's memory,
    /// and frees everything on the card. A model on the CPU only stops. Pausing twice does no more than once.
    ///
    /// Until [`Model::resume`], polls are pending and calls that need a pass wait. On the thread that paused
    /// they could wait for ever, so there they fail with [`Error::Paused`](crate::Error::Paused). All else works,
    /// cancelling, saving and restoring included.
    pub fn pause(&self) -> Result<()> {
        self.check_process()?;
        self.engine().pause(self.reopen().is_some())
    }

    /// Loads the weights again, and has every session and reply go on from where it was. After an error, such
    /// as too little memory on the card, the model is still paused and nothing is lost.
    pub fn resume(&self) -> Result<()> {
        self.check_process()?;
        self.engine().resume(self.reopen())
    }

    /// Whether [`Model::pause`] is in force.
    pub fn is_paused(&self) -> bool {
        self.engine().is_paused()
    }

    /// The `CUstream`s on which the model works, for a host that schedules them against its graphics. They are
    /// valid until the model is paused or freed, and [`Model::resume`] makes new ones. Off a card there are none.
    pub fn cuda_streams(&self) -> Vec<*mut c_void> {
        self.engine().streams().into_iter().map(std::ptr::with_exposed_provenance_mut).collect()
    }
}
