//! Encodes a launch's tensor maps.

use std::ptr::without_provenance_mut;

use cudarc::driver::sys::CUtensorMapDataType::*;
use cudarc::driver::sys::CUtensorMapSwizzle::*;
use cudarc::driver::sys::{self, CUtensorMap};
use phobos_ir::device::Result;
use phobos_ir::{Contract, TensorMap};

use crate::driver::Context;

/// `words` are the launch's. An optional map that its tensor does not suit is left blank.
pub(crate) fn encode(
    context: &Context,
    contract: &Contract,
    map: &TensorMap,
    words: &[u64],
) -> Result<CUtensorMap> {
    let mut encoded = CUtensorMap { opaque: [0; 16] };
    let extents = &words[contract.parameters.len()..];
    if map.obstacle(contract, extents).is_some() {
        return Ok(encoded);
    }
    let element = contract.parameters[map.tensor].element.bytes();
    // Boxes are only moved, so the elements' size is all that matters.
    let data_type = match element {
        1 => CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2 => CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4 => CU_TENSOR_MAP_DATA_TYPE_UINT32,
        _ => CU_TENSOR_MAP_DATA_TYPE_UINT64,
    };
    let swizzle = match map.row_bytes(contract) {
        _ if !map.swizzled => CU_TENSOR_MAP_SWIZZLE_NONE,
        32 => CU_TENSOR_MAP_SWIZZLE_32B,
        64 => CU_TENSOR_MAP_SWIZZLE_64B,
        _ => CU_TENSOR_MAP_SWIZZLE_128B,
    };
    // The driver counts axes from the innermost, and takes the strides of all but that one.
    let (lengths, dims): (Vec<u32>, Vec<u64>) =
        map.lengths.iter().copied().zip(map.shape(contract, extents)).rev().unzip();
    let stride =
        |axis: usize| dims[..=axis].iter().fold(element.into(), |bytes: u64, &n| bytes.saturating_mul(n));
    let (strides, steps) = ((0..dims.len()).map(stride).collect::<Vec<_>>(), vec![1; dims.len()]);
    // SAFETY: each array has an item for every axis, and the driver only records the address.
    context.call("describe a tensor to the card", || unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut encoded,
            data_type,
            dims.len() as u32,
            without_provenance_mut(words[map.tensor] as usize),
            dims.as_ptr(),
            strides.as_ptr(),
            lengths.as_ptr(),
            steps.as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    })?;
    Ok(encoded)
}
