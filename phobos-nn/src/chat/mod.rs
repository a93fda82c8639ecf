//! From messages to tokens, by the model's own chat template.

mod jinja;
mod markers;

use std::path::PathBuf;

use minijinja::{Value, context};
use phobos_gguf::{ModelFile, Tokenizer};

use self::jinja::Template;
use self::markers::Markers;
use crate::{Error, Result};

/// Who wrote a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Instructions for the whole conversation.
    System,
    User,
    /// The model, in an earlier turn.
    Assistant,
    /// The result of a tool.
    Tool,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        }
    }
}

/// One turn of a conversation. Its content is plain text, even where it spells a control marker.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Message {
    pub role: Role,
    pub content: String,
}

impl Message {
    /// A message with any role.
    pub fn new(role: Role, content: impl Into<String>) -> Message {
        Message { role, content: content.into() }
    }

    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Message {
        Message::new(Role::System, content)
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Message {
        Message::new(Role::User, content)
    }

    /// What the model answered earlier.
    pub fn assistant(content: impl Into<String>) -> Message {
        Message::new(Role::Assistant, content)
    }
}

pub(crate) const TEMPLATE_KEY: &str = "tokenizer.chat_template";

pub(crate) struct Chat {
    path: PathBuf,
    /// Or why there is none. A model without a usable template still continues raw prompts.
    template: Result<Template, String>,
    markers: Markers,
}

impl Chat {
    pub fn new(file: &ModelFile, tokenizer: &Tokenizer) -> Result<Chat> {
        let template = match file.optional(TEMPLATE_KEY)? {
            Some(source) => Template::parse(source).map_err(|error| error.to_string()),
            None => Err("the model has none, so it can only continue a raw prompt".into()),
        };
        Ok(Chat { path: file.path().into(), template, markers: Markers::new(tokenizer) })
    }

    /// The conversation, up to where the assistant's next turn begins.
    pub fn tokens(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        let failure =
            |cause: &str| Error::Template { path: self.path.clone(), cause: markers::unescape(cause) };
        let template = self.template.as_ref().map_err(|cause| failure(cause))?;
        let spelling =
            |token: Option<u32>| String::from_utf8_lossy(&tokenizer.decode(token.as_slice())).into_owned();
        let message = |message: &Message| {
            context! { role => message.role.name(), content => self.markers.escape(&message.content) }
        };
        let variables = context! {
            messages => messages.iter().map(message).collect::<Vec<Value>>(),
            tools => (),
            add_generation_prompt => true,
            bos_token => spelling(tokenizer.bos()),
            eos_token => spelling(tokenizer.eos()),
        };
        let rendered = template.render(variables).map_err(|error| failure(&error.to_string()))?;
        Ok(markers::encode(tokenizer, &rendered))
    }
}
