//! From a request to code, by way of the cache.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;

use phobos_ir::device::{Code, DeviceInfo};
use phobos_ir::ir::Kernel;
use phobos_ir::{Chip, CompileError, Request, env};

use crate::cache::{Cache, Key, write_atomically};
use crate::{WORKER_STACK_BYTES, mlir};

#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The kernel's source is at fault.
    #[error(transparent)]
    Source(#[from] CompileError),
    #[error(
        "kernel `{kernel}` is not in the cache for {chip}, and this build cannot compile it: \
         phobos-codegen was built without its `mlir` feature"
    )]
    #[non_exhaustive]
    NotCached { kernel: String, chip: Chip },
    /// The compiler is at fault, or ran out of resources.
    #[error("internal compiler error: {0}")]
    Internal(String),
}

type Result<T> = std::result::Result<T, Error>;

/// A form in which [`Compiler::emit`] shows a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Emit {
    /// Final thread IR.
    Ir,
    Mlir,
    Ptx,
    /// The launch contract, as JSON.
    Contract,
}

/// Compiles kernels, on any number of threads at once. Clones share the cache.
#[derive(Clone, Debug)]
pub struct Compiler {
    cache: Arc<Cache>,
}

impl Default for Compiler {
    fn default() -> Self {
        Self::new()
    }
}

impl Compiler {
    /// Caches in `PHOBOS_KERNEL_CACHE_DIR`. If that is unset, it reads `kernel-cache` beside the program,
    /// and reads and writes `~/.phobos/kernel-cache`.
    pub fn new() -> Self {
        Self { cache: Arc::new(Cache::from_environment()) }
    }

    /// Caches in this folder alone. An empty path turns caching off.
    #[must_use]
    pub fn cache_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.cache = Arc::new(Cache::at(folder.into()));
        self
    }

    /// The kernel as [`Code::Ptx`].
    pub fn compile(&self, request: &Request, chip: Chip) -> Result<Code> {
        let program = request.load()?;
        let key = Key::new(&program.identity(), chip);
        // An entry has no IR to dump.
        let dump_dir =
            env::DUMP_DIR.path().filter(|folder| cfg!(feature = "mlir") && !folder.as_os_str().is_empty());
        if dump_dir.is_none()
            && let Some(code) = self.cache.find(&key)
        {
            return Ok(code);
        }
        let kernel = program.lower(chip)?;
        let dump = |extension: &str, text: &dyn ToString| {
            if let Some(folder) = &dump_dir {
                let name = format!(
                    "{}-{}.{chip}.{extension}",
                    mlir::entry_name(&kernel.contract.name),
                    &key.hash[..8]
                );
                write_dump(&folder.join(name), &text.to_string());
            }
        };
        dump("ir", &kernel);
        let module = to_mlir(&kernel)?;
        dump("mlir", &module);
        let text = to_ptx(module, &kernel)?;
        dump("ptx", &text);
        log::debug!("compiled kernel `{}` for {chip}", kernel.contract.name);
        self.cache.store(&key, &kernel.contract, &text);
        Ok(Code::Ptx { text, contract: kernel.contract })
    }

    /// The kernel in the form that this device loads: PTX for a card, and IR for the simulator.
    pub fn compile_for(&self, request: &Request, device: &DeviceInfo) -> Result<Code> {
        match device.simulated {
            true => Ok(Code::Ir(Arc::new(request.lower(device.chip)?))),
            false => self.compile(request, device.chip),
        }
    }

    /// [`Compiler::compile_for`] for each request, on all cores. The results are in the requests' order.
    ///
    /// `progress` is called on this thread, with the number of kernels that are done and their total.
    pub fn compile_all(
        &self,
        requests: &[Request],
        device: &DeviceInfo,
        mut progress: impl FnMut(usize, usize),
    ) -> Result<Vec<Code>> {
        let next = &AtomicUsize::new(0);
        let (sender, receiver) = mpsc::channel();
        let work = move || {
            loop {
                let index = next.fetch_add(1, Ordering::Relaxed);
                let Some(request) = requests.get(index) else { return };
                // After a failure nobody listens, which stops the other workers.
                if sender.send((index, self.compile_for(request, device))).is_err() {
                    return;
                }
            }
        };
        thread::scope(|scope| {
            let cores = thread::available_parallelism().map_or(1, usize::from);
            for work in std::iter::repeat_n(work, cores.min(requests.len())) {
                let worker = thread::Builder::new().stack_size(WORKER_STACK_BYTES).spawn_scoped(scope, work);
                worker.map_err(|error| Error::Internal(format!("cannot start a thread: {error}")))?;
            }
            let mut done = Vec::with_capacity(requests.len());
            for (index, code) in receiver {
                done.push((index, code?));
                progress(done.len(), requests.len());
            }
            done.sort_by_key(|&(index, _)| index);
            Ok(done.into_iter().map(|(_, code)| code).collect())
        })
    }

    /// The kernel as text. Only [`Emit::Ptx`] needs the `mlir` feature or the cache.
    pub fn emit(&self, request: &Request, chip: Chip, form: Emit) -> Result<String> {
        match form {
            Emit::Ir => Ok(request.lower(chip)?.to_string()),
            Emit::Mlir => to_mlir(&request.lower(chip)?),
            Emit::Ptx => match self.compile(request, chip)? {
                Code::Ptx { text, .. } => Ok(text),
                _ => Err(Error::Internal("the compiler gave no PTX".to_owned())),
            },
            Emit::Contract => serde_json::to_string_pretty(&request.lower(chip)?.contract)
                .map(|json| json + "\n")
                .map_err(|error| Error::Internal(error.to_string())),
        }
    }
}

/// PTX for final thread IR that was built by other means than a [`Request`].
#[doc(hidden)]
pub fn compile_ir(kernel: &Kernel) -> Result<Code> {
    Ok(Code::Ptx { text: to_ptx(to_mlir(kernel)?, kernel)?, contract: kernel.contract.clone() })
}

fn to_mlir(kernel: &Kernel) -> Result<String> {
    Ok(mlir::print(kernel).map_err(|diagnostic| kernel.sources.render(&diagnostic))?)
}

#[cfg(feature = "mlir")]
fn to_ptx(module: String, kernel: &Kernel) -> Result<String> {
    let (name, chip) = (&kernel.contract.name, kernel.contract.chip);
    crate::llvm::to_ptx(module, chip)
        .map_err(|cause| Error::Internal(format!("kernel `{name}` for {chip}: {cause}")))
}

#[cfg(not(feature = "mlir"))]
fn to_ptx(_module: String, kernel: &Kernel) -> Result<String> {
    Err(Error::NotCached { kernel: kernel.contract.name.clone(), chip: kernel.contract.chip })
}

fn write_dump(path: &Path, text: &str) {
    if let Err(error) = write_atomically(path, text) {
        log::warn!("cannot write {}: {error}", path.display());
    }
}
