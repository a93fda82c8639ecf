//! Values on their way between C and Rust.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::path::Path;
use std::ptr;

use crate::error::{Result, attempt, phobos_error};

const LONG_TEXT_BYTES: usize = 4096;

/// Text lent to C. It ends in a NUL, and may hold others.
pub(crate) struct Text(String);

impl Text {
    pub fn new(text: impl Into<String>) -> Text {
        Text(text.into() + "\0")
    }

    /// Gives `text` to the caller, or NULL and a length of 0 for none.
    pub fn lend(text: Option<&Text>, length: Option<&mut MaybeUninit<usize>>) -> *const c_char {
        put(length, text.map_or(0, |text| text.0.len() - 1));
        text.map_or(ptr::null(), |text| text.0.as_ptr().cast())
    }
}

/// Writes a result, if the caller wants it.
pub(crate) fn put<T>(place: Option<&mut MaybeUninit<T>>, value: T) {
    if let Some(place) = place {
        place.write(value);
    }
}

pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| phobos_error::invalid(format!("`{name}` is NULL")))
}

/// Hands the caller the handle that `make` returns, or NULL and its error.
pub(crate) fn create<T>(
    place: Option<&mut MaybeUninit<*mut T>>,
    name: &str,
    make: impl FnOnce() -> Result<T>,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        let place = required(place, name)?.write(ptr::null_mut());
        *place = Box::into_raw(Box::new(make()?));
        Ok(())
    })
}

/// Frees a handle whose parts do work when dropped.
pub(crate) fn free<T>(handle: Option<Box<T>>) {
    attempt(|| {
        drop(handle);
        Ok(())
    });
}

/// Applies a setter that takes its options by value.
pub(crate) fn update<T: Default>(options: Option<&mut T>, set: impl FnOnce(T) -> T) {
    if let Some(options) = options {
        *options = set(std::mem::take(options));
    }
}

/// # Safety
/// Unless NULL, `start` points to `length` bytes that stay unchanged for `'a`.
pub(crate) unsafe fn bytes<'a>(start: *const c_char, length: usize, name: &str) -> Result<&'a [u8]> {
    // SAFETY: the caller's promise.
    unsafe { array(start.cast(), length, name) }
}

/// # Safety
/// Unless NULL, `start` points to `length` items that stay unchanged for `'a`.
pub(crate) unsafe fn array<'a, T>(start: *const T, length: usize, name: &str) -> Result<&'a [T]> {
    if length == 0 {
        return Ok(&[]);
    }
    let start = required(ptr::NonNull::new(start.cast_mut()), name)?;
    if std::alloc::Layout::array::<T>(length).is_err() {
        return Err(phobos_error::invalid(format!("the length of `{name}` is negative or too large")));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(start.as_ptr(), length) })
}

/// Gives the caller as many of `items` as it has room for, and the number of them all.
///
/// # Safety
/// Unless NULL, `start` points to room for `capacity` items.
pub(crate) unsafe fn fill<T: Copy>(
    items: &[T],
    start: *mut T,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) {
    if !start.is_null() {
        // SAFETY: the caller's promise.
        unsafe { ptr::copy_nonoverlapping(items.as_ptr(), start, items.len().min(capacity)) };
    }
    put(count, items.len());
}

/// # Safety
/// Unless NULL, `start` points to `length` bytes that nothing else uses for `'a`.
pub(crate) unsafe fn bytes_mut<'a>(start: *mut c_char, length: usize, name: &str) -> Result<&'a mut [u8]> {
    // SAFETY: the caller's promise, with the pointer and the length checked as for reading.
    unsafe {
        Ok(match bytes(start, length, name)?.len() {
            0 => &mut [],
            length => std::slice::from_raw_parts_mut(start.cast(), length),
        })
    }
}

/// Most callers copy the text, so long text is refused unless there is room for that.
///
/// # Safety
/// As for [`bytes`].
pub(crate) unsafe fn utf8<'a>(start: *const c_char, length: usize, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    let bytes = unsafe { bytes(start, length, name) }?;
    if length > LONG_TEXT_BYTES {
        phobos_nn::require_host_memory(length as u64, "a copy of the text")?;
    }
    str::from_utf8(bytes).map_err(|error| phobos_error::invalid(format!("`{name}` is not UTF-8: {error}")))
}

/// On Unix a path is any bytes.
///
/// # Safety
/// As for [`bytes`].
pub(crate) unsafe fn file_path<'a>(start: *const c_char, length: usize) -> Result<&'a Path> {
    #[cfg(unix)]
    // SAFETY: the caller's promise.
    let name = <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(unsafe {
        bytes(start, length, "path")
    }?);
    #[cfg(not(unix))]
    // SAFETY: the caller's promise.
    let name = unsafe { utf8(start, length, "path") }?;
    Ok(Path::new(name))
}
