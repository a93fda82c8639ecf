//! Tells thinking, answer and tool calls apart as a reply streams. Where its text is cut changes nothing.

use std::mem::take;

use super::Tool;
use super::calls::{self, CLOSE, Form, NoCall};
use crate::Event;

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

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// The model may yet open its thinking.
    BeforeThinking,
    Thinking,
    /// In thinking, after the start of a call. It is a real one only if the turn ends with the thinking open.
    CallInThinking,
    /// The answer may yet be a call with no tag.
    BeforeAnswer,
    BareCall,
    Answer,
    Call,
}

pub(crate) struct Parser {
    /// `None` if no tool was offered.
    form: Option<Form>,
    tools: Vec<Tool>,
    thinking: Thinking,
    state: State,
    /// Text whose meaning is not yet known.
    pending: String,
    /// How much of `pending` has been searched for the tag that ends this state.
    searched: usize,
    /// White space that is shown only if more text follows it, since it may be the framing of a tag.
    blank: String,
    /// Whether the thinking, and later the answer, has any text yet.
    has_text: bool,
    /// Whether nothing but white space has followed the latest call.
    is_after_call: bool,
    events: Vec<Event>,
}

impl Parser {
    /// `None` if the reply to `prompt` can be nothing but an answer.
    pub(super) fn new(prompt: &str, may_think: bool, form: Option<Form>, tools: &[Tool]) -> Option<Parser> {
        let form = form.filter(|_| !tools.is_empty());
        let thinking = match prompt.trim_end() {
            prompt if !may_think || prompt.ends_with(THINK_END) => Thinking::Never,
            prompt if prompt.ends_with(THINK) => Thinking::Open,
            _ => Thinking::Allowed,
        };
        (may_think || form.is_some()).then(|| Parser {
            thinking,
            form,
            tools: tools.to_vec(),
            state: match thinking {
                Thinking::Open => State::Thinking,
                // A model may think although it was asked not to.
                _ if may_think => State::BeforeThinking,
                _ => State::BeforeAnswer,
            },
            pending: String::new(),
            searched: 0,
            blank: String::new(),
            has_text: false,
            is_after_call: false,
            events: Vec::new(),
        })
    }

    pub(super) fn form(&self) -> Option<Form> {
        self.form
    }

    pub(super) fn thinking(&self) -> Thinking {
        self.thinking
    }

    /// Whether any parser [reads](Parser::reads) this marker.
    #[cfg(feature = "constraints")]
    pub fn is_tag(marker: &[u8]) -> bool {
        [THINK, THINK_END].iter().chain(&calls::TAGS).any(|tag| tag.as_bytes() == marker)
    }

    /// Whether the parser must see the marker of a control token, which a reply otherwise hides.
    pub fn reads(&self, marker: &[u8]) -> bool {
        let call_tags = if self.form.is_some() { &calls::TAGS[..] } else { &[] };
        [THINK, THINK_END].iter().chain(call_tags).any(|tag| tag.as_bytes() == marker)
    }

    pub fn push(&mut self, text: &str) -> impl Iterator<Item = Event> {
        self.pending.push_str(text);
        while let Some(state) = self.advance() {
            (self.state, self.searched) = (state, 0);
        }
        self.events.drain(..)
    }

    /// Settles what is pending. Unless the model itself ended its turn, an open call was cut off, and is text.
    pub fn end(&mut self, is_whole: bool) -> Vec<Event> {
        if self.state == State::CallInThinking && is_whole {
            (self.state, self.searched) = (State::Answer, 0);
            let mut events: Vec<Event> = self.push("").collect();
            events.extend(self.end(true));
            let as_thinking =
                |event| if let Event::Text(text) = event { Event::Reasoning(text) } else { event };
            return events.into_iter().map(as_thinking).collect();
        }
        let pending = take(&mut self.pending);
        let form = self.form.filter(|_| is_whole && matches!(self.state, State::Call | State::BareCall));
        match form.map(|form| form.parse(&pending, &self.tools)) {
            // With no closing tag, only the name tells a call from an answer that looks like one.
            Some(Ok(call)) if self.tools.iter().any(|tool| tool.name() == call.name) => {
                self.events.push(Event::ToolCall(call))
            }
            _ => {
                self.show(&pending);
                if self.has_text && !self.is_after_call && !self.is_thinking() && !self.blank.is_empty() {
                    self.events.push(Event::Text(take(&mut self.blank)));
                }
            }
        }
        take(&mut self.events)
    }

