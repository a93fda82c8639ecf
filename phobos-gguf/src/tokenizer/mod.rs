//! Text to tokens and back.
//!
//! Encoding has three stages. Markers (added tokens, which are matched literally) are cut out first. The text
//! between them is cut into pieces by the model's pre-tokenizer. Each piece is then merged up from its bytes.

mod bpe;
pub(crate) mod pre;

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use aho_corasick::{AhoCorasick, MatchKind};

use crate::{ModelFile, Result};
use bpe::Bpe;
use pre::{PreTokenizer, Splitter};

/// Values of `tokenizer.ggml.token_type`.
pub(crate) mod token_type {
    pub const NORMAL: i32 = 1;
    pub const UNKNOWN: i32 = 2;
    pub const CONTROL: i32 = 3;
    pub const USER_DEFINED: i32 = 4;
    pub const UNUSED: i32 = 5;
}

/// Control tokens that end a turn in some chat format. Many files name only one of theirs in the metadata.
const END_MARKERS: &[&str] =
    &["<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>"];

/// The most text that all markers together may hold, which bounds the time to index them.
const MAX_MARKER_BYTES: usize = 1 << 22;

/// A model's byte-level BPE tokenizer.
///
/// Any bytes can be encoded, UTF-8 or not, and decode to themselves. The exception is a byte for which the
/// vocabulary has no token: it is left out, as the tokenizer that the model was trained with does.
pub struct Tokenizer {
    /// Each token's bytes; a control token's are its marker.
    bytes: Vec<Box<[u8]>>,
    is_control: Vec<bool>,
    splitters: Vec<Splitter>,
    /// Ordinary tokens by their bytes, if the pre-tokenizer takes whole pieces.
    whole_pieces: HashMap<Box<[u8]>, u32>,
    bpe: Bpe,
    /// Added tokens that are ordinary text, such as `<think>`.
    text_markers: Markers,
    /// Those and the control tokens.
    all_markers: Markers,
    bos: Option<u32>,
    eos: Option<u32>,
    end_tokens: Vec<u32>,
    add_bos: bool,
}

impl Tokenizer {
    /// Builds the tokenizer that the `tokenizer.ggml.*` keys describe.
    pub fn new(file: &ModelFile) -> Result<Self> {
        let pre = pre_tokenizer(file)?;
        let tokens: &[String] = file.get("tokenizer.ggml.tokens")?;
        let types = file
            .optional("tokenizer.ggml.token_type")?
            .unwrap_or_else(|| vec![token_type::NORMAL; tokens.len()]);
        if tokens.is_empty() || types.len() != tokens.len() {
            let (tokens, types) = (tokens.len(), types.len());
            return Err(file.invalid(format!(
                "`tokenizer.ggml.tokens` has {tokens} entries and `tokenizer.ggml.token_type` has {types}"
            )));
        }
        let is_control: Vec<_> =
            types.iter().map(|&kind| matches!(kind, token_type::CONTROL | token_type::UNKNOWN)).collect();
        let is_marker = |id: usize| is_control[id] || types[id] == token_type::USER_DEFINED;

        // Only ordinary tokens take part in merging, so that no text can spell its way to a control token.
        let mut ids = HashMap::with_capacity(tokens.len());
        let mut whole_pieces = HashMap::new();
        let mut bytes: Vec<Box<[u8]>> = Vec::with_capacity(tokens.len());
        for (id, token) in tokens.iter().enumerate() {
            bytes.push(if types[id] == token_type::UNUSED {
                Box::default()
            } else if !is_marker(id)
                && let Some(spelled) = bpe::spelled_bytes(token)
            {
                ids.entry(token.as_str()).or_insert(id as u32);
                if pre.whole_pieces {
                    whole_pieces.entry(spelled.as_slice().into()).or_insert(id as u32);
                }
                spelled.into()
            } else {
                token.as_bytes().into()
            });
        }
        let bpe =
            Bpe::new(&ids, file.optional("tokenizer.ggml.merges")?.unwrap_or_default()).map_err(|merge| {
                file.invalid(format!("`tokenizer.ggml.merges` holds {merge:?}, which is not two tokens"))
            })?;

        let in_range = |key: &str, id: u32| match id as usize {
            id if id < tokens.len() => Ok(id as u32),
            _ => Err(file.invalid(format!("the key `{key}` is {id}, but there are {} tokens", tokens.len()))),
        };
        let special = |name: &str| {
            let key = format!("tokenizer.ggml.{name}_token_id");
            file.optional(&key)?.map(|id| in_range(&key, id)).transpose()
        };
        let (bos, eos) = (special("bos")?, special("eos")?);
        let mut end_tokens: Vec<u32> =
            [eos, special("eot")?, special("eom")?].into_iter().flatten().collect();
        let listed_key = "tokenizer.ggml.eos_token_ids";
        for id in file.optional::<Vec<u32>>(listed_key)?.unwrap_or_default() {
            end_tokens.push(in_range(listed_key, id)?);
        }
        let ends_turn = |&id: &usize| is_control[id] && END_MARKERS.contains(&tokens[id].as_str());
        end_tokens.extend((0..tokens.len()).filter(ends_turn).map(|id| id as u32));
        end_tokens.sort_unstable();
        end_tokens.dedup();

        Ok(Self {
            splitters: pre.patterns.iter().map(|pattern| Splitter::new(pattern)).collect(),
            text_markers: Markers::new(file, tokens, |id| is_marker(id) && !is_control[id])?,
            all_markers: Markers::new(file, tokens, is_marker)?,
            add_bos: bos.is_some() && file.optional("tokenizer.ggml.add_bos_token")?.unwrap_or(pre.adds_bos),
            bytes,
            is_control,
            whole_pieces,
            bpe,
            bos,
            eos,
            end_tokens,
        })
    }

