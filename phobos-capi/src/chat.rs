//! Thinking and tools.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::task::Poll;

use phobos_nn::{Event, Message, Reply, Role, Tool, ToolCall, ToolChoice};

use self::phobos_event::*;
use self::phobos_tool_choice::*;
use crate::boundary::{Text, put, required, update, utf8};
use crate::error::{Result, attempt, phobos_error};
use crate::generate::phobos_generate_options;
use crate::session::{phobos_messages, phobos_session, share};

/// A kind of part of a reply. Later versions may add kinds, which you may skip.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum phobos_event {
    /// The reply has ended.
    PHOBOS_EVENT_END = 0,
    /// A piece of the answer.
    PHOBOS_EVENT_TEXT = 1,
    /// A piece of the thinking that comes before it.
    PHOBOS_EVENT_REASONING = 2,
    /// A whole call to a tool. Its text is the tool's name, and phobos_session_tool_call gives the rest.
    PHOBOS_EVENT_TOOL_CALL = 3,
    /// A poll found nothing new yet.
    PHOBOS_EVENT_PENDING = 4,
}

/// Whether the model calls a tool.
#[repr(C)]
pub enum phobos_tool_choice {
    /// The model decides, as by default.
    PHOBOS_TOOL_CHOICE_AUTO = 0,
    /// It answers, and the tools are left out of its prompt.
    PHOBOS_TOOL_CHOICE_NONE = 1,
    /// After any thinking, it writes one or more calls and nothing else.
    PHOBOS_TOOL_CHOICE_REQUIRED = 2,
    /// After any thinking, it writes one call of the tool that is named.
    PHOBOS_TOOL_CHOICE_NAMED = 3,
}

/// Offers the model a tool in phobos_session_chat. `json` is {"name": .., "description": .., "parameters":
/// a JSON schema}, bare or wrapped as OpenAI's API has it. With "strict": true beside the name, calls are held
/// to the schema.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_generate_options_add_tool(
    options: Option<&mut phobos_generate_options>,
    json: *const c_char,
    length: usize,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        // SAFETY: the header's rule for text.
        let tool = Tool::from_json(unsafe { utf8(json, length, "json") }?)?;
        update(Some(required(options, "options")?), |options| phobos_generate_options(options.0.tool(tool)));
        Ok(())
    })
}

/// Takes a phobos_tool_choice. `name` is read only with PHOBOS_TOOL_CHOICE_NAMED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_generate_options_set_tool_choice(
    options: Option<&mut phobos_generate_options>,
    choice: u32,
    name: *const c_char,
    length: usize,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        let choice = match choice {
            _ if choice == PHOBOS_TOOL_CHOICE_AUTO as u32 => ToolChoice::Auto,
            _ if choice == PHOBOS_TOOL_CHOICE_NONE as u32 => ToolChoice::None,
            _ if choice == PHOBOS_TOOL_CHOICE_REQUIRED as u32 => ToolChoice::Required,
            _ if choice == PHOBOS_TOOL_CHOICE_NAMED as u32 => {
                // SAFETY: the header's rule for text.
                ToolChoice::Named(unsafe { utf8(name, length, "name") }?.into())
            }
            _ => return Err(phobos_error::invalid(format!("{choice} is not a phobos_tool_choice"))),
        };
        update(Some(required(options, "options")?), |options| {
            phobos_generate_options(options.0.tool_choice(choice))
        });
        Ok(())
    })
}

/// With 0, a reply ends at its first call to a tool. By default it may go on.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_set_parallel_calls(
    options: Option<&mut phobos_generate_options>,
    enabled: c_int,
) {
    update(options, |options| phobos_generate_options(options.0.parallel_calls(enabled != 0)));
}

/// Has phobos_session_chat leave out the oldest turns until the context has `room` for so many tokens of
/// reply. System messages and the last turn stay. By default, a conversation that does not fit is an error.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_set_drop_oldest_turns(
    options: Option<&mut phobos_generate_options>,
    room: usize,
) {
    update(options, |options| phobos_generate_options(options.0.drop_oldest_turns(room)));
}

/// Asks the model to think before it answers in a chat or, with 0, not to. By default its template decides,
/// and a template with no such switch ignores this.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_set_thinking(
    options: Option<&mut phobos_generate_options>,
    enabled: u32,
) {
    update(options, |options| phobos_generate_options(options.0.thinking(enabled != 0)));
}

