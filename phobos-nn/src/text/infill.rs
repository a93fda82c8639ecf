//! The prompt that has a model fill in the middle of a text.

use phobos_gguf::{ModelFile, Tokenizer};

use crate::text::encoder::Encoder;
use crate::{Error, Result};

const KEYS: [&str; 3] = ["fim_pre", "fim_suf", "fim_mid"];

/// Many files name none of the three in their metadata.
const SPELLINGS: [[&str; 3]; 4] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
];

/// The tokens that come before the prefix, the suffix and the middle, if the model has them.
pub(crate) struct Infill(Option<Vec<u32>>);

impl Infill {
    pub fn new(file: &ModelFile, tokenizer: &Tokenizer) -> Infill {
        let named = KEYS.map(|key| file.optional(&format!("tokenizer.ggml.{key}_token_id")).ok().flatten());
        let token_of =
            |marker: &str| Some(<[u32; 1]>::try_from(tokenizer.encode_with_control(marker)).ok()?[0]);
        let spelled = SPELLINGS.into_iter().map(|markers| markers.map(token_of));
        Infill([named].into_iter().chain(spelled).find_map(|tokens| tokens.into_iter().collect()))
    }

    pub fn prompt(&self, encoder: Encoder, prefix: &str, suffix: &str) -> Result<Vec<u32>> {
        let Some(&[before_prefix, before_suffix, before_middle]) = self.0.as_deref() else {
            return Err(Error::Unsupported("the model has no tokens for filling in the middle".into()));
        };
        let mut tokens = Vec::new();
        for (marker, text) in [(before_prefix, prefix), (before_suffix, suffix), (before_middle, "")] {
            tokens.push(marker);
            encoder.append(text, &mut tokens)?;
        }
        Ok(tokens)
    }
}
