//! Running out of memory as an error. Rust aborts when an ordinary allocation fails.

use std::io;
use std::path::Path;

use crate::{Error, Result};

/// Left for the small allocations that follow, an error's message among them.
const MARGIN: usize = 4 << 20;

/// Fails unless `bytes` can be allocated now. It goes before work that makes many small allocations, or makes
/// them inside another library.
pub(crate) fn check_available(path: &Path, bytes: usize) -> Result<()> {
    let mut probe = Vec::<u8>::new();
    let reserved = probe.try_reserve_exact(bytes.saturating_add(MARGIN));
    // The optimiser would drop an allocation that nothing uses.
    drop(std::hint::black_box(probe));
    reserved.map_err(|_| out_of_memory(path, bytes))
}

pub(crate) fn out_of_memory(path: &Path, bytes: usize) -> Error {
    let cause = format!("out of memory: {bytes} more bytes are needed");
    Error::io(path, io::Error::new(io::ErrorKind::OutOfMemory, cause))
}
