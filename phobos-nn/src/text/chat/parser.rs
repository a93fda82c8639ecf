//! Tells thinking, answer and tool calls apart as a reply streams. Where its text is cut changes nothing.

use std::collections::VecDeque;

use super::Tool;
use super::calls::{CallReader, Offer};
use super::cursor::{Cursor, Incomplete, Step};
use super::forms::Form;
use super::prefill::Prefill;
use crate::text::events::Event;

pub(super) const THINK: &str = "<think>";
pub(super) const THINK_END: &str = "</think>";

/// Where a prompt leaves the model.
#[derive(Clone, Copy)]
pub(super) enum Thinking {
    /// The model has no thinking, or the prompt has closed it.
    Never,
    Allowed,
    Open,
}

enum State {
    /// The model may yet open its thinking.
    BeforeThinking,
    Thinking,
    /// In thinking, after the start of a call. It is a real one only if the turn ends with the thinking open.
    CallInThinking {
        searched: usize,
    },
    /// The answer may yet be a call with no tag.
    BeforeAnswer,
    Answer,
    Call(Box<CallReader>),
}

pub(crate) struct Parser {
    /// `None` if no tool was offered.
    offer: Option<Offer>,
    thinking: Thinking,
    state: State,
    /// The reply so far, after the `prefilled` bytes that the prompt gave, which are not shown again.
    text: String,
    prefilled: usize,
    /// The meaning of the text is known up to here.
    settled: usize,
    /// The white space from here to there is shown only if more text follows, since it may be the framing of a tag.
    shown: usize,
    is_thinking: bool,
    /// Whether the thinking, and later the answer, has any text yet.
    has_text: bool,
    /// Whether nothing but white space has followed the latest call.
    is_after_call: bool,
    /// Each with the place in the reply where its text starts.
    events: VecDeque<(Event, usize)>,
}

impl Parser {
    /// `None` if the reply to `prompt` can be nothing but an answer.
    pub(super) fn new(
        prompt: &str,
        may_think: bool,
        form: Option<&'static Form>,
        tools: &[Tool],
    ) -> Option<Parser> {
        let thinking = match prompt.trim_end() {
            prompt if !may_think || prompt.ends_with(THINK_END) => Thinking::Never,
            prompt if prompt.ends_with(THINK) => Thinking::Open,
            _ => Thinking::Allowed,
        };
        // A model may think although it was asked not to.
        Some(Parser::start(thinking, may_think, form, tools))
            .filter(|parser| may_think || parser.offer.is_some())
    }

    /// For a reply that goes on from `prefill`, which may end inside a call.
    pub(super) fn after(prefill: Prefill, form: Option<&'static Form>, tools: &[Tool]) -> Parser {
        let thinking = if prefill.answer.is_some() { Thinking::Never } else { Thinking::Open };
        let mut parser =
            Parser { prefilled: prefill.unfinished().len(), ..Parser::start(thinking, false, form, tools) };
        parser.push(prefill.unfinished());
        parser.events.clear();
        parser
    }

    fn start(thinking: Thinking, may_think: bool, form: Option<&'static Form>, tools: &[Tool]) -> Parser {
        Parser {
            offer: form.filter(|_| !tools.is_empty()).map(|form| Offer { form, tools: tools.to_vec() }),
            thinking,
            state: match thinking {
                Thinking::Open => State::Thinking,
                _ if may_think => State::BeforeThinking,
                _ => State::BeforeAnswer,
            },
            text: String::new(),
            prefilled: 0,
            settled: 0,
            shown: 0,
            is_thinking: matches!(thinking, Thinking::Open),
            has_text: false,
            is_after_call: false,
            events: VecDeque::new(),
        }
    }

