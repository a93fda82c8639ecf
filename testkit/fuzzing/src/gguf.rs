//! Any bytes as a model: the container, the settings, the vocabulary, the template, and then a reply.

use std::fs;

use phobos_gguf::{Format, Writer};
use phobos_nn::{Device, Error, GenerateOptions, LoadOptions, Message, Model};
use phobos_testkit::tiny::{ARCHITECTURES, Tiny, save};

/// So small that most of a file is its header.
pub fn seeds() -> Vec<Vec<u8>> {
    let least = |architecture| Tiny {
        width: 4,
        hidden: 4,
        head_size: 4,
        delta_head_size: 2,
        experts: 3,
        shared_hidden: 2,
        tied: true,
        words: vec![b"hi".to_vec()],
        ..Tiny::of(architecture)
    };
    let mut files: Vec<Writer> = ARCHITECTURES.map(|architecture| least(architecture).writer()).into();
    files[0].set("tokenizer.ggml.merges", vec!["h i".to_owned()]).set("general.alignment", 32u32);
    files[1].set("qwen2.rope.scaling.type", "yarn").set("qwen2.rope.scaling.factor", 4f32);
    files[2].set("tokenizer.ggml.model", "llama").set("tokenizer.ggml.scores", vec![0f32; 261]);
    let others = [
        Tiny { fused: true, drafting: true, ..least("qwen35moe") },
        Tiny { hadamard: Some(4), ..least("qwen35") },
        Tiny { layers: 1, width: 32, hidden: 32, head_size: 8, format: Format::Q4_0, ..least("llama") },
    ];
    files.extend(others.iter().map(Tiny::writer));
    files.iter().map(|file| fs::read(save(file)).unwrap()).collect()
}

pub fn check(input: &[u8]) {
    let model = match Model::load_bytes(input.to_vec(), &LoadOptions::new().device(Device::Cpu).threads(1)) {
        Ok(model) => model,
        Err(error) => return assert!(error.to_string().starts_with("<buffer>: "), "{error}"),
    };
    let (mut session, options) = (model.session(), GenerateOptions::new().seed(1).max_tokens(2));
    let text = session.complete("hi é<s>", &options).and_then(|mut reply| reply.text());
    let prompt = model.chat_tokens(&[Message::user("hi")]).and_then(|tokens| model.detokenize(&tokens));
    for result in [text, prompt] {
        assert!(!matches!(result, Err(Error::Internal(_))), "{result:?}");
    }
}
