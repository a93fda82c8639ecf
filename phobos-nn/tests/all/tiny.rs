//! Tiny `llama` files with random weights. The crate's unit tests share this module.
#![allow(dead_code, reason = "each test binary uses a part")]

use phobos_gguf::{Format, Tensor, Tokenizer, Writer};
use tempfile::TempPath;

// Tokens 0 to 255 are the bytes. These control tokens follow, and then `Tiny::words`.
pub const BOS: u32 = 256;
pub const EOS: u32 = 257;
pub const START_OF_TURN: u32 = 258;
pub const END_OF_TURN: u32 = 259;
pub const FIRST_WORD: u32 = 260;
const CONTROLS: [&str; 4] = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"];

pub const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
                          {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
pub const EPSILON: f32 = 1e-5;
pub const ROPE_BASE: f32 = 10_000.0;

#[derive(Clone, Debug)]
pub struct Tiny {
    pub layers: usize,
    pub width: usize,
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// The values of a head that RoPE turns, if not all.
    pub rotated: Option<usize>,
    /// Whether the embedding is also the head.
    pub tied: bool,
    /// The format of every matrix that `formats` does not name.
    pub format: Format,
    /// A part of a tensor's name, such as `ffn_down` or `blk.1.attn_v`, and the format for it.
    pub formats: Vec<(&'static str, Format)>,
    /// More tokens, which the model can write but the tokenizer never gives.
    pub words: Vec<Vec<u8>>,
}

impl Default for Tiny {
    /// The smallest shape that suits every format.
    fn default() -> Tiny {
        Tiny {
            layers: 2,
            width: 256,
            hidden: 256,
            heads: 4,
            kv_heads: 2,
            head_size: 64,
            rotated: None,
            tied: false,
            format: Format::F16,
            formats: Vec::new(),
            words: Vec::new(),
        }
    }
}

impl Tiny {
    pub fn vocab_size(&self) -> usize {
        FIRST_WORD as usize + self.words.len()
    }

    /// The file's contents, for a test to change before it calls [`save`].
    pub fn writer(&self) -> Writer {
        let mut writer = Writer::new();
        for (key, size) in [
            ("block_count", self.layers),
            ("context_length", 512),
            ("embedding_length", self.width),
            ("feed_forward_length", self.hidden),
            ("attention.head_count", self.heads),
            ("attention.head_count_kv", self.kv_heads),
            ("attention.key_length", self.head_size),
            ("rope.dimension_count", self.rotated.unwrap_or(self.head_size)),
        ] {
            writer.set(&format!("llama.{key}"), size as u32);
        }
        let mut tokens: Vec<String> = (0..=255).map(|byte| Tokenizer::spell(&[byte])).collect();
        tokens.extend(CONTROLS.map(String::from));
        tokens.extend(self.words.iter().map(|word| Tokenizer::spell(word)));
        let types = (0..tokens.len() as u32).map(|id| if (BOS..FIRST_WORD).contains(&id) { 3 } else { 1 });
        writer
            .set("general.architecture", "llama")
            .set("llama.attention.layer_norm_rms_epsilon", EPSILON)
            .set("llama.rope.freq_base", ROPE_BASE)
            .set("tokenizer.ggml.model", "gpt2")
            .set("tokenizer.ggml.pre", "smollm")
            .set("tokenizer.ggml.token_type", types.collect::<Vec<i32>>())
            .set("tokenizer.ggml.tokens", tokens)
            .set("tokenizer.ggml.bos_token_id", BOS)
            .set("tokenizer.ggml.eos_token_id", EOS)
            .set("tokenizer.ggml.eot_token_id", END_OF_TURN)
            .set("tokenizer.chat_template", CHATML);
        for tensor in self.tensors() {
            writer.add(tensor);
        }
        writer
    }

    pub fn save(&self) -> TempPath {
        save(&self.writer())
    }

    fn tensors(&self) -> Vec<Tensor> {
        let Tiny { width, hidden, .. } = *self;
        let (queries, keys) = (self.heads * self.head_size, self.kv_heads * self.head_size);
        let mut tensors = vec![self.matrix("token_embd", width, self.vocab_size()), self.gain("output_norm")];
        if !self.tied {
            tensors.push(self.matrix("output", width, self.vocab_size()));
        }
        for layer in 0..self.layers {
            tensors.extend(["attn_norm", "ffn_norm"].map(|name| self.gain(&format!("blk.{layer}.{name}"))));
            let matrices = [
                ("attn_q", width, queries),
                ("attn_k", width, keys),
                ("attn_v", width, keys),
                ("attn_output", queries, width),
                ("ffn_gate", width, hidden),
                ("ffn_up", width, hidden),
                ("ffn_down", hidden, width),
            ];
            tensors.extend(
                matrices.map(|(name, cols, rows)| self.matrix(&format!("blk.{layer}.{name}"), cols, rows)),
            );
        }
        tensors
    }

    fn matrix(&self, name: &str, cols: usize, rows: usize) -> Tensor {
        let format =
            self.formats.iter().find(|(part, _)| name.contains(part)).map_or(self.format, |rule| rule.1);
        let rms = if name == "token_embd" { 1.0 } else { (cols as f32).sqrt().recip() };
        Tensor::random(&format!("{name}.weight"), &[cols, rows], format, rms, seed(name)).unwrap()
    }

    fn gain(&self, name: &str) -> Tensor {
        let noise = Tensor::random(name, &[self.width], Format::F32, 0.2, seed(name)).unwrap().to_f32();
        let gain: Vec<f32> = noise.iter().map(|noise| 1.0 + noise).collect();
        Tensor::from_f32(&format!("{name}.weight"), &[self.width], &gain).unwrap()
    }
}

/// Writes a file that is deleted when the path is dropped.
pub fn save(writer: &Writer) -> TempPath {
    let path = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap().into_temp_path();
    writer.write(&path).unwrap();
    path
}

fn seed(name: &str) -> u64 {
    name.bytes().fold(0, |seed: u64, byte| seed.wrapping_mul(257).wrapping_add(byte.into()))
}