    /// Encodes plain text. It never gives a control token, whatever the text spells, and adds no BOS.
    pub fn encode(&self, text: impl AsRef<[u8]>) -> Vec<u32> {
        self.encode_around(&self.text_markers, text.as_ref())
    }

    /// Encodes trusted text, in which a marker such as `<|im_end|>` is its control token. Adds no BOS.
    pub fn encode_with_control(&self, text: impl AsRef<[u8]>) -> Vec<u32> {
        self.encode_around(&self.all_markers, text.as_ref())
    }

    /// Where [`encode_with_control`](Self::encode_with_control) finds control tokens in `text`, and which.
    pub fn find_control<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = (Range<usize>, u32)> + 'a {
        self.all_markers.find(text).filter(|&(_, id)| self.is_control(id))
    }

    /// The bytes of a token, which may be part of a character. A control token gives its marker, and an id
    /// outside the vocabulary gives nothing.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.bytes.get(id as usize).map_or(&[], |bytes| bytes)
    }

    /// The [bytes](Self::token_bytes) of all the tokens, joined.
    pub fn decode(&self, ids: &[u32]) -> Vec<u8> {
        ids.iter().flat_map(|&id| self.token_bytes(id)).copied().collect()
    }

    pub fn vocab_size(&self) -> usize {
        self.bytes.len()
    }

    /// Whether a token structures the conversation, and so is no part of the text shown to a user.
    pub fn is_control(&self, id: u32) -> bool {
        self.is_control.get(id as usize) == Some(&true)
    }

    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    pub fn eos(&self) -> Option<u32> {
        self.eos
    }

    /// Whether the model expects its prompts to start with [`bos`](Self::bos).
    pub fn add_bos(&self) -> bool {
        self.add_bos
    }

    /// Every token that ends an answer: end of text, of turn and of message.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// Whether `id` is one of the [`end_tokens`](Self::end_tokens).
    pub fn is_end(&self, id: u32) -> bool {
        self.end_tokens.contains(&id)
    }

    fn encode_around(&self, markers: &Markers, text: &[u8]) -> Vec<u32> {
        let mut ids = Vec::new();
        let mut start = 0;
        for (found, id) in markers.find(text) {
            self.encode_plain(&text[start..found.start], &mut ids);
            ids.push(id);
            start = found.end;
        }
        self.encode_plain(&text[start..], &mut ids);
        ids
    }

    fn encode_plain(&self, text: &[u8], ids: &mut Vec<u32>) {
        for chunk in text.utf8_chunks() {
            self.encode_pieces(&self.splitters, chunk.valid(), ids);
            self.bpe.encode(chunk.invalid(), ids);
        }
    }

    fn encode_pieces(&self, splitters: &[Splitter], text: &str, ids: &mut Vec<u32>) {
        if let Some((first, rest)) = splitters.split_first() {
            first.split(text).for_each(|piece| self.encode_pieces(rest, piece, ids));
        } else if let Some(&id) = self.whole_pieces.get(text.as_bytes()) {
            ids.push(id);
        } else {
            self.bpe.encode(text.as_bytes(), ids);
        }
    }

    /// How a vocabulary spells `bytes`, for tests that make their own.
    #[doc(hidden)]
    pub fn spell(bytes: &[u8]) -> String {
        bytes.iter().copied().map(bpe::byte_char).collect()
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("vocab_size", &self.vocab_size()).finish_non_exhaustive()
    }
}

fn pre_tokenizer(file: &ModelFile) -> Result<&'static PreTokenizer> {
    let model: &str = file.get("tokenizer.ggml.model")?;
    if model != "gpt2" {
        let cause =
            format!("the tokenizer model `{model}` is not supported (supported: gpt2, byte-level BPE)");
        return Err(file.unsupported(cause));
    }
    let name: &str = file.get("tokenizer.ggml.pre")?;
    PreTokenizer::named(name).ok_or_else(|| {
        let supported = PreTokenizer::supported();
        file.unsupported(format!("the pre-tokenizer `{name}` is not supported (supported: {supported})"))
    })
}

/// Tokens that are found in text literally: the leftmost first, and the longest of those that start there.
struct Markers {
    finder: AhoCorasick,
    ids: Vec<u32>,
}

impl Markers {
    fn new(file: &ModelFile, tokens: &[String], wanted: impl Fn(usize) -> bool) -> Result<Self> {
        let ids: Vec<u32> = (0..tokens.len())
            .filter(|&id| wanted(id) && !tokens[id].is_empty())
            .map(|id| id as u32)
            .collect();
        let texts = || ids.iter().map(|&id| &tokens[id as usize]);
        if texts().map(String::len).sum::<usize>() > MAX_MARKER_BYTES {
            return Err(
                file.invalid(format!("the added tokens are over the limit of {MAX_MARKER_BYTES} bytes"))
            );
        }
        let finder = AhoCorasick::builder()
            .kind(Some(aho_corasick::AhoCorasickKind::ContiguousNFA))
            .match_kind(MatchKind::LeftmostLongest)
            .build(texts())
            .map_err(|cause| file.invalid(format!("the added tokens cannot be indexed: {cause}")))?;
        Ok(Self { finder, ids })
    }

    fn find<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = (Range<usize>, u32)> + 'a {
        self.finder.find_iter(text).map(|found| (found.range(), self.ids[found.pattern().as_usize()]))
    }
}