/// Tells a template that reads it how hard the model should think: "none", "minimal", "low", "medium", "high",
/// "xhigh" or "max". A level that the template refuses becomes the nearest that it takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_generate_options_set_reasoning_effort(
    options: Option<&mut phobos_generate_options>,
    effort: *const c_char,
    length: usize,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        // SAFETY: the header's rule for text.
        let effort = unsafe { utf8(effort, length, "effort") }?;
        update(Some(required(options, "options")?), |options| {
            phobos_generate_options(options.0.reasoning_effort(effort))
        });
        Ok(())
    })
}

/// Gives the chat template a variable, whose value is JSON text. Its strings stay plain text. The call that starts
/// the reply checks it, and refuses `messages`, `tools`, `bos_token` and `eos_token`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_generate_options_set_template_variable(
    options: Option<&mut phobos_generate_options>,
    name: *const c_char,
    name_length: usize,
    json: *const c_char,
    json_length: usize,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        // SAFETY: the header's rule for text.
        let (name, json) = unsafe { (utf8(name, name_length, "name")?, utf8(json, json_length, "json")?) };
        update(Some(required(options, "options")?), |options| {
            phobos_generate_options(options.0.template_variable(name, json))
        });
        Ok(())
    })
}

/// By default the model goes on with a last message that is the assistant's and has no calls, and the reply holds
/// only what it adds. With 0 it starts a turn after that message.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_set_continue_final_message(
    options: Option<&mut phobos_generate_options>,
    enabled: c_int,
) {
    update(options, |options| phobos_generate_options(options.0.continue_final_message(enabled != 0)));
}

/// Whether the template opens a new turn for the assistant, as by default it does unless a message is continued.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_generate_options_set_add_generation_prompt(
    options: Option<&mut phobos_generate_options>,
    enabled: c_int,
) {
    update(options, |options| phobos_generate_options(options.0.add_generation_prompt(enabled != 0)));
}

/// How many of the latest reply's tokens are known to spell its answer, if its options asked for log-probabilities.
/// They leave out thinking, calls, control tokens and a stop string.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_session_answer_token_count(session: Option<&phobos_session>) -> usize {
    session.map_or(0, |session| session.lock().session.reply().answer_tokens().len())
}

/// The token at `place` among those: its `index` for phobos_session_logprob, and the bytes of the answer from `start`
/// up to `end` that it spells. Pass NULL for a result that you do not want.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_session_answer_token(
    session: Option<&phobos_session>,
    place: usize,
    index: Option<&mut MaybeUninit<usize>>,
    start: Option<&mut MaybeUninit<usize>>,
    end: Option<&mut MaybeUninit<usize>>,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        let token = required(session, "session")?.lock().session.reply().answer_tokens().get(place).cloned();
        let token = token.ok_or_else(|| phobos_error::invalid(format!("the answer has no token {place}")))?;
        put(index, token.index);
        put(start, token.bytes.start);
        put(end, token.bytes.end);
        Ok(())
    })
}

/// As phobos_session_next, which gives the answer alone, for all parts of the reply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_session_next_event(
    session: *mut phobos_session,
    event: Option<&mut MaybeUninit<phobos_event>>,
    text: Option<&mut MaybeUninit<*const c_char>>,
    length: Option<&mut MaybeUninit<usize>>,
) -> Option<Box<phobos_error>> {
    // SAFETY: the header's rule for handles.
    unsafe { pull_event(session, event, text, length, true) }
}

/// As phobos_session_next_event, but it never waits. `text` is NULL with PHOBOS_EVENT_PENDING.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_session_poll_event(
    session: *mut phobos_session,
    event: Option<&mut MaybeUninit<phobos_event>>,
    text: Option<&mut MaybeUninit<*const c_char>>,
    length: Option<&mut MaybeUninit<usize>>,
) -> Option<Box<phobos_error>> {
    // SAFETY: the header's rule for handles.
    unsafe { pull_event(session, event, text, length, false) }
}

