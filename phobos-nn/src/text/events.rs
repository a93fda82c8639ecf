//! From the bytes of a reply's tokens to what its reader gets.

use std::collections::VecDeque;

use crate::text::alignment::{Alignment, AnswerToken};
use crate::text::chat::{Message, Parser, ToolCall, ToolChoice};
use crate::text::options::TextOptions;
use crate::text::stream::TextStream;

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
    /// The bytes of text that have left `characters`, and `answer`.
    parsed: usize,
    answered: usize,
    /// Only if log-probabilities are wanted.
    alignment: Option<Alignment>,
    ready: VecDeque<Event>,
    has_calls: bool,
    goes_on_after_call: bool,
    /// The events that were taken, put together.
    message: Message,
}

impl EventStream {
    /// With no parser, all text is the answer.
    pub fn new(parser: Option<Parser>, options: &TextOptions) -> EventStream {
        EventStream {
            characters: TextStream::new(Vec::new()),
            parser,
            answer: TextStream::new(options.stops.clone()),
            parsed: 0,
            answered: 0,
            alignment: options.aligns_tokens.then(Alignment::default),
            ready: VecDeque::new(),
            has_calls: false,
            goes_on_after_call: options.parallel_calls
                && !matches!(options.tool_choice, ToolChoice::Named(_)),
            message: Message::assistant(""),
        }
    }

    /// Adds a token's bytes. A control token is hidden, unless it is one of the parser's tags.
    pub fn push(&mut self, bytes: &[u8], is_control: bool) {
        let is_hidden = is_control && !self.parser.as_ref().is_some_and(|parser| parser.reads(bytes));
        if !is_hidden {
            self.characters.push(bytes);
        }
        self.alignment.iter_mut().for_each(|alignment| alignment.add_token(self.characters.position()));
        if !is_hidden {
            self.parse(None);
        } else if !self.stopped()
            && self.answer.may_stop_at(bytes)
            && self.parser.as_mut().is_none_or(Parser::flush)
        {
            self.queue_parsed();
            self.answer.push_hidden(bytes);
            self.queue_answer();
        }
    }

    /// Releases what was held back in case more came. The reply `is_whole` if the model itself ended it.
    pub fn end(&mut self, is_whole: bool) {
        self.characters.end();
        self.parse(Some(is_whole));
        self.end_answer();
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

    pub fn answer_tokens(&self) -> &[AnswerToken] {
        self.alignment.as_ref().map_or(&[], |alignment| alignment.within(self.message.content.len()))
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
        let at = self.parsed;
        self.parsed += text.len();
        let Some(parser) = &mut self.parser else { return self.queue(Event::Text(text), at) };
        parser.push(&text);
        ending.into_iter().for_each(|is_whole| parser.end(is_whole));
        self.queue_parsed();
    }

    fn queue_parsed(&mut self) {
        while let Some((event, at)) = self.parser.as_mut().and_then(Parser::take) {
            self.queue(event, at);
        }
    }

    /// The event's text starts `at` so many bytes into the reply's.
    fn queue(&mut self, event: Event, at: usize) {
        match event {
            _ if self.stopped() => {}
            Event::Text(text) => {
                self.alignment.iter_mut().for_each(|alignment| alignment.add_answer(at..at + text.len()));
                self.answer.push_text(text);
                self.queue_answer();
            }
            Event::ToolCall(_) => {
                if !self.goes_on_after_call {
                    self.end_answer();
                }
                self.has_calls = true;
                self.ready.push_back(event);
            }
            Event::Reasoning(_) => self.ready.push_back(event),
        }
    }

    fn end_answer(&mut self) {
        self.answer.end();
        self.queue_answer();
        self.alignment.iter_mut().for_each(|alignment| alignment.end(self.answered));
    }

    fn queue_answer(&mut self) {
        if let Some(text) = self.answer.take() {
            self.answered += text.len();
            self.ready.push_back(Event::Text(text));
        }
        if self.answer.stopped() {
            self.alignment.iter_mut().for_each(|alignment| alignment.end(self.answered));
        }
    }
}
