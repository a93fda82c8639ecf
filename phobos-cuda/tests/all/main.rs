//! Tests that need compiled kernels are in phobos-codegen.

mod arena;
mod staging;

use phobos_cuda::Cuda;
use phobos_ir::device::DeviceError;

#[test]
fn a_card_that_is_not_there_is_an_error_that_says_why() {
    let error = Cuda::new(Cuda::count().unwrap_or(0)).unwrap_err();
    assert!(matches!(&error, DeviceError::Unavailable(cause) if cause.contains("NVIDIA")), "{error}");
}
