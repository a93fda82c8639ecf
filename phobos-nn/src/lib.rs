//! Runs language models inside your process, on an NVIDIA card or the CPU.
//!
//! A [`Model`] is loaded once and shared. Each conversation is a [`Session`] on it, which gives a [`Reply`]
//! to pull text from.
//!
//! ```no_run
//! use phobos_nn::{GenerateOptions, Message, Model};
//!
//! let mut session = Model::load("model.gguf")?.session();
//! for piece in session.chat(&[Message::user("Why is the sky blue?")], &GenerateOptions::new())? {
//!     print!("{}", piece?);
//! }
//! # Ok::<(), phobos_nn::Error>(())
//! ```
//!
//! Every failure is an [`Error`]. The library never prints or exits, and needs no async runtime.

#![warn(missing_docs)]

// From the top down: session and reply -> engine -> backend (cpu, gpu) <- graph <- models.
mod alignment;
mod backend;
mod budget;
mod chat;
mod constraint;
mod cpu;
mod device;
mod encoder;
mod engine;
mod error;
mod events;
mod feed;
mod gpu;
mod graph;
mod guest;
mod host;
mod identity;
mod infill;
mod kernel_constants;
mod layout;
mod model;
mod models;
mod options;
mod reply;
mod sampling;
mod saves;
mod session;
mod split;
mod stack;
mod text;

#[cfg(test)]
mod scripted;

pub use phobos_gguf::Format;

pub use self::alignment::AnswerToken;
pub use self::budget::ExpertCache;
#[cfg(fuzzing)]
pub use self::chat::fuzzing;
pub use self::chat::{Message, Role, Tool, ToolCall, ToolChoice};
pub use self::constraint::Constraint;
pub use self::device::{Device, DeviceInfo, Memory};
pub use self::engine::{CacheUse, Canceller, Waiter};
pub use self::error::{Error, Result};
pub use self::events::Event;
pub use self::feed::{Fed, PendingFeed};
pub use self::gpu::{Trial, Tuning, kernel_requests, tune};
pub use self::guest::Slices;
pub use self::host::require_host_memory;
pub use self::model::{Model, ModelInfo};
pub use self::models::architectures;
pub use self::options::{LoadCanceller, LoadOptions, Progress, Stage};
pub use self::reply::{FinishReason, Reply, Usage};
pub use self::sampling::{GenerateOptions, Logprobs};
pub use self::session::Session;

// Callers rely on these, and a new field could take one away unnoticed.
const _: () = {
    const fn can_move<T: Send + 'static>() {}
    const fn can_share<T: Send + Sync + 'static>() {}
    can_move::<Session>();
    can_share::<(Model, Canceller, Error, LoadOptions, GenerateOptions)>();
};
