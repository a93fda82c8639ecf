use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::MutexGuard;
use std::task::Poll;

use phobos_nn::{Canceller, FinishReason, GenerateOptions, Message, Reply, Role, Session, Usage};

use self::phobos_finish_reason::*;
use self::phobos_role::*;
use crate::boundary::{Text, bytes, create, file_path, free, put, required, utf8};
use crate::error::{Result, attempt, or_default, phobos_error};
use crate::generate::phobos_generate_options;
use crate::model::phobos_model;
pub(crate) use crate::sharing::Handle;
use crate::sharing::SharedSession;

/// Who wrote a message.
#[repr(C)]
pub enum phobos_role {
    PHOBOS_ROLE_SYSTEM = 0,
    PHOBOS_ROLE_USER = 1,
    PHOBOS_ROLE_ASSISTANT = 2,
    PHOBOS_ROLE_TOOL = 3,
    /// OpenAI's newer name for the system, which is what the model sees.
    PHOBOS_ROLE_DEVELOPER = 4,
}

/// Why a reply ended. Later versions may add reasons.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum phobos_finish_reason {
    /// It has not ended, or it ended in an error.
    PHOBOS_FINISH_NONE = 0,
    /// The model ended its turn, or wrote a stop string.
    PHOBOS_FINISH_STOP = 1,
    /// It reached the limit on tokens.
    PHOBOS_FINISH_LENGTH = 2,
    /// The session's context is full.
    PHOBOS_FINISH_CONTEXT_FULL = 3,
    /// It was cancelled.
    PHOBOS_FINISH_CANCELLED = 4,
    /// The model ended its turn with calls to tools, and waits for their results.
    PHOBOS_FINISH_TOOL_CALLS = 5,
}

/// The turns of a conversation.
#[derive(Default)]
pub struct phobos_messages(pub(crate) Vec<Message>);

/// A conversation's place in the model's KV cache, and the reply in progress. It stays usable after an error.
pub struct phobos_session(SharedSession);

/// Stops a session's reply from another thread. It keeps neither session nor model alive.
pub struct phobos_canceller(Canceller);

impl phobos_session {
    fn new(session: Session) -> phobos_session {
        phobos_session(SharedSession::new(session))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Handle> {
        self.0.lock()
    }
}

/// For a call that may wait.
///
/// # Safety
/// `session` is NULL or a live handle.
pub(crate) unsafe fn share(session: *mut phobos_session) -> Result<SharedSession> {
    // SAFETY: the caller's promise.
    Ok(required(unsafe { session.as_ref() }, "session")?.0.clone())
}

/// Runs the body of a call that changes a session, and does not wait for the model.
///
/// # Safety
/// `session` is NULL or a live handle.
pub(crate) unsafe fn change(
    session: *mut phobos_session,
    body: impl FnOnce(&mut Handle) -> Result<()>,
) -> Option<Box<phobos_error>> {
    // SAFETY: the caller's promise.
    attempt(|| required(unsafe { session.as_ref() }, "session")?.0.change(body))
}

/// [`change`], for a call that starts a reply.
///
/// # Safety
/// The same.
pub(crate) unsafe fn start(
    session: *mut phobos_session,
    options: Option<&phobos_generate_options>,
    body: impl for<'a> FnOnce(&'a mut Session, &GenerateOptions) -> Result<Reply<'a>>,
) -> Option<Box<phobos_error>> {
    let defaults = GenerateOptions::new();
    let options = options.map_or(&defaults, |options| &options.0);
    // SAFETY: the caller's promise.
    unsafe { change(session, |handle| body(&mut handle.session, options).map(drop)) }
}

fn usage(session: Option<&phobos_session>) -> Usage {
    session.map(|session| session.lock().session.reply().usage()).unwrap_or_default()
}

/// An empty conversation.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_messages_new() -> Box<phobos_messages> {
    Box::default()
}

#[unsafe(no_mangle)]
pub extern "C" fn phobos_messages_free(messages: Option<Box<phobos_messages>>) {
    drop(messages);
}

