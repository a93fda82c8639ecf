//! Looks ahead in a reply that is still being written.

/// Keeps a name that never ends from being read again and again.
pub(super) const MAX_NAME_BYTES: usize = 256;

/// The text so far is too short to tell.
pub(super) struct Incomplete;

pub(super) type Step<T> = Result<T, Incomplete>;

#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    pub text: &'a str,
    pub at: usize,
    /// Whether the model has ended its turn, so that nothing is [`Incomplete`].
    pub is_final: bool,
}

impl<'a> Cursor<'a> {
    pub fn at(self, at: usize) -> Cursor<'a> {
        Cursor { at, ..self }
    }

    pub fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    pub fn skip_space(&mut self) {
        self.at = self.text.len() - self.rest().trim_start().len();
    }

    /// What running out of text means: `result` at the end of the turn.
    pub fn ran_out<T>(&self, result: T) -> Step<T> {
        if self.is_final { Ok(result) } else { Err(Incomplete) }
    }

    /// Moves past white space and `tag`, if that comes next. An empty tag always does.
    pub fn eat(&mut self, tag: &str) -> Step<bool> {
        let mut ahead = *self;
        for word in tag.split_whitespace() {
            ahead.skip_space();
            for expected in word.chars() {
                match ahead.rest().chars().next() {
                    None => return self.ran_out(false),
                    Some(found) if found == expected || (found, expected) == ('\'', '"') => {
                        ahead.at += found.len_utf8()
                    }
                    Some(_) => return Ok(false),
                }
            }
        }
        *self = ahead;
        Ok(true)
    }

    pub fn sees(mut self, tag: &str) -> Step<bool> {
        self.eat(tag)
    }

    /// Whether only white space is left of the turn.
    pub fn is_at_end(self) -> Step<bool> {
        if self.rest().trim_start().is_empty() { self.ran_out(true) } else { Ok(false) }
    }

    /// Reads a name whose characters are `allowed`, and the `tag` after it.
    pub fn name(&mut self, allowed: impl Fn(char) -> bool, tag: &str) -> Step<Option<&'a str>> {
        self.skip_space();
        let closer = tag.trim_start().chars().next();
        let is_end = |c: char| !allowed(c) || Some(c) == closer || (c, closer) == ('\'', Some('"'));
        let rest = self.rest();
        let window = &rest[..rest.ceil_char_boundary(MAX_NAME_BYTES + 1)];
        let length = match window.find(is_end) {
            Some(length) => length,
            None if window.len() > MAX_NAME_BYTES => return Ok(None),
            None => self.ran_out(window.len())?,
        };
        self.at += length;
        Ok((length > 0 && self.eat(tag)?).then(|| rest[..length].trim_end()))
    }

    /// Moves to the next character that one of `tags` starts with, or else to the end, and says which.
    pub fn seek(&mut self, tags: impl Iterator<Item = &'static str> + Clone) -> bool {
        let found = self.rest().find(|c| tags.clone().any(|tag| tag.trim_start().starts_with(c)));
        self.at = found.map_or(self.text.len(), |offset| self.at + offset);
        found.is_some()
    }

    pub fn skip_character(&mut self) {
        self.at = self.text.ceil_char_boundary(self.at + 1);
    }
}
