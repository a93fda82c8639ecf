//! The host's memory: how much of it there is to take.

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
pub(crate) fn spare_address_space() -> Option<u64> {
    let spare = |(limit, used): (&str, &str)| {
        let limit = number_in("/proc/self/limits", limit)?;
        Some(limit.saturating_sub(number_in("/proc/self/status", used)? << 10))
    };
    [("Max address space", "VmSize:"), ("Max data size", "VmData:")].into_iter().filter_map(spare).min()
}

/// The number after `label`, on the line of one of Linux's status files that starts with it.
fn number_in(path: &str, label: &str) -> Option<u64> {
    let text = std::fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}