/// Appends a turn by `role`, a phobos_role. Its content is copied, and stays plain text even where it
/// spells a control marker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_messages_add(
    messages: Option<&mut phobos_messages>,
    role: u32,
    content: *const c_char,
    length: usize,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        let roles = [
            (PHOBOS_ROLE_SYSTEM, Role::System),
            (PHOBOS_ROLE_USER, Role::User),
            (PHOBOS_ROLE_ASSISTANT, Role::Assistant),
            (PHOBOS_ROLE_TOOL, Role::Tool),
            (PHOBOS_ROLE_DEVELOPER, Role::Developer),
        ];
        let known = roles.into_iter().find_map(|(code, known)| (code as u32 == role).then_some(known));
        let role = known.ok_or_else(|| phobos_error::invalid(format!("{role} is not a phobos_role")))?;
        // SAFETY: the header's rule for text.
        let content = unsafe { utf8(content, length, "content") }?;
        required(messages, "messages")?.0.push(Message::new(role, content));
        Ok(())
    })
}

/// A new, empty session. It keeps the model alive.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_session_new(
    model: Option<&phobos_model>,
    session: Option<&mut MaybeUninit<*mut phobos_session>>,
) -> Option<Box<phobos_error>> {
    create(session, "session", || {
        let model = &required(model, "model")?.model;
        model.check_process()?;
        Ok(phobos_session::new(model.session()))
    })
}

/// A second session that has read the same tokens, with no reply. The two share the cache for those.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_session_fork(
    origin: Option<&phobos_session>,
    session: Option<&mut MaybeUninit<*mut phobos_session>>,
) -> Option<Box<phobos_error>> {
    create(session, "session", || {
        Ok(phobos_session::new(required(origin, "origin")?.0.checked_lock()?.session.fork()))
    })
}

/// Writes the session's tokens and its part of the cache to a file, whole or not at all. The model's other
/// sessions wait meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_session_save(
    session: Option<&phobos_session>,
    path: *const c_char,
    length: usize,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        // SAFETY: the header's rule for text.
        let path = unsafe { file_path(path, length) }?;
        // Saving waits for the present pass and the disk, which a poll of this session must not.
        let mut copy = required(session, "session")?.0.checked_lock()?.session.fork();
        let saved = copy.save(path);
        copy.clear();
        Ok(saved?)
    })
}

/// A new session from a file that phobos_session_save wrote with the same model. If that was on another kind
/// of device or in another version, the model reads the tokens again when it needs them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_session_restore(
    model: Option<&phobos_model>,
    path: *const c_char,
    length: usize,
    session: Option<&mut MaybeUninit<*mut phobos_session>>,
) -> Option<Box<phobos_error>> {
    create(session, "session", || {
        // SAFETY: the header's rule for text.
        let path = unsafe { file_path(path, length) }?;
        Ok(phobos_session::new(required(model, "model")?.model.restore(path)?))
    })
}

/// Where the model shares prefixes, keeps this session apart from all that have another salt, which is any bytes:
/// neither reuses what the other has read. Give each user their own, before the session's first prompt. It starts
/// empty, and a fork inherits it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_session_set_cache_salt(
    session: *mut phobos_session,
    salt: *const c_char,
    length: usize,
) -> Option<Box<phobos_error>> {
    // SAFETY: the header's rules for handles and text.
    unsafe {
        change(session, |handle| {
            handle.session.set_cache_salt(bytes(salt, length, "salt")?);
            Ok(())
        })
    }
}

/// Cancels any reply, and gives the session's part of the KV cache back. A call on another thread that is already
/// waiting for the model returns PHOBOS_ERROR_CANCELLED first, within one pass.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_session_free(session: Option<Box<phobos_session>>) {
    or_default(|| session.map(|session| session.0.free()));
}

/// Starts the assistant's answer to `messages`, which are the whole conversation so far, in place of any
/// earlier reply. The model reads only what follows the part that the session already holds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_session_chat(
    session: *mut phobos_session,
    messages: Option<&phobos_messages>,
    options: Option<&phobos_generate_options>,
) -> Option<Box<phobos_error>> {
    // SAFETY: the header's rule for handles.
    unsafe {
        start(session, options, |session, options| {
            Ok(session.chat(&required(messages, "messages")?.0, options)?)
        })
    }
}

