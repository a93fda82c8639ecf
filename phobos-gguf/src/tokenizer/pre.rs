//! Pre-tokenizers: how text is cut into the pieces that merging never crosses.

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input};

/// One value of `tokenizer.ggml.pre`.
pub(crate) struct PreTokenizer {
    /// The usual name first, then aliases.
    pub names: &'static [&'static str],
    /// Patterns as `tokenizer.json` spells them. Each cuts the pieces of the one before.
    pub patterns: &'static [&'static str],
    /// A piece that is itself in the vocabulary becomes that token, without merging.
    pub whole_pieces: bool,
    /// Whether prompts start with BOS when the file does not say.
    pub adds_bos: bool,
}

pub(crate) const DIGIT: &str = r"\p{N}";
pub(crate) const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const THREE_DIGITS: &str = r"\p{N}{1,3}";
const MINICPM5: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}+| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub(crate) const PRE_TOKENIZERS: &[PreTokenizer] = &[
    PreTokenizer { names: &["gpt-2"], patterns: &[GPT2], whole_pieces: false, adds_bos: false },
    PreTokenizer {
        names: &["llama-bpe", "llama3", "llama-v3"],
        patterns: &[LLAMA3],
        whole_pieces: true,
        adds_bos: true,
    },
    PreTokenizer { names: &["qwen2"], patterns: &[QWEN2], whole_pieces: false, adds_bos: false },
    PreTokenizer { names: &["qwen35"], patterns: &[QWEN35], whole_pieces: false, adds_bos: false },
    PreTokenizer { names: &["glm4"], patterns: &[LLAMA3], whole_pieces: true, adds_bos: false },
    PreTokenizer {
        names: &["minicpm5"],
        patterns: &[THREE_DIGITS, MINICPM5],
        whole_pieces: true,
        adds_bos: false,
    },
    PreTokenizer { names: &["smollm"], patterns: &[DIGIT, GPT2], whole_pieces: false, adds_bos: false },
];

impl PreTokenizer {
    pub(crate) fn named(name: &str) -> Option<&'static Self> {
        PRE_TOKENIZERS.iter().find(|pre| pre.names.contains(&name))
    }

    pub(crate) fn supported() -> String {
        PRE_TOKENIZERS.iter().map(|pre| pre.names[0]).collect::<Vec<_>>().join(", ")
    }
}

/// The patterns' shared ending: a run of white space, less its last character if a word follows. Look-ahead
/// needs a backtracking engine, so it becomes a second pattern whose matches are shortened in code.
const SPACE_RUN: &str = r"|\s+(?!\S)|\s+";

/// One compiled pattern.
pub(super) struct Splitter(Regex);

impl Splitter {
    pub(super) fn new(pattern: &str) -> Self {
        let patterns = match pattern.strip_suffix(SPACE_RUN) {
            Some(words) => vec![words, r"\s+"],
            None => vec![pattern],
        };
        Self(Regex::new_many(&patterns).expect("the built-in patterns are valid"))
    }

    /// Cuts `text` into matches and the stretches between them.
    pub(super) fn split<'t>(&self, mut text: &'t str) -> impl Iterator<Item = &'t str> {
        std::iter::from_fn(move || {
            let (piece, rest) = text.split_at(self.first_piece_len(text));
            text = rest;
            (!piece.is_empty()).then_some(piece)
        })
    }

    fn first_piece_len(&self, text: &str) -> usize {
        let Some(found) = self.0.search_half(&Input::new(text).anchored(Anchored::Yes)) else {
            return self.0.find(text).map_or(text.len(), |next| next.start());
        };
        let end = found.offset();
        let is_space_run = found.pattern().as_usize() == 1;
        match text[..end].char_indices().next_back() {
            Some((last, _)) if is_space_run && last > 0 && end < text.len() => last,
            _ => end,
        }
    }
}
