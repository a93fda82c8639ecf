//! The host's memory: how much of it there is, and taking it in ways that can fail.
//!
//! Rust aborts when an ordinary allocation fails. So large ones are fallible, and under a limit on the process's
//! address space they leave a margin for the many small ones that are not.

use std::thread::{self, JoinHandle};

use crate::{Error, Result};

const MARGIN_BYTES: u64 = 16 << 20;
/// From this size on glibc maps a block and unmaps it again, so a trial leaves the allocator as it was.
const TRIAL_BYTES: u64 = 32 << 20;

/// Fails with [`Error::OutOfHostMemory`] unless the process can allocate `bytes` now, and keep a margin. It is
/// for work whose own allocations cannot fail, such as a copy of the caller's text. `purpose` goes in the message.
pub fn require_host_memory(bytes: u64, purpose: &'static str) -> Result<()> {
    require_margin(bytes, purpose)?;
    let mut trial = Vec::<u8>::new();
    if bytes >= TRIAL_BYTES && trial.try_reserve_exact(bytes as usize).is_err() {
        return Err(Error::OutOfHostMemory { needed: bytes, purpose });
    }
    // An allocation that nothing uses may be optimised away, and so succeed.
    std::hint::black_box(trial);
    Ok(())
}

/// For memory that is taken fallibly, or in many parts.
pub(crate) fn require_margin(bytes: u64, purpose: &'static str) -> Result<()> {
    let needed = bytes.saturating_add(MARGIN_BYTES);
    match spare_address_space() {
        Some(spare) if spare < needed => Err(Error::OutOfHostMemory { needed, purpose }),
        _ => Ok(()),
    }
}

/// Starts a thread of the library's, with a stack of the usual size.
pub(crate) fn spawn(name: String, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    const STACK_BYTES: usize = 2 << 20;
    require_margin(STACK_BYTES as u64, "a thread's stack")?;
    let thread = thread::Builder::new().name(name).stack_size(STACK_BYTES).spawn(work);
    thread.map_err(|error| Error::Device(format!("cannot start a thread: {error}")))
}

/// [`Vec::reserve`], as an error instead of an abort.
pub(crate) fn reserve<T>(items: &mut Vec<T>, additional: usize, purpose: &'static str) -> Result<()> {
    if items.capacity() - items.len() >= additional {
        return Ok(());
    }
    let needed = (items.len().saturating_add(additional) as u64).saturating_mul(size_of::<T>() as u64);
    require_margin(needed, purpose)?;
    items.try_reserve_exact(additional).map_err(|_| Error::OutOfHostMemory { needed, purpose })
}

/// A copy of the parts of a page or a state, end to end, likewise.
pub(crate) fn concat(parts: &[impl AsRef<[u8]>]) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reserve(&mut bytes, parts.iter().map(|part| part.as_ref().len()).sum(), "a copy of the cache")?;
    parts.iter().for_each(|part| bytes.extend_from_slice(part.as_ref()));
    Ok(bytes)
}

/// [`Vec::resize`] with zeros, likewise.
pub(crate) fn resize<T: bytemuck::Zeroable + Clone>(
    items: &mut Vec<T>,
    length: usize,
    purpose: &'static str,
) -> Result<()> {
    reserve(items, length.saturating_sub(items.len()), purpose)?;
    items.resize(length, T::zeroed());
    Ok(())
}

/// The bytes that the system could give without paging or killing a process, if it tells.
#[cfg(not(windows))]
pub(crate) fn available_bytes() -> Option<u64> {
    let limit = number_in("/sys/fs/cgroup/memory.max", "");
    let in_use = number_in("/sys/fs/cgroup/memory.stat", "anon ").unwrap_or(0);
    let in_container = limit.map_or(u64::MAX, |limit| limit.saturating_sub(in_use));
    Some((number_in("/proc/meminfo", "MemAvailable:")? << 10).min(in_container))
}

#[cfg(windows)]
pub(crate) fn available_bytes() -> Option<u64> {
    use windows::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: Windows fills that structure.
    unsafe { GlobalMemoryStatusEx(&mut status) }.ok()?;
    Some(status.ullAvailPhys.min(status.ullAvailPageFile))
}

/// The bytes that the process may still map under `ulimit -v` and `ulimit -d`, if it has either.
#[cfg(target_os = "linux")]
pub(crate) fn spare_address_space() -> Option<u64> {
    let spare = |(resource, used): (_, &str)| {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: the system fills that structure.
        unsafe { libc::getrlimit(resource, &mut limit) };
        let limit = Some(limit.rlim_cur).filter(|&limit| limit != libc::RLIM_INFINITY)?;
        Some(limit.saturating_sub(number_in("/proc/self/status", used)? << 10))
    };
    [(libc::RLIMIT_AS, "VmSize:"), (libc::RLIMIT_DATA, "VmData:")].into_iter().filter_map(spare).min()
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn spare_address_space() -> Option<u64> {
    None
}

/// The number after `label`, on the line of one of Linux's status files that starts with it.
#[cfg(not(windows))]
fn number_in(path: &str, label: &str) -> Option<u64> {
    let text = std::fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}
