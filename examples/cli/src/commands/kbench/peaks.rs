//! What a card can do at best.

use anyhow::Result;
use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUdevice_attribute::*;

/// The part of a card that limits a kernel.
#[derive(Clone, Copy, PartialEq)]
pub enum Limit {
    Memory,
    Cores,
    TensorCores,
}

/// Bytes or operations a second, at the clocks that the driver reports. `None` for an unknown chip.
pub fn peak(card: &CudaContext, limit: Limit) -> Result<Option<f64>> {
    let number = |attribute| card.attribute(attribute).map(f64::from);
    if limit == Limit::Memory {
        let transfers = 2e3 * number(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
        return Ok(Some(transfers * number(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)? / 8.0));
    }
    // A GeForce sums f16 products in f32 at half the rate of its chip.
    let consumer = if card.name()?.contains("GeForce") { 512.0 } else { 1024.0 };
    // Operations in each clock of an SM: in f32, and in dense f16 with f32 sums.
    let (cores, tensor_cores) = match card.compute_capability()? {
        (7, 5) => (128.0, consumer),
        (8, 0) => (128.0, 2048.0),
        (8, 6 | 9) | (12, 0) => (256.0, consumer),
        (9, 0) => (256.0, 4096.0),
        _ => return Ok(None),
    };
    let clocks =
        1e3 * number(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)? * number(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    Ok(Some(clocks * if limit == Limit::Cores { cores } else { tensor_cores }))
}
