//! Devices and their memory.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use phobos_cuda::Cuda;
use phobos_ir::device::{self, Code, Device, DeviceError, DeviceInfo, Launch, Memory, Region};
use phobos_ir::sim::Simulator;
use phobos_ir::{Argument, Chip};
use phobos_nn::Device as Choice;

use crate::boundary::{bytes, bytes_mut, create, free, required, utf8};
use crate::error::phobos_error_code::*;
use crate::error::{Result, attempt, phobos_error};

/// A card or the simulator, on which your own kernels run.
///
/// A card is used through its primary context, which the CUDA runtime and PyTorch share. A `stream` is a
/// CUstream or cudaStream_t of that context, or NULL for the default stream. The simulator takes only NULL.
pub struct phobos_device(pub(crate) Arc<dyn Runner>);

/// Memory on a device.
pub struct phobos_buffer {
    pub(crate) device: Arc<dyn Runner>,
    pub(crate) region: Region,
    /// `None` if the caller owns the memory.
    pub(crate) owned: Option<Arc<dyn Memory>>,
}

/// The caller's `CUstream`.
#[derive(Clone, Copy)]
pub(crate) struct Stream(*mut c_void);

impl Stream {
    /// # Safety
    /// `raw` is null, or a stream of the device's context that outlives the result.
    pub unsafe fn new(raw: *mut c_void) -> Self {
        Self(raw)
    }
}

/// Launches one loaded kernel.
pub(crate) type Launcher = Box<dyn Fn(&[Argument], Option<[u32; 3]>, Stream) -> Result<()> + Send + Sync>;

/// A [`Device`] with its types erased.
pub(crate) trait Runner: Send + Sync {
    fn describe(&self) -> &DeviceInfo;
    fn new_memory(&self, bytes: usize) -> Result<Arc<dyn Memory>>;
    fn adopt(&self, address: u64, bytes: usize) -> Result<Region>;
    fn upload(&self, to: Region, from: &[u8], stream: Stream) -> Result<()>;
    fn download(&self, to: &mut [u8], from: Region, stream: Stream) -> Result<()>;
    fn launcher(&self, code: &Code) -> Result<Launcher>;
}

/// What differs between a card and the simulator.
trait Guest: Device {
    fn foreign_memory(&self, address: u64, bytes: usize) -> Result<Region>;
    fn on_stream(&self, stream: Stream, work: impl FnOnce(&Self::Stream) -> device::Result<()>)
    -> Result<()>;
}

impl Guest for Cuda {
    fn foreign_memory(&self, address: u64, bytes: usize) -> Result<Region> {
        self.adopt_memory(address, bytes).map_err(phobos_error::invalid)
    }

    fn on_stream(
        &self,
        stream: Stream,
        work: impl FnOnce(&Self::Stream) -> device::Result<()>,
    ) -> Result<()> {
        // SAFETY: the promise made to `Stream::new`.
        Ok(work(&unsafe { self.adopt_stream(stream.0) })?)
    }
}

impl Guest for Simulator {
    /// The simulator checks each access when it is made.
    fn foreign_memory(&self, address: u64, bytes: usize) -> Result<Region> {
        Ok(Region::new(address, bytes))
    }

    fn on_stream(
        &self,
        stream: Stream,
        work: impl FnOnce(&Self::Stream) -> device::Result<()>,
    ) -> Result<()> {
        if !stream.0.is_null() {
            return Err(phobos_error::invalid("the simulator takes no `stream` but NULL"));
        }
        let own = self.stream()?;
        work(&own)?;
        Ok(self.synchronize(&own)?)
    }
}

impl<D: Guest> Runner for D {
    fn describe(&self) -> &DeviceInfo {
        self.info()
    }

    fn new_memory(&self, bytes: usize) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(self.allocate(bytes)?))
    }

    fn adopt(&self, address: u64, bytes: usize) -> Result<Region> {
        self.foreign_memory(address, bytes)
    }

    fn upload(&self, to: Region, from: &[u8], stream: Stream) -> Result<()> {
        self.on_stream(stream, |stream| self.write(stream, to, from))
    }

    fn download(&self, to: &mut [u8], from: Region, stream: Stream) -> Result<()> {
        self.on_stream(stream, |stream| self.read(stream, to, from))
    }

    fn launcher(&self, code: &Code) -> Result<Launcher> {
        let (device, function) = (self.clone(), self.load(code)?);
        Ok(Box::new(move |arguments, grid, stream| {
            let launch = Launch::new(&function, arguments, grid)?;
            device.on_stream(stream, |stream| device.launch(stream, &launch))
        }))
    }
}

