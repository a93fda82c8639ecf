//! Keeps a message's text as text, even where it spells a control token.
//!
//! Nothing in a rendered template says which parts came from messages. So before rendering, the first
//! character of every marker in a message is replaced by an escape. The markers left in the result are
//! the template's own, and the text between them is unescaped and tokenized as plain text.

use std::fmt::Write;

use phobos_gguf::Tokenizer;

use crate::Result;
use crate::text::encoder::Encoder;

/// Stands on both sides of an escaped character's number. Unicode reserves it for a program's own use.
pub(super) const ESCAPE: char = '\u{FDD0}';

/// The spellings of the control tokens, sorted.
pub(super) struct Markers(Vec<Box<[u8]>>);

impl Markers {
    pub fn new(tokenizer: &Tokenizer) -> Markers {
        let controls = (0..tokenizer.vocab_size() as u32).filter(|&id| tokenizer.is_control(id));
        let mut markers: Vec<Box<[u8]>> = controls.map(|id| tokenizer.token_bytes(id).into()).collect();
        markers.retain(|marker| !marker.is_empty());
        markers.sort_unstable();
        Markers(markers)
    }

    pub fn escape(&self, text: &str) -> String {
        let trimmed_end = text.trim_end().len();
        let mut escaped = String::with_capacity(text.len());
        for (at, character) in text.char_indices() {
            // Templates trim messages, so trailing space may or may not be there.
            let end = if at < trimmed_end { trimmed_end } else { text.len() };
            if character == ESCAPE || self.may_begin(&text.as_bytes()[at..end]) {
                _ = write!(escaped, "{ESCAPE}{}{ESCAPE}", u32::from(character));
            } else {
                escaped.push(character);
            }
        }
        escaped
    }

    /// Whether `text` starts with a marker, or with part of one that the next message could complete.
    fn may_begin(&self, text: &[u8]) -> bool {
        let mut candidates = &self.0[..];
        for (depth, &byte) in text.iter().enumerate() {
            candidates = &candidates[candidates.partition_point(|marker| marker[depth] < byte)..];
            candidates = &candidates[..candidates.partition_point(|marker| marker[depth] == byte)];
            match candidates.first() {
                None => return false,
                Some(shortest) if shortest.len() == depth + 1 => return true,
                Some(_) => {}
            }
        }
        true
    }
}

/// Tokenizes a template's output, whose messages were escaped.
pub(super) fn encode(encoder: Encoder, rendered: &str) -> Result<Vec<u32>> {
    let (mut tokens, mut start) = (Vec::new(), 0);
    for (marker, token) in encoder.tokenizer.find_control(rendered.as_bytes()) {
        encoder.append(&unescape(&rendered[start..marker.start]), &mut tokens)?;
        tokens.push(token);
        start = marker.end;
    }
    encoder.append(&unescape(&rendered[start..]), &mut tokens)?;
    Ok(tokens)
}

pub(super) fn unescape(text: &str) -> String {
    let (mut plain, mut rest) = (String::with_capacity(text.len()), text);
    while let Some((before, after)) = rest.split_once(ESCAPE) {
        plain.push_str(before);
        let escaped = |(number, tail): (&str, _)| Some((char::from_u32(number.parse().ok()?)?, tail));
        // A template that slices a message can cut an escape in two.
        let (character, tail) = after.split_once(ESCAPE).and_then(escaped).unzip();
        plain.extend(character);
        rest = tail.unwrap_or(after);
    }
    plain + rest
}