    pub(super) fn form(&self) -> Option<&'static Form> {
        self.offer.as_ref().map(|offer| offer.form)
    }

    pub(super) fn thinking(&self) -> Thinking {
        self.thinking
    }

    /// What the prompt gave of the answer, and the part of that which is an unfinished call.
    pub(super) fn prefilled_answer(&self) -> [&str; 2] {
        let call = if matches!(self.state, State::Call(_)) { &self.text[self.settled..] } else { "" };
        if self.is_thinking { [""; 2] } else { [&self.text, call] }
    }

    /// Whether any parser [reads](Parser::reads) this marker.
    #[cfg(feature = "constraints")]
    pub fn is_tag(marker: &[u8]) -> bool {
        is_tag_of(marker, super::forms::FORMS)
    }

    /// Whether the parser must see the marker of a control token, which a reply otherwise hides.
    pub fn reads(&self, marker: &[u8]) -> bool {
        is_tag_of(marker, self.form())
    }

    pub fn take(&mut self) -> Option<(Event, usize)> {
        self.events.pop_front()
    }

    pub fn push(&mut self, text: &str) {
        self.text.push_str(text);
        // White space can wait for what follows it. So a long run of it is read a few times, and not at each token.
        if !text.trim_start().is_empty() {
            while self.advance(false).is_ok() {}
        }
    }

    /// Settles what is pending. Unless the model itself ended its turn, an open call was cut off, and is text.
    pub fn end(&mut self, is_whole: bool) {
        if is_whole && matches!(self.state, State::CallInThinking { .. }) {
            self.state = State::Answer;
        }
        while self.advance(is_whole).is_ok() {}
        self.show_all();
    }

    /// Shows the part of the answer that it holds back, unless the model is thinking or in a call, and says which.
    pub fn flush(&mut self) -> bool {
        while self.advance(false).is_ok() {}
        let is_in_answer = !self.is_thinking && !matches!(self.state, State::Call(_));
        if is_in_answer && (self.has_text || !self.text[self.settled..].trim_start().is_empty()) {
            self.state = State::Answer;
            self.show_all();
        }
        is_in_answer
    }

    /// Settles as much as it can in this state, and succeeds if it gets to another.
    fn advance(&mut self, is_final: bool) -> Step<()> {
        let mut cursor = Cursor { text: &self.text, at: self.settled, is_final };
        let form = self.form();
        let openers = form.into_iter().flat_map(Form::openers);
        self.state = match &mut self.state {
            State::BeforeThinking if cursor.eat(THINK)? => {
                self.skip_to(cursor.at);
                self.is_thinking = true;
                State::Thinking
            }
            State::BeforeThinking => State::BeforeAnswer,
            State::Thinking => match self.show_until([THINK_END].into_iter().chain(openers), is_final)? {
                THINK_END => self.close_thinking(self.settled),
                _ => State::CallInThinking { searched: self.settled },
            },
            State::CallInThinking { searched } => match self.text[*searched..].find(THINK_END) {
                Some(offset) => {
                    let at = *searched + offset;
                    self.close_thinking(at)
                }
                None => {
                    let unsure =
                        self.text.floor_char_boundary(self.text.len().saturating_sub(THINK_END.len()));
                    *searched = unsure.max(*searched);
                    return Err(Incomplete);
                }
            },
            State::BeforeAnswer => match &self.offer {
                Some(offer) if offer.starts_bare_call(cursor)? => {
                    State::Call(Box::new(CallReader::new(cursor.at, true)))
                }
                _ => State::Answer,
            },
            State::Answer => {
                // A call whose outer tag was never opened may still close it.
                let closer = form.map_or("", |form| form.wrapper[1]);
                if self.is_after_call && !closer.is_empty() && cursor.eat(closer)? {
                    self.skip_to(cursor.at);
                }
                self.show_until(openers, is_final)?;
                State::Call(Box::new(CallReader::new(self.settled, false)))
            }
            State::Call(reader) => {
                match reader.read(self.offer.as_ref().expect("only an offer opens a call"), cursor)? {
                    (end, None) => self.show(end),
                    (end, Some(call)) => {
                        self.events
                            .push_back((Event::ToolCall(call), self.settled.saturating_sub(self.prefilled)));
                        self.skip_to(end);
                        self.is_after_call = true;
                    }
                }
                State::Answer
            }
        };
        Ok(())
    }

    fn close_thinking(&mut self, at: usize) -> State {
        self.show(at);
        self.skip_to(at + THINK_END.len());
        (self.is_thinking, self.has_text) = (false, false);
        State::BeforeAnswer
    }

    /// Shows the text before the first place where one of `tags` may start, and returns that tag if it is whole.
    fn show_until(
        &mut self,
        tags: impl Iterator<Item = &'static str> + Clone,
        is_final: bool,
    ) -> Step<&'static str> {
        let mut cursor = Cursor { text: &self.text, at: self.settled, is_final };
        let found = loop {
            if !cursor.seek(tags.clone()) {
                break Err(Incomplete);
            }
            match tags.clone().find_map(|tag| cursor.sees(tag).map(|seen| seen.then_some(tag)).transpose()) {
                Some(found) => break found,
                None => cursor.skip_character(),
            }
        };
        self.show(cursor.at);
        found
    }

    fn skip_to(&mut self, at: usize) {
        (self.settled, self.shown) = (at, at);
    }

    /// Settles the text up to `end` as thinking or answer.
    fn show(&mut self, end: usize) {
        let body = self.text[self.settled..end].trim_end().len();
        if body > 0 {
            if !self.has_text {
                self.shown = end - self.text[self.shown..end].trim_start_matches('\n').len();
            }
            (self.has_text, self.is_after_call) = (true, false);
            self.emit(self.settled + body);
        }
        self.settled = end;
    }

    /// With the white space at the end of an answer.
    fn show_all(&mut self) {
        self.show(self.text.len());
        if self.has_text && !self.is_after_call && !self.is_thinking {
            self.emit(self.text.len());
        }
    }

    fn emit(&mut self, end: usize) {
        let start = self.shown.max(self.prefilled);
        if start < end {
            let event = if self.is_thinking { Event::Reasoning } else { Event::Text };
            self.events.push_back((event(self.text[start..end].into()), start - self.prefilled));
        }
        self.shown = end;
    }
}

fn is_tag_of(marker: &[u8], forms: impl IntoIterator<Item = &'static Form>) -> bool {
    str::from_utf8(marker).is_ok_and(|marker| {
        [THINK, THINK_END].contains(&marker) || forms.into_iter().any(|form| form.has_marker(marker))
    })
}
