//! A model that is larger than its share of the card, and a share that changes.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use crate::boundary::{put, required, update};
use crate::error::{attempt, or_default, phobos_error};
use crate::model::{phobos_load_options, phobos_model};

/// With 0, a model that does not fit the card is refused. By default its experts stay in the host's memory, and
/// if that is not enough its last layers run on the CPU.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_load_options_set_offload(options: Option<&mut phobos_load_options>, allowed: c_int) {
    update(options, |options| phobos_load_options(options.0.offload(allowed != 0)));
}

/// Runs exactly so many of the last layers on the CPU, with the head if there are any. At least one layer is on
/// the card. By default there are as few as let the rest fit.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_load_options_set_cpu_layers(
    options: Option<&mut phobos_load_options>,
    layers: usize,
) {
    update(options, |options| phobos_load_options(options.0.cpu_layers(layers)));
}

/// Keeps a model's experts in the host's memory even if they would fit the card, with a cache there of at most
/// this size. Only such a model can give memory back while it runs. By default the cache is for models that do
/// not fit, and takes what is free.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_load_options_set_expert_cache(
    options: Option<&mut phobos_load_options>,
    bytes: u64,
) {
    update(options, |options| phobos_load_options(options.0.expert_cache(bytes)));
}

/// The CPU and the GPU round differently, so as experts move between them one seed may give different text.
/// With 1, the same calls give the same bits in any cache of the same size, at a lower rate. The cache then
/// holds the same experts throughout, and does not yield to other programs.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_load_options_set_fixed_placement(
    options: Option<&mut phobos_load_options>,
    enabled: c_int,
) {
    update(options, |options| phobos_load_options(options.0.fixed_placement(enabled != 0)));
}

/// Replaces the VRAM limit, at any time and from any thread. When this returns, which is after the present pass,
/// the cache of experts has shrunk or grown to suit. UINT64_MAX lifts the limit.
///
/// Nothing else can shrink, short of phobos_model_pause. If the rest needs more than `bytes`, the cache is
/// emptied, the model goes on working, and the error is PHOBOS_ERROR_OUT_OF_DEVICE_MEMORY.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_model_set_vram_budget(
    model: Option<&phobos_model>,
    bytes: u64,
) -> Option<Box<phobos_error>> {
    attempt(|| Ok(required(model, "model")?.model.set_vram_budget(bytes)?))
}

/// How many of the model's last layers run on the CPU, if the others are on a card.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_model_cpu_layers(model: Option<&phobos_model>) -> usize {
    model.map_or(0, |model| model.model.device().cpu_layers)
}

/// The cache of experts: how many it has room for, of how many in the model; how often a token's pick was in it
/// and how often not; and the bytes that passes have copied to the card. Counts are since the model was loaded
/// or resumed. All are 0 if it has no such cache. Pass NULL for a result that you do not want.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_model_expert_cache(
    model: Option<&phobos_model>,
    slots: Option<&mut MaybeUninit<usize>>,
    experts: Option<&mut MaybeUninit<usize>>,
    hits: Option<&mut MaybeUninit<u64>>,
    misses: Option<&mut MaybeUninit<u64>>,
    bytes_copied: Option<&mut MaybeUninit<u64>>,
) {
    let cache = or_default(|| model?.model.expert_cache());
    put(slots, cache.slots);
    put(experts, cache.experts);
    put(hits, cache.hits);
    put(misses, cache.misses);
    put(bytes_copied, cache.bytes_copied);
}
