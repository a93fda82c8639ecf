//! Windows's budget for this process's use of a card. Past it, memory is paged to the host's and everything stalls.

use windows::Win32::Foundation::LUID;
use windows::Win32::Graphics::Dxgi::{
    CreateDXGIFactory1, DXGI_MEMORY_SEGMENT_GROUP_LOCAL, DXGI_QUERY_VIDEO_MEMORY_INFO, IDXGIAdapter3,
    IDXGIFactory4,
};

#[derive(Clone, Debug)]
pub(crate) struct Budget(IDXGIAdapter3);

impl Budget {
    pub fn of(luid: i64) -> Option<Budget> {
        let luid = LUID { LowPart: luid as u32, HighPart: (luid >> 32) as i32 };
        // SAFETY: neither call takes a pointer of ours, and DXGI needs no COM apartment.
        let adapter =
            unsafe { CreateDXGIFactory1::<IDXGIFactory4>().and_then(|all| all.EnumAdapterByLuid(luid)) };
        adapter.inspect_err(|error| log::debug!("DXGI has no budget for the card: {error}")).ok().map(Budget)
    }

    /// In bytes. It falls when other programs take memory.
    pub fn left(&self) -> Option<usize> {
        let mut memory = DXGI_QUERY_VIDEO_MEMORY_INFO::default();
        // SAFETY: DXGI fills that structure.
        unsafe { self.0.QueryVideoMemoryInfo(0, DXGI_MEMORY_SEGMENT_GROUP_LOCAL, &mut memory) }.ok()?;
        Some(memory.Budget.saturating_sub(memory.CurrentUsage) as usize)
    }
}
