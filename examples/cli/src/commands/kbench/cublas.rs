//! The few cuBLAS calls that `kbench` races against. The library is loaded when the command runs.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use libloading::Library;
use phobos_cuda::CudaStream;
use phobos_ir::Scalar;
use phobos_ir::device::Region;

const NAMES: [&str; 3] = match cfg!(windows) {
    true => ["cublas64_13.dll", "cublas64_12.dll", "cublas.dll"],
    false => ["libcublas.so.13", "libcublas.so.12", "libcublas.so"],
};

const NO_TRANSPOSE: c_int = 0;
const COMPUTE_32F: c_int = 68;
const DEFAULT_ALGORITHM: c_int = -1;

type Handle = *mut c_void;
type Saxpy = unsafe extern "C" fn(Handle, c_int, *const f32, u64, c_int, u64, c_int) -> c_int;
#[rustfmt::skip]
type GemmEx = unsafe extern "C" fn(
    Handle, c_int, c_int, c_int, c_int, c_int,
    *const f32, u64, c_int, c_int, u64, c_int, c_int,
    *const f32, u64, c_int, c_int,
    c_int, c_int,
) -> c_int;

/// A handle that queues its work on one stream.
pub struct Cublas<'s> {
    handle: Handle,
    saxpy: Saxpy,
    gemm: GemmEx,
    destroy: unsafe extern "C" fn(Handle) -> c_int,
    _library: Library,
    _stream: &'s CudaStream,
}

impl<'s> Cublas<'s> {
    /// The stream's context must be current on this thread.
    pub fn load(path: Option<&Path>, stream: &'s CudaStream) -> Result<Self> {
        // SAFETY: this loads NVIDIA's library, whose functions have the types that `cublas_api.h` gives them.
        unsafe {
            let library = match path {
                Some(path) => Library::new(path).with_context(|| path.display().to_string())?,
                None => (NAMES.iter().find_map(|&name| Library::new(name).ok())).with_context(|| {
                    format!("{} is not on the library path; give --cublas FILE", NAMES[0])
                })?,
            };
            let create = *library.get::<unsafe extern "C" fn(*mut Handle) -> c_int>("cublasCreate_v2")?;
            let set_stream =
                *library.get::<unsafe extern "C" fn(Handle, *mut c_void) -> c_int>("cublasSetStream_v2")?;
            let (saxpy, gemm) = (*library.get("cublasSaxpy_v2")?, *library.get("cublasGemmEx")?);
            let destroy = *library.get("cublasDestroy_v2")?;
            let mut handle = null_mut();
            check("cublasCreate", create(&mut handle))?;
            let cublas = Self { handle, saxpy, gemm, destroy, _library: library, _stream: stream };
            check("cublasSetStream", set_stream(handle, stream.as_raw()))?;
            Ok(cublas)
        }
    }

    /// `y += a * x`
    pub fn saxpy(&self, a: f32, x: Region, y: Region) -> Result<()> {
        let count = c_int::try_from(x.bytes().min(y.bytes()) / size_of::<f32>())?;
        // SAFETY: both regions hold `count` numbers.
        check("cublasSaxpy", unsafe { (self.saxpy)(self.handle, count, &a, x.address(), 1, y.address(), 1) })
    }

    /// `C = A B` for row-major matrices of f32 or f16, summed in f32.
    pub fn gemm(&self, [m, n, k]: [usize; 3], matrices: [(Region, Scalar); 3]) -> Result<()> {
        for ((region, element), count) in matrices.into_iter().zip([m * k, k * n, m * n]) {
            ensure!(
                region.bytes() >= count * element.bytes() as usize,
                "a matrix is too small for its shape"
            );
        }
        let data_type = |element| if element == Scalar::F16 { 2 } else { 0 };
        let [(a, a_type), (b, b_type), (c, c_type)] =
            matrices.map(|(region, element)| (region.address(), data_type(element)));
        let (m, n, k) = (c_int::try_from(m)?, c_int::try_from(n)?, c_int::try_from(k)?);
        // cuBLAS is column-major, so it is asked for the transpose of C.
        #[rustfmt::skip]
        // SAFETY: the sizes of the matrices are checked above.
        let status = unsafe {
            (self.gemm)(
                self.handle, NO_TRANSPOSE, NO_TRANSPOSE, n, m, k,
                &1.0, b, b_type, n, a, a_type, k,
                &0.0, c, c_type, n,
                COMPUTE_32F, DEFAULT_ALGORITHM,
            )
        };
        check("cublasGemmEx", status)
    }
}

impl Drop for Cublas<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is alive, and the library still loaded.
        unsafe { (self.destroy)(self.handle) };
    }
}

fn check(call: &str, status: c_int) -> Result<()> {
    ensure!(status == 0, "{call} failed with status {status}");
    Ok(())
}
