//! The library's log, for the host's.
//!
//! The shared library has a copy of the `log` crate to itself, so the logger here is no one else's. Even so it
//! is installed only when it is asked for.

use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use log::{Level, LevelFilter, Log, Metadata, Record};

use self::phobos_log_level::*;
use crate::boundary::Text;
use crate::error::{attempt, phobos_error, phobos_error_code};

/// How much a line of the log matters.
#[repr(C)]
pub enum phobos_log_level {
    PHOBOS_LOG_ERROR = 1,
    /// Something was passed over or ignored, and the call went on.
    PHOBOS_LOG_WARNING = 2,
    /// What was chosen, and why.
    PHOBOS_LOG_INFO = 3,
    PHOBOS_LOG_DEBUG = 4,
}

/// Given a line of the log, which lasts until it returns. It is called on any thread, but never on two at
/// once. It must not call the library, throw or jump out.
pub type phobos_log_callback = Option<
    unsafe extern "C" fn(user: *mut c_void, level: phobos_log_level, text: *const c_char, length: usize),
>;

/// The pointer is atomic only so that it may be shared.
struct Logger(Mutex<(phobos_log_callback, AtomicPtr<c_void>)>);

static LOGGER: Logger = Logger(Mutex::new((None, AtomicPtr::new(std::ptr::null_mut()))));

impl Log for Logger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let level = match record.level() {
            Level::Error => PHOBOS_LOG_ERROR,
            Level::Warn => PHOBOS_LOG_WARNING,
            Level::Info => PHOBOS_LOG_INFO,
            Level::Debug | Level::Trace => PHOBOS_LOG_DEBUG,
        };
        let line = record.args().to_string();
        let (length, line) = (line.len(), Text::new(line));
        if let (Some(callback), user) = &*self.0.lock().unwrap_or_else(PoisonError::into_inner) {
            // SAFETY: the caller gave this function and its argument for just this call.
            unsafe { callback(user.load(Ordering::Relaxed), level, Text::lend(Some(&line), None), length) }
        }
    }

    fn flush(&self) {}
}

/// Sends the library's log to `callback` with `user`, down to `level`, a phobos_log_level. NULL, the default,
/// discards it. Once this returns, the earlier callback is not running and is never called again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_set_log_callback(
    callback: phobos_log_callback,
    user: *mut c_void,
    level: u32,
) -> Option<Box<phobos_error>> {
    static IS_INSTALLED: OnceLock<bool> = OnceLock::new();
    attempt(|| {
        let levels = [LevelFilter::Error, LevelFilter::Warn, LevelFilter::Info, LevelFilter::Debug];
        let known = (1..).zip(levels).find_map(|(code, known)| (code == level).then_some(known));
        let filter = if callback.is_some() { known } else { Some(LevelFilter::Off) };
        let filter =
            filter.ok_or_else(|| phobos_error::invalid(format!("{level} is not a phobos_log_level")))?;
        if !IS_INSTALLED.get_or_init(|| log::set_logger(&LOGGER).is_ok()) {
            let cause = "the log already goes to the Rust logger of the program that Phobos is linked into";
            return Err(phobos_error::new(phobos_error_code::PHOBOS_ERROR_UNSUPPORTED, cause));
        }
        let mut target = LOGGER.0.lock().unwrap_or_else(PoisonError::into_inner);
        *target = (callback, AtomicPtr::new(user));
        log::set_max_level(filter);
        Ok(())
    })
}
