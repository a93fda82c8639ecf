//! The driver objects that a [`Cuda`](crate::Cuda) hands out.

use std::cell::Cell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::slice;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdeviceptr, CUevent, CUgraphExec, CUresult, CUstream};
use phobos_ir::device::{DeviceError, Memory, Region, Result};

use crate::driver::{Context, Owned, failure};

/// Memory on the card.
#[derive(Debug)]
pub struct CudaMemory {
    address: Owned<CUdeviceptr>,
    bytes: usize,
}

impl CudaMemory {
    pub(crate) fn new(context: &Arc<Context>, bytes: usize) -> std::result::Result<Self, CUresult> {
        // SAFETY: the two calls are a pair. The driver refuses a size of zero.
        let address =
            unsafe { Owned::new(context, |raw| sys::cuMemAlloc_v2(raw, bytes.max(1)), sys::cuMemFree_v2) }?;
        Ok(Self { address, bytes })
    }
}

impl Memory for CudaMemory {
    fn region(&self) -> Region {
        Region::new(self.address.raw(), self.bytes)
    }
}

/// Page-locked host memory that the card can address.
#[derive(Debug)]
pub struct CudaPinned {
    host: Owned<*mut c_void>,
    region: Region,
}

impl CudaPinned {
    pub(crate) fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        // Not write-combined, which would make the host's reads slow.
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let mut address = 0;
        // SAFETY: the two calls are a pair, and the memory is zeroed before anything can read it.
        unsafe {
            let host =
                Owned::new(context, |raw| sys::cuMemHostAlloc(raw, bytes.max(1), flags), sys::cuMemFreeHost)
                    .map_err(|status| failure(&format!("pin {bytes} bytes of host memory"), status))?;
            host.raw().cast::<u8>().write_bytes(0, bytes);
            context
                .call("map host memory", || sys::cuMemHostGetDevicePointer_v2(&mut address, host.raw(), 0))?;
            Ok(Self { host, region: Region::new(address, bytes) })
        }
    }
}

impl Memory for CudaPinned {
    fn region(&self) -> Region {
        self.region
    }
}

impl Deref for CudaPinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and live as long as `self`.
        unsafe { slice::from_raw_parts(self.host.raw().cast(), self.region.bytes()) }
    }
}

impl DerefMut for CudaPinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.host.raw().cast(), self.region.bytes()) }
    }
}

/// A queue of work. One that Phobos creates never waits for the host program's default stream.
#[derive(Debug)]
pub struct CudaStream(pub(crate) Owned<CUstream>);

impl CudaStream {
    pub(crate) fn new(context: &Arc<Context>, priority: i32) -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the two calls are a pair.
        let stream = unsafe {
            let create = |raw| sys::cuStreamCreateWithPriority(raw, flags, priority);
            Owned::new(context, create, sys::cuStreamDestroy_v2)
        };
        stream.map(Self).map_err(|status| failure("create a stream", status))
    }

    /// The `CUstream`, which is also a `cudaStream_t`, for other libraries to queue work on.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.raw().cast()
    }
}

/// A point in a stream's work.
#[derive(Debug)]
pub struct CudaEvent(pub(crate) Owned<CUevent>);

impl CudaEvent {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        // SAFETY: the two calls are a pair.
        let event = unsafe { Owned::new(context, |raw| sys::cuEventCreate(raw, 0), sys::cuEventDestroy_v2) };
        event.map(Self).map_err(|status| failure("create an event", status))
    }
}

/// Recorded launches.
#[derive(Debug)]
pub struct CudaGraph {
    pub(crate) executable: Owned<CUgraphExec>,
    /// Keeps the kernels loaded.
    _functions: Vec<crate::CudaFunction>,
    _grid_state: Option<CudaMemory>,
    /// The driver does not lock graphs, so only one thread may use this at a time.
    _not_sync: PhantomData<Cell<()>>,
}

impl CudaGraph {
    /// Records the launches that `enqueue` makes on the stream that it is given.
    pub(crate) fn capture(
        context: &Arc<Context>,
        functions: Vec<crate::CudaFunction>,
        grid_state: Option<CudaMemory>,
        enqueue: impl FnOnce(&CudaStream) -> Result<()>,
    ) -> Result<Self> {
        // A private stream in this mode leaves the host program's other threads free to use the driver.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let stream = CudaStream::new(context, 0)?;
        let queue = stream.0.raw();
        let failed = |status| -> DeviceError { failure("record a graph", status) };
        // SAFETY: each handle is paired with its destructor. The capture is ended whatever `enqueue` returns.
        unsafe {
            context.call("record a graph", || sys::cuStreamBeginCapture_v2(queue, mode))?;
            let enqueued = enqueue(&stream);
            let graph = Owned::new(context, |raw| sys::cuStreamEndCapture(queue, raw), sys::cuGraphDestroy);
            enqueued?;
            let graph = graph.map_err(failed)?;
            let instantiate = |raw| sys::cuGraphInstantiateWithFlags(raw, graph.raw(), 0);
            let executable = Owned::new(context, instantiate, sys::cuGraphExecDestroy).map_err(failed)?;
            // Otherwise the first replay would pay for this.
            context.call("upload a graph", || sys::cuGraphUpload(executable.raw(), queue))?;
            context.call("upload a graph", || sys::cuStreamSynchronize(queue))?;
            Ok(Self { executable, _functions: functions, _grid_state: grid_state, _not_sync: PhantomData })
        }
    }
}
