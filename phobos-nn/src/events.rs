//! From the bytes of a reply's tokens to what its reader gets.

use std::collections::VecDeque;

use crate::chat::Parser;
use crate::text::TextStream;
use crate::{Message, ToolCall};

/// A part of a reply. No text is empty or ends within a character.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A piece of the answer.
    Text(String),
    /// A piece of the thinking that comes before it.
    Reasoning(String),
    /// A whole call, as soon as the model has closed it.
    ToolCall(ToolCall),
}

pub(crate) struct EventStream {
    /// Joins bytes into characters for the parser.
    characters: TextStream,
    parser: Option<Parser>,
    /// Stop strings apply here, so that they cut neither the thinking nor a call.
    answer: TextStream,
    ready: VecDeque<Event>,
    has_calls: bool,
    goes_on_after_call: bool,
    /// The events that were taken, put together.
    message: Message,
}

impl EventStream {
    /// With no parser, all text is the answer.
    pub fn new(parser: Option<Parser>, stops: Vec<String>, goes_on_after_call: bool) -> EventStream {
        EventStream {
            characters: TextStream::new(Vec::new()),
            parser,
            answer: TextStream::new(stops),
            ready: VecDeque::new(),
            has_calls: false,
            goes_on_after_call,
            message: Message::assistant(""),
        }
    }

    /// Adds a token's bytes. A control token is hidden, unless it is one of the parser's tags.
    pub fn push(&mut self, bytes: &[u8], is_control: bool) {
        if !is_control || self.parser.as_ref().is_some_and(|parser| parser.reads(bytes)) {
            self.characters.push(bytes);
            self.parse(None);
        }
    }

    /// Releases what was held back in case more came. The reply `is_whole` if the model itself ended it.
    pub fn end(&mut self, is_whole: bool) {
        self.characters.end();
        self.parse(Some(is_whole));
        self.answer.end();
        self.ready.extend(self.answer.take().map(Event::Text));
    }

    /// Whether the reply ends here: before a stop string, or after the one call that it may have.
    pub fn stopped(&self) -> bool {
        self.answer.stopped() || self.has_calls && !self.goes_on_after_call
    }

    /// Whether there is nothing to [`take`](Self::take).
    pub fn is_empty(&self) -> bool {
        self.ready.is_empty()
    }

    pub fn has_calls(&self) -> bool {
        self.has_calls
    }

    pub fn message(&self) -> &Message {
        &self.message
    }

    pub fn take(&mut self) -> Option<Event> {
        let event = self.ready.pop_front()?;
        match &event {
            Event::Text(text) => self.message.content += text,
            Event::Reasoning(text) => self.message.reasoning += text,
            Event::ToolCall(call) => self.message.tool_calls.push(call.clone()),
        }
        Some(event)
    }

    fn parse(&mut self, ending: Option<bool>) {
        let text = self.characters.take().unwrap_or_default();
        let Some(mut parser) = self.parser.take() else { return self.queue(Event::Text(text)) };
        parser.push(&text).for_each(|event| self.queue(event));
        ending.into_iter().flat_map(|is_whole| parser.end(is_whole)).for_each(|event| self.queue(event));
        self.parser = Some(parser);
    }

    fn queue(&mut self, event: Event) {
        match event {
            _ if self.stopped() => {}
            Event::Text(text) => {
                self.answer.push_text(text);
                self.ready.extend(self.answer.take().map(Event::Text));
            }
            Event::ToolCall(_) => {
                if !self.goes_on_after_call {
                    self.answer.end();
                    self.ready.extend(self.answer.take().map(Event::Text));
                }
                self.has_calls = true;
                self.ready.push_back(event);
            }
            Event::Reasoning(_) => self.ready.push_back(event),
        }
    }
}