/// # Safety
/// As for [`share`].
unsafe fn pull_event(
    session: *mut phobos_session,
    event: Option<&mut MaybeUninit<phobos_event>>,
    text: Option<&mut MaybeUninit<*const c_char>>,
    mut length: Option<&mut MaybeUninit<usize>>,
    waits: bool,
) -> Option<Box<phobos_error>> {
    let nothing = Text::lend(None, length.as_deref_mut());
    let (kind, text) = (event.map(|kind| kind.write(PHOBOS_EVENT_END)), text.map(|text| text.write(nothing)));
    let next: fn(Reply<'_>) -> _ =
        if waits { |mut reply| reply.try_next_event() } else { |mut reply| reply.poll_event() };
    attempt(|| {
        // SAFETY: the caller's promise.
        let session = unsafe { share(session) }?;
        let (kind, text) = (required(kind, "event")?, required(text, "text")?);
        session.pull(waits, next, |handle, event| {
            let Poll::Ready(event) = event else { return *kind = PHOBOS_EVENT_PENDING };
            (*kind, handle.piece) = match event {
                Some(Event::Text(piece)) => (PHOBOS_EVENT_TEXT, Some(Text::new(piece))),
                Some(Event::Reasoning(piece)) => (PHOBOS_EVENT_REASONING, Some(Text::new(piece))),
                Some(Event::ToolCall(call)) => (PHOBOS_EVENT_TOOL_CALL, Some(Text::new(call.name))),
                Some(other) => unreachable!("the C interface has no kind for {other:?}"),
                None => (PHOBOS_EVENT_END, None),
            };
            *text = Text::lend(handle.piece.as_ref(), length.as_deref_mut());
        })
    })
}

/// How many tools the latest reply has called so far.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_session_tool_call_count(session: Option<&phobos_session>) -> usize {
    session.map_or(0, |session| session.lock().tool_calls.len())
}

/// One of those calls, or NULLs if there is no such. `arguments` is a JSON object, which may break the schema
/// of a tool that is not strict, and `name` may be one that the model invented. The texts hold no NUL but their
/// terminator, and last until the reply is replaced or cleared. Pass NULL for one that you do not want.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_session_tool_call(
    session: Option<&phobos_session>,
    index: usize,
    id: Option<&mut MaybeUninit<*const c_char>>,
    name: Option<&mut MaybeUninit<*const c_char>>,
    arguments: Option<&mut MaybeUninit<*const c_char>>,
) {
    let handle = session.map(phobos_session::lock);
    let call = handle.as_ref().and_then(|handle| handle.tool_calls.get(index));
    for (part, place) in [id, name, arguments].into_iter().enumerate() {
        put(place, Text::lend(call.map(|call| &call[part]), None));
    }
}

/// Appends the session's latest reply as the assistant's turn, with its thinking and its calls to tools.
#[unsafe(no_mangle)]
pub extern "C" fn phobos_messages_add_reply(
    messages: Option<&mut phobos_messages>,
    session: Option<&phobos_session>,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        let turn = required(session, "session")?.lock().session.reply().message().clone();
        required(messages, "messages")?.0.push(turn);
        Ok(())
    })
}

/// Appends what a tool returned to the call with this id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_messages_add_tool_result(
    messages: Option<&mut phobos_messages>,
    id: *const c_char,
    id_length: usize,
    content: *const c_char,
    content_length: usize,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        // SAFETY: the header's rule for text.
        let (id, content) =
            unsafe { (utf8(id, id_length, "id")?, utf8(content, content_length, "content")?) };
        required(messages, "messages")?.0.push(Message::tool_result(id, content));
        Ok(())
    })
}

/// For a conversation that was stored elsewhere: gives its last turn, an assistant's, a call to a tool.
/// Arguments that are no JSON object reach the model as {}.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_messages_add_tool_call(
    messages: Option<&mut phobos_messages>,
    id: *const c_char,
    id_length: usize,
    name: *const c_char,
    name_length: usize,
    arguments: *const c_char,
    arguments_length: usize,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        // SAFETY: the header's rule for text.
        let call = unsafe {
            let (id, name) = (utf8(id, id_length, "id")?, utf8(name, name_length, "name")?);
            ToolCall::new(id, name, utf8(arguments, arguments_length, "arguments")?)
        };
        assistants_turn(messages)?.tool_calls.push(call);
        Ok(())
    })
}

/// For a conversation that was stored elsewhere: gives its last turn, an assistant's, its thinking.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn phobos_messages_set_reasoning(
    messages: Option<&mut phobos_messages>,
    text: *const c_char,
    length: usize,
) -> Option<Box<phobos_error>> {
    attempt(|| {
        // SAFETY: the header's rule for text.
        assistants_turn(messages)?.reasoning = unsafe { utf8(text, length, "text") }?.into();
        Ok(())
    })
}

fn assistants_turn(messages: Option<&mut phobos_messages>) -> Result<&mut Message> {
    let last = required(messages, "messages")?.0.last_mut();
    last.filter(|message| message.role == Role::Assistant)
        .ok_or_else(|| phobos_error::invalid("the last message is not an assistant's"))
}
