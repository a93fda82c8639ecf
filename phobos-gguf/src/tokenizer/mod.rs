//! Text to tokens and back.
//!
//! Markers (added tokens, which are matched literally) are cut out first. The text between them goes to the
//! file's model, which cuts it into pieces and merges each up from its bytes or characters.

mod bpe;
mod merge;
pub(crate) mod pre;
mod sentencepiece;
mod words;

use std::fmt;
use std::ops::Range;

use aho_corasick::{AhoCorasick, MatchKind};

use crate::{ModelFile, Result};
use bpe::Bpe;
use sentencepiece::SentencePiece;
use token_type::{is_control, is_marker};

/// Values of `tokenizer.ggml.token_type`.
pub(crate) mod token_type {
    pub const NORMAL: i32 = 1;
    pub const UNKNOWN: i32 = 2;
    pub const CONTROL: i32 = 3;
    pub const USER_DEFINED: i32 = 4;
    pub const UNUSED: i32 = 5;

    pub fn is_control(kind: i32) -> bool {
        matches!(kind, CONTROL | UNKNOWN)
    }

    pub fn is_marker(kind: i32) -> bool {
        is_control(kind) || kind == USER_DEFINED
    }
}

/// Control tokens that end a turn in some chat format, or a completion of code. Many files name only one of
/// theirs in the metadata.
const END_MARKERS: &[&str] = &[
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<|fim_pad|>",
    "<|file_sep|>",
    "<|repo_name|>",
];

/// The most text that all markers together may hold, which bounds the time to index them.
const MAX_MARKER_BYTES: usize = 1 << 22;

/// Each token's bytes; a control token's are its marker.
type Spellings = Vec<Box<[u8]>>;

/// The vocabulary as the file lists it.
struct Entries<'a> {
    tokens: &'a [String],
    types: Vec<i32>,
}

impl<'a> Entries<'a> {
    fn read(file: &'a ModelFile) -> Result<Self> {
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
        Ok(Entries { tokens, types })
    }

    /// Each token's id, text and type.
    fn iter(&self) -> impl Iterator<Item = (u32, &'a str, i32)> {
        (0..).zip(self.tokens).zip(&self.types).map(|((id, token), &kind)| (id, token.as_str(), kind))
    }
}

/// A value of `tokenizer.ggml.model`.
enum Model {
    Bpe(Bpe),
    SentencePiece(SentencePiece),
}

/// A model's tokenizer: byte-level BPE or SentencePiece.
///
/// Any bytes can be encoded, UTF-8 or not, and decode to themselves. There are two exceptions, as in the
/// tokenizer that the model was trained with: a byte for which the vocabulary has no token is left out, and
/// SentencePiece reads U+2581 as a space.
pub struct Tokenizer {
    model: Model,
    bytes: Spellings,
    types: Vec<i32>,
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
        let name: &str = file.get("tokenizer.ggml.model")?;
        let entries = Entries::read(file)?;
        let (model, bytes) = match name {
            "gpt2" => Bpe::new(file, &entries).map(|(model, bytes)| (Model::Bpe(model), bytes))?,
            "llama" => SentencePiece::new(file, &entries)
                .map(|(model, bytes)| (Model::SentencePiece(model), bytes))?,
            _ => {
                return Err(file.unsupported(format!(
                    "the tokenizer model `{name}` is not supported (supported: gpt2, which is byte-level BPE, \
                     and llama, which is SentencePiece)"
                )));
            }
        };
        let usually_adds_bos = !matches!(model, Model::Bpe(Bpe { adds_bos: false, .. }));

        let tokens = entries.tokens;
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
        let ends_turn =
            |&(_, token, kind): &(u32, &str, i32)| is_control(kind) && END_MARKERS.contains(&token);
        end_tokens.extend(entries.iter().filter(ends_turn).map(|(id, ..)| id));
        end_tokens.sort_unstable();
        end_tokens.dedup();

        Ok(Self {
            text_markers: Markers::new(file, &entries, |kind| kind == token_type::USER_DEFINED)?,
            all_markers: Markers::new(file, &entries, is_marker)?,
            add_bos: bos.is_some()
                && file.optional("tokenizer.ggml.add_bos_token")?.unwrap_or(usually_adds_bos),
            model,
            bytes,
            types: entries.types,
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

    /// The bytes that a token adds to the text after the token `previous`, for decoding as tokens arrive.
    ///
    /// They are its [`token_bytes`](Self::token_bytes), less the space that SentencePiece puts at the start
    /// of a text and after each marker.
    pub fn token_bytes_after(&self, previous: Option<u32>, id: u32) -> &[u8] {
        let is_marker = |id: u32| self.types.get(id as usize).is_some_and(|&kind| is_marker(kind));
        let adds_space = matches!(&self.model, Model::SentencePiece(model) if model.adds_space);
        match self.token_bytes(id) {
            [b' ', rest @ ..] if adds_space && previous.is_none_or(is_marker) && !is_marker(id) => rest,
            bytes => bytes,
        }
    }

    /// The text that `ids` encode, from its start.
    pub fn decode(&self, ids: &[u32]) -> Vec<u8> {
        let mut previous = None;
        ids.iter().flat_map(|&id| self.token_bytes_after(previous.replace(id), id)).copied().collect()
    }

    /// The number of tokens. Every id is below it.
    pub fn vocab_size(&self) -> usize {
        self.bytes.len()
    }

    /// Whether a token structures the conversation, and so is no part of the text shown to a user.
    pub fn is_control(&self, id: u32) -> bool {
        self.types.get(id as usize).is_some_and(|&kind| is_control(kind))
    }

    /// The token that begins a sequence, if the vocabulary has one.
    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    /// The token that ends a sequence, if the vocabulary has one.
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
        match &self.model {
            Model::Bpe(model) => model.encode(text, ids),
            Model::SentencePiece(model) => model.encode(text, ids),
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

/// Tokens that are found in text literally: the leftmost first, and the longest of those that start there.
struct Markers {
    finder: AhoCorasick,
    ids: Vec<u32>,
}

impl Markers {
    fn new(file: &ModelFile, entries: &Entries<'_>, wanted: impl Fn(i32) -> bool) -> Result<Self> {
        let found = entries.iter().filter(|&(_, token, kind)| wanted(kind) && !token.is_empty());
        let ids: Vec<u32> = found.map(|(id, ..)| id).collect();
        let texts = || ids.iter().map(|&id| &entries.tokens[id as usize]);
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
