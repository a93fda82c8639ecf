//! What loads, and how the rest is refused.

use std::sync::{Arc, Mutex};

use phobos_gguf::{ModelFile, Tensor, Value, Writer};
use phobos_nn::{Device, Error, Format, LoadOptions, Model, ModelInfo, Stage};
use phobos_testkit::tiny::{Tiny, save};

use crate::{assert_close, cpu, some_tokens};

fn logits(writer: &Writer, options: &LoadOptions) -> Vec<f32> {
    Model::load_with(save(writer), options).unwrap().session().score(&some_tokens(6, 1), 6).unwrap()
}

#[track_caller]
pub fn assert_refused(writer: &Writer, expected: &str) {
    let path = save(writer);
    let error = Model::load_with(&path, &cpu()).unwrap_err().to_string();
    assert!(error.contains(expected) && error.contains(path.to_str().unwrap()), "{error}");
}

#[test]
fn settings_that_are_unknown_or_impossible_are_refused_by_name() {
    let cases: [(&str, Value, &str); _] = [
        ("general.architecture", "mamba".into(), "architecture `mamba` is not supported"),
        ("tokenizer.ggml.pre", "falcon".into(), "pre-tokenizer `falcon`"),
        ("llama.expert_count", 8u32.into(), "llama.expert_count"),
        ("llama.rope.scaling.type", "longrope".into(), "RoPE scaling `longrope`"),
        ("llama.attention.sliding_window", 4096u32.into(), "sliding_window"),
        ("llama.attention.value_length", 32u32.into(), "value_length"),
        ("llama.attention.head_count", 0u32.into(), "head_count` is 0"),
        ("llama.attention.head_count_kv", 3u32.into(), "divisor"),
        ("llama.attention.key_length", (1u32 << 29).into(), "head size"),
        ("llama.rope.dimension_count", 66u32.into(), "dimension_count"),
        ("llama.rope.freq_base", f32::NAN.into(), "freq_base"),
        ("llama.block_count", (1u32 << 30).into(), "`blk.2.attn_norm.weight` is missing"),
        ("llama.block_count", 4_000_000_000u32.into(), "block_count` is 4000000000"),
        ("llama.block_count", 1u32.into(), "the tensor `blk.1."),
        ("llama.embedding_length", u64::MAX.into(), "embedding_length"),
        ("llama.feed_forward_length", 512u32.into(), "[256, 256], but the metadata implies [256, 512]"),
    ];
    let writer = Tiny::default().writer();
    for (key, value, expected) in cases {
        assert_refused(writer.clone().set(key, value), expected);
    }
}

#[test]
fn a_tensor_that_is_missing_or_would_be_ignored_is_refused_by_name() {
    let bias = Tensor::from_f32("blk.0.attn_norm.bias", &[256], &[1.0; 256]).unwrap();
    assert_refused(Tiny::default().writer().add(bias), "`blk.0.attn_norm.bias` is not supported");
    assert_refused(
        Tiny::default().writer().remove("blk.1.ffn_up.weight"),
        "`blk.1.ffn_up.weight` is missing",
    );
}

#[test]
fn a_vocabulary_that_is_larger_than_the_embedding_is_refused() {
    let mut writer = Tiny { tied: true, ..Tiny::default() }.writer();
    writer.add(Tensor::random("token_embd.weight", &[256, 200], Format::F16, 1.0, 1).unwrap());
    assert_refused(&writer, "260 tokens, but the embedding has 200 rows");
}

#[test]
fn linear_rope_scaling_divides_every_frequency() {
    let plain = Tiny::default().writer();
    let divisors = Tensor::from_f32("rope_freqs.weight", &[32], &[4.0; 32]).unwrap();
    let scaled = logits(plain.clone().set("llama.rope.scaling.factor", 4f32), &cpu());
    assert!(scaled == logits(plain.clone().add(divisors), &cpu()) && scaled != logits(&plain, &cpu()));
}

#[test]
fn quantising_at_load_equals_a_quantised_file() {
    // Rows of 48 do not divide into blocks, so `ffn_down` stays as it is.
    let tiny = Tiny { hidden: 48, formats: vec![("attn_v", Format::Q6_K)], ..Tiny::default() };
    let (path, mut quantized) = (tiny.save(), tiny.writer());
    for tensor in ModelFile::open(&path).unwrap().tensors() {
        if tensor.format() == Format::F16 && tensor.cols() != 48 {
            quantized.add(tensor.quantize(Format::Q8_0).unwrap());
        }
    }
    let steps = Arc::new(Mutex::new(Vec::new()));
    let log = steps.clone();
    let options = cpu().quantize(Format::Q8_0).progress(move |step| log.lock().unwrap().push(step));
    let at_load = logits(&tiny.writer(), &options);
    assert!(at_load == logits(&quantized, &cpu()));
    assert_close(&at_load, &logits(&tiny.writer(), &cpu()), tiny.vocab_size(), 5e-2, "Q8_0 against F16");

    let last = *steps.lock().unwrap().last().unwrap();
    assert_eq!((last.stage, last.done), (Stage::Quantizing, last.total));
    let (info, memory) =
        (ModelInfo::read(&path, &options).unwrap(), Model::load_with(&path, &options).unwrap().memory());
    assert_eq!((info.weight_bytes, info.kv_cache_bytes), (memory.weights, memory.kv_cache));
}

#[test]
fn the_default_context_is_the_trained_one_up_to_a_cap() {
    for (trained, context) in [(100u32, 100), (131_072, 8192)] {
        let path = save(Tiny::default().writer().set("llama.context_length", trained));
        let info = ModelInfo::read(&path, &LoadOptions::new()).unwrap();
        assert_eq!((info.trained_context, info.context, info.layers), (trained as usize, context, 2));
    }
}

#[test]
fn options_out_of_range_are_refused() {
    let path = Tiny::default().save();
    for (options, expected) in [
        (cpu().context(0), "context"),
        (cpu().context(u32::MAX as usize), "context"),
        (cpu().sequences(0), "sequences"),
        (cpu().threads(0), "threads"),
        (cpu().quantize(Format::Q4_K), "Q4_K"),
    ] {
        let error = Model::load_with(&path, &options).unwrap_err();
        assert!(matches!(&error, Error::InvalidArgument(message) if message.contains(expected)), "{error}");
    }
    Model::load_with(&path, &cpu().context(1)).unwrap().session().feed(&[1]).unwrap();
}

#[test]
fn the_automatic_choice_says_why_it_took_the_cpu() {
    let path = Tiny::default().save();
    let chosen = Model::load(&path).unwrap().device().clone();
    match Model::load_with(&path, &LoadOptions::new().device(Device::Cuda(0))) {
        Ok(_) => assert_eq!((chosen.device, chosen.fallback_reason), (Device::Cuda(0), None)),
        Err(error) => {
            assert_eq!((chosen.device, chosen.fallback_reason), (Device::Cpu, Some(error.to_string())))
        }
    }
}

#[test]
fn devices_have_names() {
    for (name, spelled) in
        [("auto", "auto"), ("CPU", "cpu"), ("cuda", "cuda:0"), ("cuda:2", "cuda:2"), ("sim", "sim:sm_90")]
    {
        assert_eq!(name.parse::<Device>().unwrap().to_string(), spelled);
    }
    assert!(["", "gpu", "cuda:", "cuda:-1", "cpu:0"].iter().all(|name| name.parse::<Device>().is_err()));
}
