use std::ffi::c_char;

use phobos_nn::GenerateOptions;

use crate::boundary::{required, update, utf8};
use crate::error::{attempt, phobos_error};

/// How a reply is sampled and when it ends. The call that starts the reply checks the ranges. The steps
/// apply in this order: penalties, top-k, top-p, min-p, temperature.
#[derive(Default)]
pub struct phobos_generate_options(pub(crate) GenerateOptions);

/// The defaults, which each setter names.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_new() -> Box<phobos_generate_options> {
    Box::default()
}

#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_free(options: Option<Box<phobos_generate_options>>) {
    drop(options);
}

/// Divides the logits; 0 always takes the likeliest token. The default is 0.8.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_set_temperature(
    options: Option<&mut phobos_generate_options>,
    temperature: f32,
) {
    update(options, |options| phobos_generate_options(options.0.temperature(temperature)));
}

/// Keeps the `k` likeliest tokens; 0 keeps all. The default is 40.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_set_top_k(options: Option<&mut phobos_generate_options>, k: usize) {
    update(options, |options| phobos_generate_options(options.0.top_k(k)));
}

/// Keeps the fewest likeliest tokens whose probabilities sum to `p`; 1 keeps all. The default is 0.95.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_set_top_p(options: Option<&mut phobos_generate_options>, p: f32) {
    update(options, |options| phobos_generate_options(options.0.top_p(p)));
}

/// Keeps the tokens at least `p` times as likely as the likeliest; 0 keeps all. The default is 0.05.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_set_min_p(options: Option<&mut phobos_generate_options>, p: f32) {
    update(options, |options| phobos_generate_options(options.0.min_p(p)));
}

/// Divides a recent token's logit, or multiplies it if negative. The default, 1, changes nothing.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_set_repeat_penalty(
    options: Option<&mut phobos_generate_options>,
    penalty: f32,
) {
    update(options, |options| phobos_generate_options(options.0.repeat_penalty(penalty)));
}

/// Subtracted from a recent token's logit for each time that it appeared. The default is 0.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_set_frequency_penalty(
    options: Option<&mut phobos_generate_options>,
    penalty: f32,
) {
    update(options, |options| phobos_generate_options(options.0.frequency_penalty(penalty)));
}

/// Subtracted once from a recent token's logit. The default is 0.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_set_presence_penalty(
    options: Option<&mut phobos_generate_options>,
    penalty: f32,
) {
    update(options, |options| phobos_generate_options(options.0.presence_penalty(penalty)));
}

/// How many of the last tokens, of prompt and reply alike, count as recent. The default is 64.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_set_penalty_window(
    options: Option<&mut phobos_generate_options>,
    tokens: usize,
) {
    update(options, |options| phobos_generate_options(options.0.penalty_window(tokens)));
}

/// Makes sampling repeatable. By default every reply draws a new seed.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_set_seed(options: Option<&mut phobos_generate_options>, seed: u64) {
    update(options, |options| phobos_generate_options(options.0.seed(seed)));
}

/// Ends the reply after this many tokens; with 0 the model only reads the prompt. By default the context
/// is the limit.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_set_max_tokens(
    options: Option<&mut phobos_generate_options>,
    tokens: usize,
) {
    update(options, |options| phobos_generate_options(options.0.max_tokens(tokens)));
}

/// Adds a string that ends the reply and is left out of it. There may be 256, of 1 to 1,024 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_generate_options_add_stop(
    options: Option<&mut phobos_generate_options>,
    text: *const c_char,
    length: usize,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        // SAFETY: the header's rule for text.
        let text = unsafe { utf8(text, length, "text") }?;
        update(Some(required(options, "options")?), |options| phobos_generate_options(options.0.stop(text)));
        Ok(())
    })
}
