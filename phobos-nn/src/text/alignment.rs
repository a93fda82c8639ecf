//! Which of a reply's tokens spell which bytes of its answer.

use std::ops::Range;

/// A token's part of the answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AnswerToken {
    /// Its place among all the reply's tokens, and so in [`Reply::logprobs`](crate::Reply::logprobs).
    pub index: usize,
    /// Its bytes in the content of [`Reply::message`](crate::Reply::message), which follow those of the token before.
    /// They may start or end within a character, and leave out what it spells of a tag or a stop string.
    pub bytes: Range<usize>,
}

#[derive(Default)]
pub(crate) struct Alignment {
    /// Where each token ends in the reply's whole text, which has the thinking and the calls too.
    ends: Vec<usize>,
    tokens: Vec<AnswerToken>,
    /// Whether more of the last of `tokens` may turn out to be answer.
    last_may_grow: bool,
}

impl Alignment {
    pub fn add_token(&mut self, end: usize) {
        self.ends.push(end);
    }

    /// Notes that these bytes of the whole text come next in the answer.
    pub fn add_answer(&mut self, mut text: Range<usize>) {
        while !text.is_empty() {
            // The replacement of a broken character at the very end may be longer than what it replaces.
            let index = self.ends.partition_point(|&end| end <= text.start);
            let (index, end) = match self.ends.get(index) {
                Some(&end) => (index, end),
                None => (self.ends.partition_point(|end| Some(end) < self.ends.last()), usize::MAX),
            };
            let length = end.min(text.end) - text.start;
            let start = self.tokens.last().map_or(0, |last| last.bytes.end);
            match self.tokens.last_mut() {
                Some(last) if last.index == index => last.bytes.end += length,
                _ => self.tokens.push(AnswerToken { index, bytes: start..start + length }),
            }
            self.last_may_grow = end > text.end;
            text.start += length;
        }
    }

    /// The answer has `length` bytes in the end, which leaves out a stop string.
    pub fn end(&mut self, length: usize) {
        self.tokens.retain(|token| token.bytes.start < length);
        self.tokens.last_mut().into_iter().for_each(|last| last.bytes.end = length);
        self.last_may_grow = false;
    }

    /// The tokens that are settled, and lie in the answer's first `length` bytes.
    pub fn within(&self, length: usize) -> &[AnswerToken] {
        let settled = &self.tokens[..self.tokens.len() - usize::from(self.last_may_grow)];
        &settled[..settled.partition_point(|token| token.bytes.end <= length)]
    }
}
