use std::ffi::c_char;
use std::io::ErrorKind;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use phobos_nn::Error;

use self::phobos_error_code::*;
use crate::boundary::Text;

pub(crate) type Result<T> = std::result::Result<T, phobos_error>;

/// The kind of a failure. Later versions may add kinds.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum phobos_error_code {
    /// The code of a NULL error.
    PHOBOS_OK = 0,
    /// An argument is NULL, out of range or not UTF-8.
    PHOBOS_ERROR_INVALID_ARGUMENT = 1,
    /// A file cannot be read.
    PHOBOS_ERROR_IO = 2,
    /// The model is damaged or incomplete.
    PHOBOS_ERROR_INVALID_MODEL = 3,
    /// The model, or the call, needs something that this build lacks.
    PHOBOS_ERROR_UNSUPPORTED = 4,
    /// The chat template is missing or broken, or refuses these messages.
    PHOBOS_ERROR_TEMPLATE = 5,
    /// The prompt is longer than the context.
    PHOBOS_ERROR_CONTEXT_EXCEEDED = 6,
    /// The model's other sessions hold the rest of the KV cache.
    PHOBOS_ERROR_CACHE_FULL = 7,
    /// The model computed NaN or infinite logits.
    PHOBOS_ERROR_INVALID_LOGITS = 8,
    /// There is no NVIDIA driver, or no such card.
    PHOBOS_ERROR_DEVICE_UNAVAILABLE = 9,
    /// The card, or the limit set on it, has too little room.
    PHOBOS_ERROR_OUT_OF_DEVICE_MEMORY = 10,
    /// The host has too little memory, or the process too little address space.
    PHOBOS_ERROR_OUT_OF_HOST_MEMORY = 11,
    /// A kernel does not compile.
    PHOBOS_ERROR_COMPILE = 12,
    /// The device failed while working.
    PHOBOS_ERROR_DEVICE = 13,
    /// A bug in Phobos.
    PHOBOS_ERROR_INTERNAL = 14,
    /// A saved session cannot be written or read, is damaged, or belongs to another model.
    PHOBOS_ERROR_SAVED_SESSION = 15,
    /// A canceller stopped the call.
    PHOBOS_ERROR_CANCELLED = 16,
    /// The call would wait for a model that its own thread has paused.
    PHOBOS_ERROR_PAUSED = 17,
}

/// Why a call failed.
pub struct phobos_error {
    code: phobos_error_code,
    message: Text,
}

impl phobos_error {
    pub(crate) fn new(code: phobos_error_code, message: impl ToString) -> phobos_error {
        phobos_error { code, message: Text::new(message.to_string()) }
    }

    pub(crate) fn invalid(message: impl ToString) -> phobos_error {
        phobos_error::new(PHOBOS_ERROR_INVALID_ARGUMENT, message)
    }
}

impl From<Error> for phobos_error {
    fn from(error: Error) -> phobos_error {
        let code = match &error {
            Error::File(phobos_gguf::Error::Io { cause, .. }) if cause.kind() == ErrorKind::OutOfMemory => {
                PHOBOS_ERROR_OUT_OF_HOST_MEMORY
            }
            Error::File(phobos_gguf::Error::Io { .. }) => PHOBOS_ERROR_IO,
            Error::File(phobos_gguf::Error::Unsupported { .. }) => PHOBOS_ERROR_UNSUPPORTED,
            Error::File(_) => PHOBOS_ERROR_INVALID_MODEL,
            Error::InvalidArgument(_) => PHOBOS_ERROR_INVALID_ARGUMENT,
            Error::Unsupported(_) => PHOBOS_ERROR_UNSUPPORTED,
            Error::Template { .. } => PHOBOS_ERROR_TEMPLATE,
            Error::ContextExceeded { .. } => PHOBOS_ERROR_CONTEXT_EXCEEDED,
            Error::CacheFull { .. } => PHOBOS_ERROR_CACHE_FULL,
            Error::InvalidLogits => PHOBOS_ERROR_INVALID_LOGITS,
            Error::DeviceUnavailable(_) => PHOBOS_ERROR_DEVICE_UNAVAILABLE,
            Error::OutOfDeviceMemory { .. } => PHOBOS_ERROR_OUT_OF_DEVICE_MEMORY,
            Error::OutOfHostMemory { .. } => PHOBOS_ERROR_OUT_OF_HOST_MEMORY,
            Error::KernelCompile(_) => PHOBOS_ERROR_COMPILE,
            Error::Device(_) => PHOBOS_ERROR_DEVICE,
            Error::SavedSession { .. } => PHOBOS_ERROR_SAVED_SESSION,
            Error::Cancelled => PHOBOS_ERROR_CANCELLED,
            Error::Paused => PHOBOS_ERROR_PAUSED,
            _ => PHOBOS_ERROR_INTERNAL,
        };
        phobos_error::new(code, error)
    }
}

/// Runs the body of a call that has no way to return an error, and gives the default instead.
pub(crate) fn or_default<T: Default>(body: impl FnOnce() -> Option<T>) -> T {
    catch_unwind(AssertUnwindSafe(body)).ok().flatten().unwrap_or_default()
}

/// Runs the body of a call, and returns its error or its panic in the form that C takes.
pub(crate) fn attempt(body: impl FnOnce() -> Result<()>) -> Option<Box<phobos_error>> {
    let result = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| {
        let text =
            payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Err(Error::Internal(text.unwrap_or("a panic").into()).into())
    });
    result.err().map(Box::new)
}

/// The kind of the failure.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_error_get_code(error: Option<&phobos_error>) -> phobos_error_code {
    error.map_or(PHOBOS_OK, |error| error.code)
}

/// A message for the user, which names the file and the cause.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_error_message(
    error: Option<&phobos_error>,
    length: Option<&mut MaybeUninit<usize>>,
) -> *const c_char {
    Text::lend(error.map(|error| &error.message), length)
}

#[unsafe(no_mangle)]
pub extern "C" fn phobos_error_free(error: Option<Box<phobos_error>>) {
    drop(error);
}