/// Starts to continue `prompt`, with no chat template. Control markers in it become control tokens, so it
/// is no place for text from an untrusted source.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_session_complete(
    session: *mut phobos_session,
    prompt: *const c_char,
    length: usize,
    options: Option<&phobos_generate_options>,
) -> Option<Box<phobos_error>> {
    // SAFETY: the header's rules for handles and text.
    unsafe {
        start(session, options, |session, options| {
            Ok(session.complete(utf8(prompt, length, "prompt")?, options)?)
        })
    }
}

/// Starts to write what belongs between `prefix` and `suffix`, as an editor's completion does. Both stay plain
/// text. A model with no tokens for this gives PHOBOS_ERROR_UNSUPPORTED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_session_infill(
    session: *mut phobos_session,
    prefix: *const c_char,
    prefix_length: usize,
    suffix: *const c_char,
    suffix_length: usize,
    options: Option<&phobos_generate_options>,
) -> Option<Box<phobos_error>> {
    // SAFETY: the header's rules for handles and text.
    unsafe {
        start(session, options, |session, options| {
            let prefix = utf8(prefix, prefix_length, "prefix")?;
            Ok(session.infill(prefix, utf8(suffix, suffix_length, "suffix")?, options)?)
        })
    }
}

/// Runs the model until the reply has more text, and sets `text` to that piece, or to NULL at the end.
/// A piece is whole UTF-8 characters, and lasts until the next call that takes the session without const.
/// The model starts at the first call, and then runs at most a few dozen tokens ahead of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_session_next(
    session: *mut phobos_session,
    text: Option<&mut MaybeUninit<*const c_char>>,
    length: Option<&mut MaybeUninit<usize>>,
) -> Option<Box<phobos_error>> {
    // SAFETY: the header's rule for handles.
    unsafe { pull(session, text, length, true) }
}

/// As phobos_session_next, but it never waits: the piece is empty if the model has nothing new yet. From the
/// first poll on, a thread of the model's own does the work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_session_poll(
    session: *mut phobos_session,
    text: Option<&mut MaybeUninit<*const c_char>>,
    length: Option<&mut MaybeUninit<usize>>,
) -> Option<Box<phobos_error>> {
    // SAFETY: the header's rule for handles.
    unsafe { pull(session, text, length, false) }
}

/// # Safety
/// As for [`change`].
unsafe fn pull(
    session: *mut phobos_session,
    text: Option<&mut MaybeUninit<*const c_char>>,
    mut length: Option<&mut MaybeUninit<usize>>,
    waits: bool,
) -> Option<Box<phobos_error>> {
    let nothing = Text::lend(None, length.as_deref_mut());
    let text = text.map(|text| text.write(nothing));
    let next: fn(Reply<'_>) -> _ =
        if waits { |mut reply| reply.try_next() } else { |mut reply| reply.poll() };
    attempt(|| {
        // SAFETY: the caller's promise.
        let (session, text) = (unsafe { share(session) }?, required(text, "text")?);
        session.pull(waits, next, |handle, piece| {
            handle.piece =
                if let Poll::Ready(piece) = piece { piece.map(Text::new) } else { Some(Text::new("")) };
            *text = Text::lend(handle.piece.as_ref(), length.as_deref_mut());
        })
    })
}

/// Ends the reply at once, in its prompt or later, without waiting for the device. What the model has read
/// stays in the cache for the next prompt. A thread that waits for the reply gets its end, and one that waits in
/// phobos_session_feed or _score gets PHOBOS_ERROR_CANCELLED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_session_cancel(session: *mut phobos_session) {
    let work = |handle: &mut Handle| {
        handle.cancel();
        Ok(())
    };
    // SAFETY: the header's rule for handles.
    unsafe { change(session, work) };
}

