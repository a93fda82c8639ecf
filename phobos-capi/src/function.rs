//! Kernels on a device, and their launches.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use phobos_ir::device::Memory;
use phobos_ir::{Argument, Contract, Parameter, Scalar};

use crate::boundary::{bytes, create, free, required};
use crate::device::{Launcher, Runner, Stream, phobos_buffer, phobos_device};
use crate::error::{Result, attempt, phobos_error};
use crate::kernel::phobos_kernel_request;

/// More dimensions than any tensor has.
const MAX_RANK: usize = 64;

/// The type of a scalar, or of a tensor's elements.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum phobos_type {
    PHOBOS_TYPE_BOOL = 0,
    PHOBOS_TYPE_I8 = 1,
    PHOBOS_TYPE_I16 = 2,
    PHOBOS_TYPE_I32 = 3,
    PHOBOS_TYPE_I64 = 4,
    PHOBOS_TYPE_U8 = 5,
    PHOBOS_TYPE_U16 = 6,
    PHOBOS_TYPE_U32 = 7,
    PHOBOS_TYPE_U64 = 8,
    PHOBOS_TYPE_F16 = 9,
    PHOBOS_TYPE_BF16 = 10,
    PHOBOS_TYPE_F32 = 11,
    PHOBOS_TYPE_F64 = 12,
}

fn scalar(element: u32) -> Result<Scalar> {
    use phobos_type::*;
    let types = [
        (PHOBOS_TYPE_BOOL, Scalar::Bool),
        (PHOBOS_TYPE_I8, Scalar::I8),
        (PHOBOS_TYPE_I16, Scalar::I16),
        (PHOBOS_TYPE_I32, Scalar::I32),
        (PHOBOS_TYPE_I64, Scalar::I64),
        (PHOBOS_TYPE_U8, Scalar::U8),
        (PHOBOS_TYPE_U16, Scalar::U16),
        (PHOBOS_TYPE_U32, Scalar::U32),
        (PHOBOS_TYPE_U64, Scalar::U64),
        (PHOBOS_TYPE_F16, Scalar::F16),
        (PHOBOS_TYPE_BF16, Scalar::BF16),
        (PHOBOS_TYPE_F32, Scalar::F32),
        (PHOBOS_TYPE_F64, Scalar::F64),
    ];
    let found = types.into_iter().find(|&(code, _)| code as u32 == element);
    found
        .map(|(_, scalar)| scalar)
        .ok_or_else(|| phobos_error::invalid(format!("{element} is no phobos_type")))
}

/// A kernel that a device has loaded, with the arguments of its next launch.
pub struct phobos_function {
    device: Arc<dyn Runner>,
    contract: Contract,
    launcher: Launcher,
    arguments: Vec<Option<Bound>>,
}

/// An argument, with the memory that it keeps alive.
type Bound = (Argument, Option<Arc<dyn Memory>>);

impl phobos_function {
    fn set(&mut self, index: usize, bound: Bound) -> Result<()> {
        let (name, count) = (&self.contract.name, self.arguments.len());
        let place = self.arguments.get_mut(index).ok_or_else(|| {
            phobos_error::invalid(format!("kernel `{name}` has {count} parameters, so none at index {index}"))
        })?;
        *place = Some(bound);
        Ok(())
    }
}

/// Compiles a kernel for the device, or takes it from the cache, and loads it.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_function_new(
    device: Option<&phobos_device>,
    request: Option<&phobos_kernel_request>,
    function: Option<&mut MaybeUninit<*mut phobos_function>>,
) -> Option<Box<phobos_error>> {
    create(function, "function", || {
        let (device, handle) = (required(device, "device")?.0.clone(), required(request, "request")?);
        let code = handle.compiler.compile_for(&handle.request, device.describe())?;
        let (contract, launcher) = (code.contract().clone(), device.launcher(&code)?);
        Ok(phobos_function { arguments: vec![None; contract.parameters.len()], device, contract, launcher })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn phobos_function_free(function: Option<Box<phobos_function>>) {
    free(function);
}

/// Sets the parameter at `index`, counting from 0, to a row-major tensor at the start of `buffer`. `element`
/// is a phobos_type, and `shape` has `rank` sizes. The function keeps memory that Phobos allocated alive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_function_set_tensor(
    function: Option<&mut phobos_function>,
    index: usize,
    element: u32,
    buffer: Option<&phobos_buffer>,
    shape: *const usize,
    rank: usize,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        let (function, buffer) = (required(function, "function")?, required(buffer, "buffer")?);
        if !Arc::ptr_eq(&function.device, &buffer.device) {
            return Err(phobos_error::invalid("the buffer and the function are of different phobos_devices"));
        }
        if rank > MAX_RANK || (rank > 0 && shape.is_null()) {
            return Err(phobos_error::invalid(format!(
                "`shape` is NULL, or its `rank` of {rank} is too large"
            )));
        }
        // SAFETY: the caller gives `rank` sizes.
        let shape: Vec<usize> = (0..rank).map(|axis| unsafe { shape.add(axis).read() }).collect();
        function.set(index, (Argument::tensor(buffer.region, scalar(element)?, &shape), buffer.owned.clone()))
    })
}

/// Sets the parameter at `index` to a copy of `*value`, whose phobos_type is `element`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_function_set_scalar(
    function: Option<&mut phobos_function>,
    index: usize,
    element: u32,
    value: *const c_void,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        let (function, element) = (required(function, "function")?, scalar(element)?);
        // SAFETY: the caller gives a value of that type.
        let value = unsafe { bytes(value.cast(), element.bytes() as usize, "value") }?;
        let bits = value.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        function.set(index, (Argument::scalar(element, bits), None))
    })
}

/// Queues the kernel on `stream`, and returns without waiting for a card. `grid` is the blocks along x, y and
/// z, or NULL if the kernel states its own. Arguments that break the kernel's contract, by type, shape, size
/// or alignment, are PHOBOS_ERROR_INVALID_ARGUMENT, and nothing runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_function_launch(
    function: Option<&phobos_function>,
    grid: *const u32,
    stream: *mut c_void,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        let phobos_function { contract, launcher, arguments, .. } = required(function, "function")?;
        let argument = |(bound, Parameter { name, .. }): (&Option<Bound>, &Parameter)| {
            let unset =
                || phobos_error::invalid(format!("`{name}` of kernel `{}` is not set", contract.name));
            bound.as_ref().map(|(argument, _)| argument.clone()).ok_or_else(unset)
        };
        let arguments: Vec<_> =
            arguments.iter().zip(&contract.parameters).map(argument).collect::<Result<_>>()?;
        // SAFETY: the caller gives three sizes or NULL, and a stream as `phobos_device` describes.
        unsafe { launcher(&arguments, grid.cast::<[u32; 3]>().as_ref().copied(), Stream::new(stream)) }
    })
}
