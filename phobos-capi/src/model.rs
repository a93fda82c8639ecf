use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicPtr, Ordering};

use phobos_nn::{Format, LoadOptions, Model, Progress, Stage};

use crate::boundary::{Text, create, file_path, free, required, update, utf8};
use crate::error::{attempt, phobos_error};

/// Settings for phobos_model_load, which checks their ranges.
#[derive(Default)]
pub struct phobos_load_options(LoadOptions);

/// A model, ready on its device.
pub struct phobos_model {
    pub(crate) model: Model,
    name: Text,
    device: Text,
    fallback_reason: Option<Text>,
}

/// A part of loading that takes time. Later versions may add stages.
#[repr(C)]
pub enum phobos_stage {
    /// Counted in bytes.
    PHOBOS_STAGE_LOADING_WEIGHTS = 0,
    /// Counted in bytes.
    PHOBOS_STAGE_QUANTIZING = 1,
    /// Counted in kernels.
    PHOBOS_STAGE_COMPILING_KERNELS = 2,
}

/// Told how far a stage has come. It must not throw or jump out.
pub type phobos_progress_callback =
    Option<unsafe extern "C" fn(user: *mut c_void, stage: phobos_stage, done: u64, total: u64)>;

/// The defaults, which each setter names.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_load_options_new() -> Box<phobos_load_options> {
    Box::default()
}

#[unsafe(no_mangle)]
pub extern "C" fn phobos_load_options_free(options: Option<Box<phobos_load_options>>) {
    drop(options);
}

/// Where the model runs: "cpu", "cuda", "cuda:N", "sim:CHIP" for the simulator, or the default, "auto",
/// which takes the first card if it is usable and otherwise the CPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_load_options_set_device(
    options: Option<&mut phobos_load_options>,
    device: *const c_char,
    length: usize,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        // SAFETY: the header's rule for text.
        let device = unsafe { utf8(device, length, "device") }?.parse()?;
        update(Some(required(options, "options")?), |options| phobos_load_options(options.0.device(device)));
        Ok(())
    })
}

/// Quantises the model's F32, F16 and BF16 matrices while loading. "Q8_0" is supported.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_load_options_set_quantize(
    options: Option<&mut phobos_load_options>,
    format: *const c_char,
    length: usize,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        // SAFETY: the header's rule for text.
        let format: Format =
            unsafe { utf8(format, length, "format") }?.parse().map_err(phobos_error::invalid)?;
        update(Some(required(options, "options")?), |options| {
            phobos_load_options(options.0.quantize(format))
        });
        Ok(())
    })
}

/// The threads of the CPU backend, up to 1,024. The default is one per physical core.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_load_options_set_threads(options: Option<&mut phobos_load_options>, threads: usize) {
    update(options, |options| phobos_load_options(options.0.threads(threads)));
}

/// The most tokens in one session. The default is the model's trained context, capped at 8,192.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_load_options_set_context(options: Option<&mut phobos_load_options>, tokens: usize) {
    update(options, |options| phobos_load_options(options.0.context(tokens)));
}

/// How many full contexts the KV cache holds, up to 4,096. The default is 1. Any number of sessions may
/// share the cache, each taking what its tokens need.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_load_options_set_sequences(
    options: Option<&mut phobos_load_options>,
    sequences: usize,
) {
    update(options, |options| phobos_load_options(options.0.sequences(sequences)));
}

/// The most bytes to allocate on the card, apart from the driver's context. The default is what is free.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_load_options_set_vram_limit(options: Option<&mut phobos_load_options>, bytes: u64) {
    update(options, |options| phobos_load_options(options.0.vram_limit(bytes)));
}

/// Has phobos_model_load call `callback` with `user`, on the thread that loads. NULL turns that off.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_load_options_set_progress(
    options: Option<&mut phobos_load_options>,
    callback: phobos_progress_callback,
    user: *mut c_void,
) {
    // Atomic only so that the closure may move between threads, as the options may.
    let user = AtomicPtr::new(user);
    let report = move |progress: Progress| {
        let stage = match progress.stage {
            Stage::Quantizing => phobos_stage::PHOBOS_STAGE_QUANTIZING,
            Stage::CompilingKernels => phobos_stage::PHOBOS_STAGE_COMPILING_KERNELS,
            _ => phobos_stage::PHOBOS_STAGE_LOADING_WEIGHTS,
        };
        if let Some(callback) = callback {
            // SAFETY: the caller gave this function and its argument for just this call.
            unsafe { callback(user.load(Ordering::Relaxed), stage, progress.done, progress.total) }
        }
    };
    update(options, |options| phobos_load_options(options.0.progress(report)));
}

/// Loads a GGUF file, any shard of a split one, or a Hugging Face folder. On Unix, `path` need not be
/// UTF-8. The files are mapped, so they must not be changed in place while the model is alive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_model_load(
    path: *const c_char,
    length: usize,
    options: Option<&phobos_load_options>,
    model: Option<&mut MaybeUninit<*mut phobos_model>>,
) -> Option<Box<phobos_error>> {
    create(model, "model", || {
        // SAFETY: the header's rule for text.
        let path = unsafe { file_path(path, length) }?;
        let model = Model::load_with(path, options.map_or(&LoadOptions::new(), |options| &options.0))?;
        Ok(phobos_model {
            name: Text::new(&model.info().name),
            device: Text::new(&model.device().description),
            fallback_reason: model.device().fallback_reason.as_ref().map(Text::new),
            model,
        })
    })
}

/// Its memory and threads are released once its sessions are freed too.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_model_free(model: Option<Box<phobos_model>>) {
    free(model);
}

/// The name in the model's metadata, or else its file's.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_model_name(
    model: Option<&phobos_model>,
    length: Option<&mut MaybeUninit<usize>>,
) -> *const c_char {
    Text::lend(model.map(|model| &model.name), length)
}

/// The name of the device that the model runs on, for a person.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_model_device(
    model: Option<&phobos_model>,
    length: Option<&mut MaybeUninit<usize>>,
) -> *const c_char {
    Text::lend(model.map(|model| &model.device), length)
}

/// Why "auto" passed over the GPU, or NULL if it did not.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_model_fallback_reason(
    model: Option<&phobos_model>,
    length: Option<&mut MaybeUninit<usize>>,
) -> *const c_char {
    Text::lend(model.and_then(|model| model.fallback_reason.as_ref()), length)
}

/// The most tokens in one session.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_model_context(model: Option<&phobos_model>) -> usize {
    model.map_or(0, |model| model.model.info().context)
}

/// The bytes that the model holds on its device, apart from the driver's own.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_model_memory(model: Option<&phobos_model>) -> u64 {
    let mut bytes = 0;
    attempt(|| {
        bytes = required(model, "model")?.model.memory().total();
        Ok(())
    });
    bytes
}
