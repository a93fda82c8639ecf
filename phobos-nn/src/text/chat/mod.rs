//! From messages to tokens by the model's own chat template, and from a reply back to a message.

mod calls;
mod cursor;
mod forms;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod grammar;
mod jinja;
mod literal;
mod markers;
mod message;
mod parser;
mod prefill;
mod strict;
mod template;
#[cfg(test)]
mod tests;
mod tool;
pub(crate) mod variables;
mod window;

use std::path::PathBuf;

use phobos_gguf::{ModelFile, Tokenizer};

pub(crate) use self::grammar::of_reply as grammar_of_reply;
use self::markers::Markers;
pub use self::message::{Message, Role, ToolCall};
pub(crate) use self::parser::Parser;
use self::prefill::Prefill;
use self::template::{ChatTemplate, Renderer};
pub use self::tool::{Tool, ToolChoice};
use self::variables::{GENERATION_PROMPT, Variables};
pub(crate) use self::window::fit;
use crate::text::encoder::Encoder;
use crate::text::options::TextOptions;
use crate::{Error, Result, host};

const TEMPLATE_KEYS: [&str; 2] = ["tokenizer.chat_template", "tokenizer.chat_template.default"];
const TOOL_TEMPLATE_KEY: &str = "tokenizer.chat_template.tool_use";
/// About how many copies of the messages there are at once, as they are escaped, rendered and unescaped.
const TEXT_COPIES: usize = 6;

/// What a reply starts from.
pub(crate) struct Prompt {
    pub tokens: Vec<u32>,
    /// Unless the reply is a whole answer and nothing else.
    pub parser: Option<Parser>,
    /// The messages that were left out.
    pub dropped: usize,
}

pub(crate) struct Chat {
    path: PathBuf,
    /// A model without a usable one still continues raw prompts.
    template: Option<ChatTemplate>,
    /// Takes its place where tools are offered.
    tool_template: Option<ChatTemplate>,
    markers: Markers,
}

fn default_template(file: &ModelFile) -> Result<Option<&str>> {
    Ok(file.optional(TEMPLATE_KEYS[0])?.or(file.optional(TEMPLATE_KEYS[1])?))
}

pub(crate) fn has_template(file: &ModelFile) -> Result<bool> {
    Ok(default_template(file)?.or(file.optional(TOOL_TEMPLATE_KEY)?).is_some())
}

impl Chat {
    pub fn new(file: &ModelFile, tokenizer: &Tokenizer) -> Result<Chat> {
        Ok(Chat {
            path: file.path().into(),
            template: default_template(file)?.map(ChatTemplate::new),
            tool_template: file.optional(TOOL_TEMPLATE_KEY)?.map(ChatTemplate::new),
            markers: Markers::new(tokenizer),
        })
    }

    /// The conversation up to where the model is to write.
    pub fn prompt(&self, encoder: Encoder, messages: &[Message], options: &TextOptions) -> Result<Prompt> {
        let failure =
            |cause: &str| Error::Template { path: self.path.clone(), cause: markers::unescape(cause) };
        let (tools, variables) = (options.offered_tools()?, Variables::new(options)?);
        let [plain, for_tools] = [&self.template, &self.tool_template].map(Option::as_ref);
        let chosen = if tools.is_empty() { plain.or(for_tools) } else { for_tools.or(plain) };
        let chosen =
            chosen.ok_or_else(|| failure("the model has none, so it can only continue a raw prompt"))?;
        let (template, form) = (chosen.parsed()?.as_ref().map_err(|cause| failure(cause))?, chosen.form);
        if !tools.is_empty() && form.is_none() {
            return Err(failure("it has no tool calls in a form that Phobos reads"));
        }
        // Templates trim messages, and leave out the thinking in an assistant's.
        let printed = |message: &Message| match message.role {
            Role::Assistant => {
                message.content.rsplit(parser::THINK_END).next().map_or(0, |text| text.trim().len())
            }
            _ => message.content.trim().len(),
        };
        encoder.check_length(messages.iter().map(printed).sum())?;
        literal::require_room(
            messages.iter().flat_map(|message| &message.tool_calls).map(|call| &*call.arguments),
        )?;
        let bytes: usize =
            messages.iter().map(|message| message.content.len() + message.reasoning.len()).sum();
        host::require_margin((TEXT_COPIES * bytes) as u64, "rendering the chat")?;

        let (tokenizer, markers) = (encoder.tokenizer, &self.markers);
        let renderer = Renderer { template, form, tokenizer, markers, tools, variables: &variables };
        let (last, history) = messages.split_last().expect("a chat has a message");
        let continues = Prefill::is_wanted(last, &variables)?;
        let prefill = Prefill::new(last, chosen.may_think).filter(|_| continues);
        let rendered = match prefill {
            Some(prefill) => renderer.continued(history, prefill),
            None if continues => renderer.closed(history, true),
            None => renderer.closed(messages, variables.flag(GENERATION_PROMPT).unwrap_or(true)),
        };
        let rendered = rendered.map_err(|error| failure(&error.to_string()))?;
        if rendered.is_empty() {
            return Err(failure("it writes nothing for these messages"));
        }
        let tokens = markers::encode(encoder, &rendered)?;
        let parser = match prefill {
            Some(prefill) => Some(Parser::after(prefill, form, tools)),
            None => Parser::new(&rendered, chosen.may_think, form, tools),
        };
        Ok(Prompt { tokens, parser, dropped: 0 })
    }
}