    /// Settles as much as it can in this state, and returns the next state if it gets there.
    fn advance(&mut self) -> Option<State> {
        let openers = self.form.map_or(&[][..], Form::openers);
        match self.state {
            State::BeforeThinking => match self.pending.trim_start() {
                start if start.starts_with(THINK) => {
                    self.pending = start[THINK.len()..].into();
                    Some(State::Thinking)
                }
                start => (!THINK.starts_with(start)).then_some(State::BeforeAnswer),
            },
            State::Thinking => Some(match self.show_until([THINK_END].iter().chain(openers))? {
                THINK_END => self.close_thinking(0),
                _ => State::CallInThinking,
            }),
            State::CallInThinking => self.search(THINK_END).map(|at| self.close_thinking(at)),
            State::BeforeAnswer if self.form == Some(Form::Llama) => {
                Some(if calls::opens_bare_call(&self.pending)? { State::BareCall } else { State::Answer })
            }
            State::BeforeAnswer => Some(State::Answer),
            State::BareCall => None,
            State::Answer => {
                // A call whose outer tag was never opened may still close it.
                let stray = (self.is_after_call
                    && CLOSE.starts_with(first(self.pending.trim_start(), CLOSE)))
                .then_some(&CLOSE);
                if self.show_until(openers.iter().chain(stray))? != CLOSE {
                    return Some(State::Call);
                }
                self.pending.drain(..CLOSE.len());
                self.blank.clear();
                Some(State::Answer)
            }
            State::Call => self.close_call(),
        }
    }

    fn close_thinking(&mut self, at: usize) -> State {
        let thought: String = self.pending.drain(..at + THINK_END.len()).collect();
        self.show(&thought[..at]);
        self.blank.clear();
        self.has_text = false;
        State::BeforeAnswer
    }

    fn close_call(&mut self) -> Option<State> {
        let (form, closer) = (self.form?, calls::closer(&self.pending));
        loop {
            let at = self.search(closer)?;
            let parsed = form.parse(&self.pending[..at], &self.tools);
            if parsed.as_ref().is_err_and(|why| *why == NoCall::Unfinished) {
                continue;
            }
            let text: String = self.pending.drain(..at + closer.len()).collect();
            match parsed {
                Ok(call) => {
                    self.blank.clear();
                    self.is_after_call = true;
                    self.events.push(Event::ToolCall(call));
                }
                Err(_) => self.show(&text),
            }
            return Some(State::Answer);
        }
    }

    /// The next `tag` in what is pending. No text is searched twice, however long a call grows.
    fn search(&mut self, tag: &str) -> Option<usize> {
        let found = self.pending[self.searched..].find(tag).map(|at| self.searched + at);
        let unsure = self.pending.floor_char_boundary(self.pending.len().saturating_sub(tag.len()));
        self.searched = found.map_or(unsure.max(self.searched), |at| at + tag.len());
        found
    }

    /// Shows the text before the first place where one of `tags` may start, and returns that tag if it is whole.
    fn show_until<'t>(
        &mut self,
        tags: impl Iterator<Item = &'t &'static str> + Clone,
    ) -> Option<&'static str> {
        let tag_at = |at: usize| {
            Some((at, *tags.clone().find(|tag| tag.starts_with(first(&self.pending[at..], tag)))?))
        };
        let (end, tag) = self.pending.match_indices('<').find_map(|(at, _)| tag_at(at)).unzip();
        let text: String = self.pending.drain(..end.unwrap_or(self.pending.len())).collect();
        self.show(&text);
        tag.filter(|tag| self.pending.starts_with(tag))
    }

    fn show(&mut self, text: &str) {
        let (body, blank) = text.split_at(text.trim_end().len());
        if !body.is_empty() {
            let mut shown = take(&mut self.blank) + body;
            if !self.has_text {
                shown = shown.trim_start_matches('\n').into();
            }
            (self.has_text, self.is_after_call) = (true, false);
            self.events.push(if self.is_thinking() { Event::Reasoning(shown) } else { Event::Text(shown) });
        }
        self.blank.push_str(blank);
    }

    fn is_thinking(&self) -> bool {
        matches!(self.state, State::Thinking | State::CallInThinking)
    }
}

/// As much of `text` as could be `tag`, in whole characters.
fn first<'a>(text: &'a str, tag: &str) -> &'a str {
    &text[..text.ceil_char_boundary(tag.len())]
}
