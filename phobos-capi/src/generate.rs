use std::ffi::{c_char, c_int};

use phobos_nn::{Constraint, GenerateOptions};

use self::phobos_constraint::*;
use crate::boundary::{required, update, utf8};
use crate::error::{attempt, phobos_error};

/// How a reply is sampled and when it ends. The call that starts the reply checks the ranges. The steps
/// apply in this order: logit biases, penalties, the constraint, top-k, top-p, min-p, temperature. A penalty,
/// filter or temperature that is not set comes from the model's file, and only then from its setter's default.
#[derive(Default)]
pub struct phobos_generate_options(pub(crate) GenerateOptions);

/// A way to say what form an answer must have.
#[repr(C)]
pub enum phobos_constraint {
    /// JSON that is valid under a JSON schema, with its keys in the schema's order.
    PHOBOS_CONSTRAINT_JSON_SCHEMA = 0,
    /// Text that a regular expression matches whole, in the syntax of Rust's `regex` crate.
    PHOBOS_CONSTRAINT_REGEX = 1,
    /// Text that the rule `start` of a grammar derives, in llguidance's dialect of Lark.
    PHOBOS_CONSTRAINT_GRAMMAR = 2,
    /// Text that the rule `root` of a grammar derives, in llama.cpp's GBNF.
    PHOBOS_CONSTRAINT_GBNF = 3,
}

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

/// Adds `bias` to the logit of `token`, which -INFINITY bans.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_add_logit_bias(
    options: Option<&mut phobos_generate_options>,
    token: u32,
    bias: f32,
) {
    update(options, |options| phobos_generate_options(options.0.logit_bias(token, bias)));
}

/// Makes sampling repeatable. By default every reply draws a new seed.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_set_seed(options: Option<&mut phobos_generate_options>, seed: u64) {
    update(options, |options| phobos_generate_options(options.0.seed(seed)));
}

/// Notes each token's log-probability, and those of the `alternatives` likeliest tokens in its place, up to
/// 256, for phobos_session_logprob. Off by default.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_set_logprobs(
    options: Option<&mut phobos_generate_options>,
    alternatives: usize,
) {
    update(options, |options| phobos_generate_options(options.0.logprobs(alternatives)));
}

/// Unless `enabled` is 0, checks up to seven guessed tokens in each pass where the reply repeats earlier
/// text. The reply is the same, and comes sooner if it quotes or edits its prompt. Off by default.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_set_speculate(
    options: Option<&mut phobos_generate_options>,
    enabled: c_int,
) {
    update(options, |options| phobos_generate_options(options.0.speculate(enabled != 0)));
}

/// A reply goes before those of a lower priority, for the device's time and for room in the KV cache, so that a
/// character's line overtakes a prompt that is read in the background. The default is 0.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_set_priority(
    options: Option<&mut phobos_generate_options>,
    priority: i32,
) {
    update(options, |options| phobos_generate_options(options.0.priority(priority)));
}

/// Unless `enabled` is 0, goes on past the tokens that end a turn, as a benchmark wants. Off by default.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_set_ignore_eos(
    options: Option<&mut phobos_generate_options>,
    enabled: c_int,
) {
    update(options, |options| phobos_generate_options(options.0.ignore_eos(enabled != 0)));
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

/// Adds a string that ends the reply and is left out of it. It may spell control markers. There may be 256,
/// of 1 to 1,024 bytes.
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

/// Holds the answer to `source`, of up to 256 KiB, whose `kind` is a phobos_constraint. It has that form in full
/// if the model itself ends the reply. Thinking stays free, and the model may call a tool instead.
///
/// The call that starts the reply compiles it, and names what it cannot enforce. In a build without the
/// `constraints` feature that call gives PHOBOS_ERROR_UNSUPPORTED, as it does for a strict tool or a forced call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_generate_options_set_constraint(
    options: Option<&mut phobos_generate_options>,
    kind: u32,
    source: *const c_char,
    length: usize,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        // SAFETY: the header's rule for text.
        let source = unsafe { utf8(source, length, "source") }?;
        let constraint = match kind {
            _ if kind == PHOBOS_CONSTRAINT_JSON_SCHEMA as u32 => Constraint::json_schema(source),
            _ if kind == PHOBOS_CONSTRAINT_REGEX as u32 => Constraint::regex(source),
            _ if kind == PHOBOS_CONSTRAINT_GRAMMAR as u32 => Constraint::grammar(source),
            _ if kind == PHOBOS_CONSTRAINT_GBNF as u32 => Constraint::gbnf(source),
            _ => return Err(phobos_error::invalid(format!("{kind} is not a phobos_constraint"))),
        }?;
        update(Some(required(options, "options")?), |options| {
            phobos_generate_options(options.0.constraint(constraint))
        });
        Ok(())
    })
}
