//! Turns the bytes of tokens into text that is safe to show. Where the tokens were cut never changes it.

use std::ops::Range;

pub(crate) struct TextStream {
    stops: Vec<String>,
    /// The first bytes of a character that the next token may complete.
    partial: Vec<u8>,
    /// Text not yet taken.
    text: String,
    /// The markers in it, which stop strings see and the reader does not.
    hidden: Vec<Range<usize>>,
    /// The length of all the text so far, with what was taken.
    length: usize,
    ended: bool,
    stopped: bool,
}

impl TextStream {
    pub fn new(stops: Vec<String>) -> TextStream {
        TextStream {
            stops,
            partial: Vec::new(),
            text: String::new(),
            hidden: Vec::new(),
            length: 0,
            ended: false,
            stopped: false,
        }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.partial.extend_from_slice(bytes);
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        self.decode(self.partial.len() - if may_complete { tail.len() } else { 0 });
    }

    /// For a stream that is given whole characters alone. Text that nothing holds back passes with no copy.
    pub fn push_text(&mut self, text: String) {
        if self.text.is_empty() && self.stops.is_empty() {
            self.length += text.len();
            self.text = text
        } else {
            self.push(text.as_bytes())
        }
    }

    /// Whether a stop string can overlap `marker`.
    pub fn may_stop_at(&self, marker: &[u8]) -> bool {
        let starts_in =
            |a: &[u8], b: &[u8]| (0..b.len()).any(|at| a.starts_with(&b[at..]) || b[at..].starts_with(a));
        self.stops.iter().any(|stop| starts_in(stop.as_bytes(), marker) || starts_in(marker, stop.as_bytes()))
    }

    /// Adds a control token's marker, which may be part of a stop string but is never shown.
    pub fn push_hidden(&mut self, marker: &[u8]) {
        let marker = String::from_utf8_lossy(marker);
        self.hidden.push(self.text.len()..self.text.len() + marker.len());
        self.push(marker.as_bytes());
    }

    /// How many bytes of text there have been, with those of a character that is still to be completed.
    pub fn position(&self) -> usize {
        self.length + self.partial.len()
    }

    /// Releases what was held back in case more came.
    pub fn end(&mut self) {
        self.decode(self.partial.len());
        self.ended = true;
    }

    /// Whether a stop string has appeared. The text ends just before it.
    pub fn stopped(&self) -> bool {
        self.stopped
    }

    /// The text that can no longer turn out to be part of a stop string, if there is any.
    pub fn take(&mut self) -> Option<String> {
        let opens_a_stop =
            |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.text[start..]));
        let held = self.text.char_indices().map(|(start, _)| start).find(opens_a_stop);
        let end = held.filter(|_| !self.ended && !self.stopped).unwrap_or(self.text.len());
        let rest = self.text.split_off(end);
        let mut taken = std::mem::replace(&mut self.text, rest);
        for marker in self.hidden.iter_mut().rev() {
            taken.drain(marker.start.min(taken.len())..marker.end.min(taken.len()));
            *marker = marker.start.saturating_sub(end)..marker.end.saturating_sub(end);
        }
        self.hidden.retain(|marker| !marker.is_empty() && marker.start < self.text.len());
        Some(taken).filter(|text| !text.is_empty())
    }

    fn decode(&mut self, count: usize) {
        if self.stopped {
            return;
        }
        let text = String::from_utf8_lossy(&self.partial[..count]);
        self.length += text.len();
        self.text.push_str(&text);
        self.partial.drain(..count);
        // The stop that ends first wins, as it would if the text came a character at a time.
        let matches =
            self.stops.iter().filter_map(|stop| self.text.find(stop).map(|at| (at + stop.len(), at)));
        if let Some((_, start)) = matches.min() {
            self.text.truncate(start);
            self.stopped = true;
        }
    }
}