/// A handle with which another thread can cancel the session's replies, even while one waits for them.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_canceller_new(
    session: Option<&phobos_session>,
    canceller: Option<&mut MaybeUninit<*mut phobos_canceller>>,
) -> Option<Box<phobos_error>> {
    create(canceller, "canceller", || {
        Ok(phobos_canceller(required(session, "session")?.0.checked_lock()?.session.canceller()))
    })
}

/// Ends the session's present reply, and no later one. It returns at once, and a thread that is waiting in
/// phobos_session_next returns within one pass, or under a pace within one slice.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_canceller_cancel(canceller: Option<&phobos_canceller>) {
    attempt(|| required(canceller, "canceller").map(|canceller| canceller.0.cancel()));
}

#[unsafe(no_mangle)]
pub extern "C" fn phobos_canceller_free(canceller: Option<Box<phobos_canceller>>) {
    free(canceller);
}

/// Gives token `index` of the latest reply, with the natural logarithm of its probability before penalties,
/// filters and temperature. A `rank` from 1 gives the likeliest tokens in its place instead. The reply's
/// options must have asked for log-probabilities. Pass NULL for a result that you do not want.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_session_logprob(
    session: *mut phobos_session,
    index: usize,
    rank: usize,
    token: Option<&mut MaybeUninit<u32>>,
    logprob: Option<&mut MaybeUninit<f32>>,
) -> Option<Box<phobos_error>> {
    let work = |handle: &mut Handle| {
        let reply = handle.session.reply();
        let found = reply.logprobs().get(index).and_then(|entry| match rank.checked_sub(1) {
            None => Some((entry.token, entry.logprob)),
            Some(place) => entry.alternatives.get(place).copied(),
        });
        let missing = || format!("the reply has no log-probability of rank {rank} for token {index}");
        let found = found.ok_or_else(|| phobos_error::invalid(missing()))?;
        put(token, found.0);
        put(logprob, found.1);
        Ok(())
    };
    // SAFETY: the header's rule for handles.
    unsafe { change(session, work) }
}

/// Why the latest reply ended.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_session_finish_reason(session: Option<&phobos_session>) -> phobos_finish_reason {
    match session.and_then(|session| session.lock().session.reply().finish_reason()) {
        None => PHOBOS_FINISH_NONE,
        Some(FinishReason::Length) => PHOBOS_FINISH_LENGTH,
        Some(FinishReason::ContextFull) => PHOBOS_FINISH_CONTEXT_FULL,
        Some(FinishReason::Cancelled) => PHOBOS_FINISH_CANCELLED,
        Some(FinishReason::ToolCalls) => PHOBOS_FINISH_TOOL_CALLS,
        Some(_) => PHOBOS_FINISH_STOP,
    }
}

/// Counts the latest reply's tokens: its whole prompt, the part of that which was not read again, and
/// what the model has generated. Pass NULL for a count that you do not want.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_session_usage(
    session: Option<&phobos_session>,
    prompt: Option<&mut MaybeUninit<usize>>,
    cached: Option<&mut MaybeUninit<usize>>,
    generated: Option<&mut MaybeUninit<usize>>,
) {
    let usage = usage(session);
    put(prompt, usage.prompt_tokens);
    put(cached, usage.cached_tokens);
    put(generated, usage.generated_tokens);
}

/// Counts the guesses that speculation has made in the latest reply, and those that were right. Pass NULL
/// for a count that you do not want.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_session_guesses(
    session: Option<&phobos_session>,
    drafted: Option<&mut MaybeUninit<usize>>,
    accepted: Option<&mut MaybeUninit<usize>>,
) {
    let usage = usage(session);
    put(drafted, usage.drafted_tokens);
    put(accepted, usage.accepted_tokens);
}

/// How many messages were left out of the latest reply's prompt, after
/// phobos_generate_options_set_drop_oldest_turns.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_session_dropped_messages(session: Option<&phobos_session>) -> usize {
    usage(session).dropped_messages
}

/// Forgets the conversation and any reply, and gives the session's part of the KV cache back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_session_clear(session: *mut phobos_session) {
    let work = |handle: &mut Handle| {
        handle.session.clear();
        Ok(())
    };
    // SAFETY: the header's rule for handles.
    unsafe { change(session, work) };
}
