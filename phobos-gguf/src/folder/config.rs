//! `config.json`: the network's shape.

use std::f32::consts::TAU;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Folder;
use crate::model_file::Metadata;
use crate::{Error, Result, Tensor, Value};

const FILE: &str = "config.json";
const MAX_HEAD_SIZE: u32 = 1 << 16;

#[derive(Deserialize)]
struct Kind {
    model_type: String,
}

/// The fields of a `llama` model. Those that are absent take the defaults of `transformers`.
#[derive(Deserialize)]
pub(super) struct Config {
    pub vocab_size: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_hidden_layers: u32,
    pub num_attention_heads: u32,
    num_key_value_heads: Option<u32>,
    head_dim: Option<u32>,
    max_position_embeddings: Option<u32>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    is_causal: Option<bool>,
    rope_interleaved: Option<bool>,
    partial_rotary_factor: Option<f32>,
    quantization_config: Option<IgnoredAny>,
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    /// Where `transformers` 5 keeps both of the above.
    rope_parameters: Option<Rope>,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    pub bos_token_id: Option<TokenIds>,
    pub eos_token_id: Option<TokenIds>,
}

#[derive(Deserialize)]
struct Rope {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f32>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of token ids")]
pub(super) enum TokenIds {
    One(u32),
    Many(Vec<u32>),
}

impl TokenIds {
    pub(super) fn as_slice(&self) -> &[u32] {
        match self {
            Self::One(id) => std::slice::from_ref(id),
            Self::Many(ids) => ids,
        }
    }
}

impl Config {
    pub(super) fn read(folder: &Folder<'_>) -> Result<Self> {
        let path = folder.path(FILE);
        let Kind { model_type } = folder.json(FILE)?;
        if model_type != "llama" {
            let cause = format!("the architecture `{model_type}` is not supported (supported: llama)");
            return Err(Error::unsupported(&path, cause));
        }
        let config: Self = folder.json(FILE)?;
        if let Some(activation) = config.hidden_act.as_ref().filter(|name| *name != "silu") {
            let cause = format!("the activation `{activation}` is not supported (supported: silu)");
            return Err(Error::unsupported(&path, cause));
        }
        let rotated =
            config.rope().and_then(|rope| rope.partial_rotary_factor).or(config.partial_rotary_factor);
        let unsupported = [
            ("is_causal", config.is_causal == Some(false)),
            ("rope_interleaved", config.rope_interleaved == Some(true)),
            ("partial_rotary_factor", rotated.is_some_and(|share| share != 1.0)),
            ("quantization_config", config.quantization_config.is_some()),
        ];
        if let Some((name, _)) = unsupported.iter().find(|(_, is_set)| *is_set) {
            return Err(Error::unsupported(&path, format!("this setting of `{name}` is not supported")));
        }
        if config.num_attention_heads == 0 || config.kv_heads() == 0 {
            return Err(Error::invalid(&path, "`num_attention_heads` and `num_key_value_heads` cannot be 0"));
        }
        let size = config.head_size();
        if !(2..=MAX_HEAD_SIZE).contains(&size) || size % 2 == 1 {
            let cause = format!("the head size is {size}, but must be even and from 2 to {MAX_HEAD_SIZE}");
            return Err(Error::invalid(&path, cause));
        }
        Ok(config)
    }

    pub(super) fn kv_heads(&self) -> u32 {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub(super) fn head_size(&self) -> u32 {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    fn rope(&self) -> Option<&Rope> {
        self.rope_scaling.as_ref().or(self.rope_parameters.as_ref())
    }

    fn rope_base(&self) -> f32 {
        self.rope_parameters.as_ref().and_then(|rope| rope.rope_theta).or(self.rope_theta).unwrap_or(10_000.0)
    }

    pub(super) fn describe(&self, folder: &Folder<'_>, metadata: &mut Metadata) {
        let keys: [(&str, Value); _] = [
            ("vocab_size", self.vocab_size.into()),
            ("block_count", self.num_hidden_layers.into()),
            ("context_length", self.max_position_embeddings.unwrap_or(2048).into()),
            ("embedding_length", self.hidden_size.into()),
            ("feed_forward_length", self.intermediate_size.into()),
            ("attention.head_count", self.num_attention_heads.into()),
            ("attention.head_count_kv", self.kv_heads().into()),
            ("attention.key_length", self.head_size().into()),
            ("attention.value_length", self.head_size().into()),
            ("attention.layer_norm_rms_epsilon", self.rms_norm_eps.unwrap_or(1e-6).into()),
            ("rope.dimension_count", self.head_size().into()),
            ("rope.freq_base", self.rope_base().into()),
        ];
        metadata.extend(keys.map(|(key, value)| (format!("llama.{key}"), value)));
        metadata.insert("general.architecture".into(), "llama".into());
        if let Some(name) = folder.0.file_name() {
            metadata.insert("general.name".into(), name.to_string_lossy().into_owned().into());
        }
    }

    /// RoPE scaling as GGUF stores it: one divisor of the angle for each pair.
    pub(super) fn rope_divisors(&self, folder: &Folder<'_>) -> Result<Option<Tensor>> {
        let Some(rope) = self.rope() else { return Ok(None) };
        let path = folder.path(FILE);
        let field = |name: &str, value: Option<f32>| {
            (value.filter(|value| value.is_finite() && *value > 0.0))
                .ok_or_else(|| Error::invalid(&path, format!("the RoPE scaling needs a positive `{name}`")))
        };
        let pairs = self.head_size() as usize / 2;
        let divisors: Vec<f32> = match rope.rope_type.as_deref().or(rope.older_type.as_deref()) {
            None | Some("default") => return Ok(None),
            Some("linear") => vec![field("factor", rope.factor)?; pairs],
            // Pairs that turn often within the trained context keep their speed, those that turn seldom slow
            // down by the full factor, and those between blend the two.
            Some("llama3") => {
                let factor = field("factor", rope.factor)?;
                let seldom = field("low_freq_factor", rope.low_freq_factor)?;
                let often = field("high_freq_factor", rope.high_freq_factor)?;
                let trained =
                    field("original_max_position_embeddings", rope.original_max_position_embeddings)?;
                let divisor = |pair: usize| match trained
                    * self.rope_base().powf(-(pair as f32) / pairs as f32)
                    / TAU
                {
                    turns if turns >= often => 1.0,
                    turns if turns <= seldom => factor,
                    turns => {
                        let kept = (turns - seldom) / (often - seldom);
                        1.0 / ((1.0 - kept) / factor + kept)
                    }
                };
                (0..pairs).map(divisor).collect()
            }
            Some(other) => {
                let cause =
                    format!("the RoPE scaling `{other}` is not supported (supported: linear, llama3)");
                return Err(Error::unsupported(&path, cause));
            }
        };
        Tensor::from_f32("rope_freqs.weight", &[pairs], &divisors).map(Some)
    }
}
