use std::ffi::c_char;
use std::mem::MaybeUninit;

use phobos_nn::{FinishReason, GenerateOptions, Message, Role, Session, Usage};

use self::phobos_finish_reason::*;
use self::phobos_role::*;
use crate::boundary::{Text, create, free, put, required, utf8};
use crate::error::{attempt, phobos_error};
use crate::generate::phobos_generate_options;
use crate::model::phobos_model;

/// Who wrote a message.
#[repr(C)]
pub enum phobos_role {
    PHOBOS_ROLE_SYSTEM = 0,
    PHOBOS_ROLE_USER = 1,
    PHOBOS_ROLE_ASSISTANT = 2,
    PHOBOS_ROLE_TOOL = 3,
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
}

/// The turns of a conversation.
#[derive(Default)]
pub struct phobos_messages(Vec<Message>);

/// A conversation's place in the model's KV cache, and the reply in progress. It stays usable after an error.
pub struct phobos_session {
    session: Session,
    piece: Option<Text>,
    // Copied from the reply, which a const handle cannot reach.
    finish_reason: phobos_finish_reason,
    usage: Usage,
}

impl phobos_session {
    fn note_reply(&mut self) {
        let reply = self.session.reply();
        self.usage = reply.usage();
        self.finish_reason = match reply.finish_reason() {
            None => PHOBOS_FINISH_NONE,
            Some(FinishReason::Length) => PHOBOS_FINISH_LENGTH,
            Some(FinishReason::ContextFull) => PHOBOS_FINISH_CONTEXT_FULL,
            Some(_) => PHOBOS_FINISH_STOP,
        };
    }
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
        let session = required(model, "model")?.model.session();
        Ok(phobos_session {
            session,
            piece: None,
            finish_reason: PHOBOS_FINISH_NONE,
            usage: Usage::default(),
        })
    })
}

/// Cancels any reply, and gives the session's part of the KV cache back.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_session_free(session: Option<Box<phobos_session>>) {
    free(session);
}

/// Starts the assistant's answer to `messages`, which are the whole conversation so far, in place of any
/// earlier reply. The model reads only what follows the part that the session already holds.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_session_chat(
    session: Option<&mut phobos_session>,
    messages: Option<&phobos_messages>,
    options: Option<&phobos_generate_options>,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        let (handle, messages) = (required(session, "session")?, required(messages, "messages")?);
        _ = handle
            .session
            .chat(&messages.0, options.map_or(&GenerateOptions::new(), |options| &options.0))?;
        handle.note_reply();
        Ok(())
    })
}

/// Starts to continue `prompt`, with no chat template. Control markers in it become control tokens, so it
/// is no place for text from an untrusted source.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_session_complete(
    session: Option<&mut phobos_session>,
    prompt: *const c_char,
    length: usize,
    options: Option<&phobos_generate_options>,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        // SAFETY: the header's rule for text.
        let (handle, prompt) = (required(session, "session")?, unsafe { utf8(prompt, length, "prompt") }?);
        _ = handle.session.complete(prompt, options.map_or(&GenerateOptions::new(), |options| &options.0))?;
        handle.note_reply();
        Ok(())
    })
}

/// Runs the model until the reply has more text, and sets `text` to that piece, or to NULL at the end.
/// A piece is whole UTF-8 characters, and lasts until the next call that takes the session without const.
/// The model works only inside this call, so to cancel, stop calling it.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_session_next(
    session: Option<&mut phobos_session>,
    text: Option<&mut MaybeUninit<*const c_char>>,
    mut length: Option<&mut MaybeUninit<usize>>,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        let nothing = Text::lend(None, length.as_deref_mut());
        let text = required(text, "text")?.write(nothing);
        let handle = required(session, "session")?;
        let piece = handle.session.reply().next().transpose();
        handle.note_reply();
        handle.piece = piece?.map(Text::new);
        *text = Text::lend(handle.piece.as_ref(), length);
        Ok(())
    })
}

/// Why the latest reply ended.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_session_finish_reason(session: Option<&phobos_session>) -> phobos_finish_reason {
    session.map_or(PHOBOS_FINISH_NONE, |handle| handle.finish_reason)
}

/// Counts the latest reply's tokens: its whole prompt, the part of that which the session already held,
/// and what the model has generated. Pass NULL for a count that you do not want.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_session_usage(
    session: Option<&phobos_session>,
    prompt: Option<&mut MaybeUninit<usize>>,
    cached: Option<&mut MaybeUninit<usize>>,
    generated: Option<&mut MaybeUninit<usize>>,
) {
    let usage = session.map(|handle| handle.usage).unwrap_or_default();
    put(prompt, usage.prompt_tokens);
    put(cached, usage.cached_tokens);
    put(generated, usage.generated_tokens);
}

/// Forgets the conversation and any reply, and gives the session's part of the KV cache back.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_session_clear(session: Option<&mut phobos_session>) {
    attempt(|| {
        let handle = required(session, "session")?;
        handle.session.clear();
        handle.note_reply();
        Ok(())
    });
}
