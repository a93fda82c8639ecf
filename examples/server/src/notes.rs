//! Lines for the operator. Unlike `eprintln!`, nothing here panics when standard error is closed.

use std::io::{self, Write};
use std::sync::mpsc::Sender;
use std::sync::{Mutex, PoisonError};

macro_rules! note {
    ($($argument:tt)*) => { $crate::notes::write_note(format_args!($($argument)*)) };
}

static DIVERSION: Mutex<Option<Sender<String>>> = Mutex::new(None);

/// Sends notes to the dashboard, or with `None` to standard error again.
pub fn divert(to: Option<Sender<String>>) {
    *DIVERSION.lock().unwrap_or_else(PoisonError::into_inner) = to;
}

/// Writes a line to standard error, or to the dashboard while that has the screen. A program's logger should write
/// through this, or it would draw over the dashboard.
pub fn write_note(line: std::fmt::Arguments<'_>) {
    // There is nowhere left to report that either failed.
    match &*DIVERSION.lock().unwrap_or_else(PoisonError::into_inner) {
        Some(diversion) => _ = diversion.send(line.to_string()),
        None => _ = writeln!(io::stderr(), "{line}"),
    }
}
