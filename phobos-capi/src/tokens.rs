//! Working with tokens and logits.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use phobos_nn::GenerateOptions;

use crate::boundary::{array, fill, put, required, utf8};
use crate::error::{attempt, phobos_error};
use crate::generate::phobos_generate_options;
use crate::model::phobos_model;
use crate::session::{Handle, change, phobos_messages, phobos_session, share, start};

/// The number of tokens that the model has, and so of logits after each.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_model_vocab_size(model: Option<&phobos_model>) -> usize {
    model.map_or(0, |model| model.model.info().vocab_size)
}

/// Fills `tokens` with those of plain text: no BOS is added, and no marker becomes a control token.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_model_tokenize(
    model: Option<&phobos_model>,
    text: *const c_char,
    length: usize,
    tokens: *mut u32,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        let model = &required(model, "model")?.model;
        // SAFETY: the header's rules for text and arrays.
        unsafe { fill(&model.try_tokenize(utf8(text, length, "text")?)?, tokens, capacity, count) };
        Ok(())
    })
}

/// Fills `text` with the UTF-8 of `tokens`, and no terminator. Control tokens are spelled out, and a broken
/// character becomes U+FFFD.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_model_detokenize(
    model: Option<&phobos_model>,
    tokens: *const u32,
    count: usize,
    text: *mut c_char,
    capacity: usize,
    length: Option<&mut MaybeUninit<usize>>,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        let model = &required(model, "model")?.model;
        // SAFETY: the header's rule for arrays.
        unsafe {
            fill(model.detokenize(array(tokens, count, "tokens")?)?.as_bytes(), text.cast(), capacity, length)
        };
        Ok(())
    })
}

/// Fills `bytes` with those of one token, which may be part of a character. A control token gives its marker,
/// and one outside the vocabulary gives nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_model_token_bytes(
    model: Option<&phobos_model>,
    token: u32,
    bytes: *mut c_char,
    capacity: usize,
    length: Option<&mut MaybeUninit<usize>>,
) {
    // SAFETY: the header's rule for arrays.
    unsafe {
        fill(model.map_or(&[], |model| model.model.token_bytes(token)), bytes.cast(), capacity, length)
    };
}

/// Fills `tokens` with the prompt that phobos_session_chat would give the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_model_chat_tokens(
    model: Option<&phobos_model>,
    messages: Option<&phobos_messages>,
    options: Option<&phobos_generate_options>,
    tokens: *mut u32,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        let (model, messages) = (&required(model, "model")?.model, required(messages, "messages")?);
        let prompt = model
            .chat_tokens_with(&messages.0, options.map_or(&GenerateOptions::new(), |options| &options.0))?;
        // SAFETY: the header's rule for arrays.
        unsafe { fill(&prompt, tokens, capacity, count) };
        Ok(())
    })
}

/// Starts to continue exactly these tokens, reusing the part that the session already holds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_session_generate(
    session: *mut phobos_session,
    tokens: *const u32,
    count: usize,
    options: Option<&phobos_generate_options>,
) -> Option<Box<phobos_error>> {
    // SAFETY: the header's rules for handles and arrays.
    unsafe {
        start(session, options, |session, options| {
            Ok(session.generate(array(tokens, count, "tokens")?, options)?)
        })
    }
}

/// Has the model read `tokens` after those that the session holds, in place of any reply, and gives the
/// likeliest next token unless `next` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_session_feed(
    session: *mut phobos_session,
    tokens: *const u32,
    count: usize,
    next: Option<&mut MaybeUninit<u32>>,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        // SAFETY: the header's rules for handles and arrays.
        put(next, unsafe { share(session)?.feed(array(tokens, count, "tokens")?, false) }?.likeliest);
        Ok(())
    })
}

/// As phobos_session_feed, but gives the logits after each token: `count` rows of phobos_model_vocab_size,
/// for all of which `logits` must have the `capacity`. For the last row alone, feed the other tokens first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_session_score(
    session: *mut phobos_session,
    tokens: *const u32,
    count: usize,
    logits: *mut f32,
    capacity: usize,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        // SAFETY: the header's rules for handles and arrays.
        let (session, tokens) = unsafe { (share(session)?, array(tokens, count, "tokens")?) };
        let needed = count.saturating_mul(session.checked_lock()?.session.model().info().vocab_size);
        if logits.is_null() || capacity < needed {
            return Err(phobos_error::invalid(format!("`logits` must have room for {needed} numbers")));
        }
        // SAFETY: the header's rule for arrays.
        unsafe { fill(&session.feed(tokens, true)?.logits, logits, capacity, None) };
        Ok(())
    })
}

/// Fills `tokens` with those that the model has read in this session.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_session_tokens(
    session: Option<&phobos_session>,
    tokens: *mut u32,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) {
    let handle = session.map(phobos_session::lock);
    // SAFETY: the header's rule for arrays.
    unsafe { fill(handle.as_ref().map_or(&[], |handle| handle.session.tokens()), tokens, capacity, count) };
}

/// Forgets any reply, and all but the first `length` tokens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_session_truncate(session: *mut phobos_session, length: usize) {
    let work = |handle: &mut Handle| {
        handle.session.truncate(length);
        Ok(())
    };
    // SAFETY: the header's rule for handles.
    unsafe { change(session, work) };
}