impl From<DeviceError> for phobos_error {
    fn from(error: DeviceError) -> phobos_error {
        let code = match error {
            DeviceError::Unavailable(_) => PHOBOS_ERROR_DEVICE_UNAVAILABLE,
            DeviceError::OutOfMemory { .. } => PHOBOS_ERROR_OUT_OF_DEVICE_MEMORY,
            DeviceError::Contract(_) => PHOBOS_ERROR_INVALID_ARGUMENT,
            _ => PHOBOS_ERROR_DEVICE,
        };
        phobos_error::new(code, error)
    }
}

/// Opens "cuda", "cuda:1", "sim", "sim:sm_75", or "auto": the first card, or else the simulator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_device_new(
    name: *const c_char,
    length: usize,
    device: Option<&mut MaybeUninit<*mut phobos_device>>,
) -> Option<Box<phobos_error>> {
    let card = |index| -> Result<Arc<dyn Runner>> { Ok(Arc::new(Cuda::new(index)?)) };
    let simulator = |chip| -> Arc<dyn Runner> { Arc::new(Simulator::new(chip)) };
    create(device, "device", || {
        // SAFETY: the header's rule for text.
        Ok(phobos_device(match unsafe { utf8(name, length, "name") }?.parse()? {
            Choice::Cuda(index) => card(index)?,
            Choice::Simulator { chip } => simulator(chip.parse().map_err(phobos_error::invalid)?),
            Choice::Auto => card(0).unwrap_or_else(|_| simulator(Chip::SM_90)),
            _ => simulator(Chip::SM_90),
        }))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn phobos_device_free(device: Option<Box<phobos_device>>) {
    free(device);
}

/// Allocates memory, whose contents are undefined.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_buffer_new(
    device: Option<&phobos_device>,
    size: usize,
    buffer: Option<&mut MaybeUninit<*mut phobos_buffer>>,
) -> Option<Box<phobos_error>> {
    create(buffer, "buffer", || {
        let device = required(device, "device")?.0.clone();
        let memory = device.new_memory(size)?;
        Ok(phobos_buffer { device, region: memory.region(), owned: Some(memory) })
    })
}

/// Wraps `size` bytes at a device pointer. They stay yours, and must outlive the launches that use them. An
/// address that the card cannot reach is PHOBOS_ERROR_INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_buffer_adopt(
    device: Option<&phobos_device>,
    address: u64,
    size: usize,
    buffer: Option<&mut MaybeUninit<*mut phobos_buffer>>,
) -> Option<Box<phobos_error>> {
    create(buffer, "buffer", || {
        let device = required(device, "device")?.0.clone();
        Ok(phobos_buffer { region: device.adopt(address, size)?, device, owned: None })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn phobos_buffer_free(buffer: Option<Box<phobos_buffer>>) {
    free(buffer);
}

/// The device pointer, for other libraries.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_buffer_address(buffer: Option<&phobos_buffer>) -> u64 {
    buffer.map_or(0, |buffer| buffer.region.address())
}

/// Copies `size` bytes from the host to the start of the buffer, and returns once `stream` has finished.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_buffer_write(
    buffer: Option<&mut phobos_buffer>,
    from: *const c_void,
    size: usize,
    stream: *mut c_void,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        let buffer = required(buffer, "buffer")?;
        let start = buffer.start(size)?;
        // SAFETY: the caller gives `size` bytes, and a stream as `phobos_device` describes.
        unsafe { buffer.device.upload(start, bytes(from.cast(), size, "from")?, Stream::new(stream)) }
    })
}

/// Copies the first `size` bytes to the host, and returns once `stream` has finished. A fault in an earlier
/// launch on a card shows here, as PHOBOS_ERROR_DEVICE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_buffer_read(
    buffer: Option<&phobos_buffer>,
    to: *mut c_void,
    size: usize,
    stream: *mut c_void,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        let buffer = required(buffer, "buffer")?;
        let start = buffer.start(size)?;
        // SAFETY: the caller gives room for `size` bytes, and a stream as `phobos_device` describes.
        unsafe { buffer.device.download(bytes_mut(to.cast(), size, "to")?, start, Stream::new(stream)) }
    })
}

impl phobos_buffer {
    fn start(&self, size: usize) -> Result<Region> {
        if size > self.region.bytes() {
            let room = self.region.bytes();
            return Err(phobos_error::invalid(format!("cannot copy {size} bytes with a buffer of {room}")));
        }
        Ok(self.region.part(0, size))
    }
}
