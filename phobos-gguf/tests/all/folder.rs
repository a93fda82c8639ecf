use std::fs;

use phobos_gguf::{Format, ModelFile, Result, Tokenizer};
use phobos_testkit::needs;
use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Value as Json, json};
use tempfile::TempDir;

use crate::{assert_refused, assert_same_tensors, fixture};

pub fn tokenizer_fixture() -> Json {
    serde_json::from_slice(&fs::read(fixture("tokenizers.json")).unwrap()).unwrap()
}

const QUERY: &str = "model.layers.0.self_attn.q_proj.weight";
const KEY: &str = "model.layers.0.self_attn.k_proj.weight";

/// A model of two heads of four, with a vocabulary of 800 that ends in added tokens.
pub struct Folder(TempDir);

impl Folder {
    pub fn new(pre_tokenizer: &str) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.edit("config.json", |config| {
            *config = json!({
                "model_type": "llama", "vocab_size": 800, "hidden_size": 8, "intermediate_size": 16,
                "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1,
                "rope_scaling": null, "bos_token_id": 790, "eos_token_id": 791,
            });
        });
        let fixture = tokenizer_fixture();
        let case = &fixture["cases"][pre_tokenizer];
        folder.edit("tokenizer.json", |tokenizer| {
            *tokenizer = json!({
                "model": fixture["model"], "pre_tokenizer": case["pre_tokenizer"],
                "added_tokens": [
                    {"id": 790, "content": "<s>", "special": true},
                    {"id": 791, "content": "</s>", "special": true},
                    {"id": 792, "content": "<|im_end|>", "special": false},
                    {"id": 793, "content": "<think>", "special": false},
                    {"id": 794, "content": "<stop>", "special": true},
                ],
            });
            tokenizer["model"]["ignore_merges"] = case["ignore_merges"].clone();
        });
        folder.weights("model.safetensors", &[(QUERY, &[8, 2]), (KEY, &[4, 1]), ("model.norm.weight", &[8])]);
        folder
    }

    pub fn path(&self) -> &std::path::Path {
        self.0.path()
    }

    pub fn edit(&self, name: &str, edit: impl FnOnce(&mut Json)) -> &Self {
        let mut json = fs::read(self.0.path().join(name))
            .map_or(json!({}), |text| serde_json::from_slice(&text).unwrap());
        edit(&mut json);
        self.write(name, format!("{json:#}"))
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> &Self {
        fs::write(self.0.path().join(name), contents).unwrap();
        self
    }

    /// Writes BF16 tensors that count up from 0.
    fn weights(&self, name: &str, tensors: &[(&str, &[usize])]) -> &Self {
        let counting: Vec<u8> =
            (0..64u8).flat_map(|n| half::bf16::from_f32(n.into()).to_le_bytes()).collect();
        let views = tensors.iter().map(|&(name, shape)| {
            let bytes = &counting[..2 * shape.iter().product::<usize>()];
            (name, TensorView::new(Dtype::BF16, shape.to_vec(), bytes).unwrap())
        });
        self.write(name, safetensors::serialize(views, None).unwrap())
    }

    pub fn open(&self) -> Result<ModelFile> {
        ModelFile::open(self.0.path())
    }

    pub fn tokenizer(&self) -> Tokenizer {
        Tokenizer::new(&self.open().unwrap()).unwrap()
    }
}

#[test]
fn a_folder_takes_ggufs_names_shapes_and_rope_pairs() {
    let file = Folder::new("smollm").open().unwrap();
    let query = file.tensor("blk.0.attn_q.weight").unwrap();
    assert_eq!((query.shape(), query.format()), (&[2, 8][..], Format::BF16));
    assert_eq!(query.to_f32(), [0u8, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15].map(f32::from));
    assert_eq!(file.tensor("blk.0.attn_k.weight").unwrap().to_f32(), [0.0, 2.0, 1.0, 3.0]);
    assert_eq!(file.tensor("output_norm.weight").unwrap().format(), Format::F32);
    assert_eq!(file.get::<u32>("llama.attention.key_length").unwrap(), 4);
    assert_eq!(file.get::<f32>("llama.rope.freq_base").unwrap(), 10_000.0);
    assert!(file.optional_tensor("rope_freqs.weight").is_none());
}

#[test]
fn llama3_scaling_gives_the_converters_divisors_in_both_config_layouts() {
    for key in ["rope_scaling", "rope_parameters"] {
        let folder = Folder::new("llama-bpe");
        folder.weights("model.safetensors", &[]).edit("config.json", |config| {
            config["head_dim"] = json!(64);
            config[key] = json!({"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4,
                                 "original_max_position_embeddings": 64});
            let base_holder = if key == "rope_scaling" { config } else { &mut config[key] };
            base_holder["rope_theta"] = json!(500_000);
        });
        let divisors = folder.open().unwrap().tensor("rope_freqs.weight").unwrap().to_f32();
        let mut expected = vec![1.0, 1.0, 1.0, 1.425_494_8, 2.442_259_6, 4.637_150_3];
        expected.resize(32, 8.0);
        assert_eq!(divisors.len(), 32);
        assert!(divisors.iter().zip(expected).all(|(got, want)| (got - want).abs() < 1e-5), "{divisors:?}");
    }
}

#[test]
fn shards_join_and_a_missing_or_cut_one_is_named() {
    let folder = Folder::new("smollm");
    let whole = Folder::new("smollm").open().unwrap();
    let index = |second: &'static str| {
        move |index: &mut Json| index["weight_map"] = json!({QUERY: "a.safetensors", KEY: second})
    };
    folder
        .weights("a.safetensors", &[(QUERY, &[8, 2])])
        .edit("model.safetensors.index.json", index("b.safetensors"));
    assert_refused(folder.open(), &["b.safetensors"]);
    folder.weights("b.safetensors", &[(KEY, &[4, 1]), ("model.norm.weight", &[8])]);
    assert_same_tensors(&folder.open().unwrap(), &whole);

    let bytes = fs::read(folder.0.path().join("b.safetensors")).unwrap();
    for len in [0, 7, 20, bytes.len() - 1] {
        assert_refused(folder.write("b.safetensors", &bytes[..len]).open(), &["b.safetensors", "cut off"]);
    }
    folder.edit("model.safetensors.index.json", index("../b.safetensors"));
    assert_refused(folder.open(), &["index.json", "outside the folder"]);
}

#[test]
fn a_bom_and_crlf_change_nothing() {
    let folder = Folder::new("smollm");
    folder.write("chat_template.jinja", "{{ a }}\n{{ b }}\n").edit("tokenizer_config.json", |_| ());
    let clean = folder.open().unwrap();
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        let text = fs::read_to_string(folder.0.path().join(name)).unwrap();
        folder.write(name, format!("\u{FEFF}{}", text.replace('\n', "\r\n")));
    }
    assert!(folder.open().unwrap().metadata().eq(clean.metadata()));
    assert_eq!(clean.get::<&str>("tokenizer.chat_template").unwrap(), "{{ a }}\n{{ b }}\n");
}

#[test]
fn special_tokens_and_the_template_are_gathered_from_every_file() {
    let folder = Folder::new("llama-bpe");
    assert!(!folder.tokenizer().add_bos());
    folder.edit("generation_config.json", |config| {
        *config = json!({"eos_token_id": [791, 5], "temperature": 0.6})
    });
    folder.edit("tokenizer_config.json", |config| {
        config["eos_token"] = json!({"content": "<stop>"});
        config["chat_template"] =
            json!([{"name": "tools", "template": "t"}, {"name": "default", "template": "d"}]);
    });
    folder.edit("tokenizer.json", |tokenizer| {
        let template = json!({"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}]});
        tokenizer["post_processor"] =
            json!({"type": "Sequence", "processors": [{"type": "ByteLevel"}, template]});
    });
    let (file, tokenizer) = (folder.open().unwrap(), folder.tokenizer());
    assert_eq!((tokenizer.bos(), tokenizer.eos(), tokenizer.add_bos()), (Some(790), Some(794), true));
    assert_eq!(tokenizer.end_tokens(), [5, 791, 792, 794]);
    assert_eq!((tokenizer.vocab_size(), tokenizer.token_bytes(799)), (800, &[][..]));
    assert_eq!(file.get::<&str>("tokenizer.chat_template").unwrap(), "d");
    assert_eq!(file.get::<f32>("general.sampling.temp").unwrap(), 0.6);
    assert!(!tokenizer.add_eos());
    folder.edit("tokenizer.json", |tokenizer| {
        tokenizer["post_processor"] = json!({"single": [{"Sequence": {}}, {"SpecialToken": {"id": "</s>"}}]});
    });
    assert_eq!((folder.tokenizer().add_bos(), folder.tokenizer().add_eos()), (false, true));
}

#[test]
fn named_templates_get_ggufs_keys_and_a_file_wins() {
    let folder = Folder::new("smollm");
    folder.edit("tokenizer_config.json", |config| {
        let named = [("default", "d"), ("tool_use", "t"), ("rag", "old")];
        config["chat_template"] = named.map(|(name, text)| json!({"name": name, "template": text})).into();
    });
    fs::create_dir(folder.path().join("additional_chat_templates")).unwrap();
    for (name, text) in
        [("rag.jinja", "\u{FEFF}r\r\n"), ("no-think.jinja", "n"), ("._rag.jinja", "\0"), ("a.txt", "")]
    {
        folder.write(&format!("additional_chat_templates/{name}"), text);
    }
    let file = folder.open().unwrap();
    for (name, text) in [("", "d"), (".tool_use", "t"), (".rag", "r\n"), (".no_think", "n")] {
        assert_eq!(file.get::<&str>(&format!("tokenizer.chat_template{name}")).unwrap(), text);
    }
    assert_eq!(file.get::<&[String]>("tokenizer.chat_templates").unwrap(), ["no_think", "rag", "tool_use"]);
}

#[test]
fn the_makers_sampling_settings_get_ggufs_keys() {
    let folder = Folder::new("smollm");
    let setting =
        |name: &str| folder.open().unwrap().get::<f32>(&format!("general.sampling.{name}")).unwrap();
    folder.edit("generation_config.json", |config| {
        *config = json!({"temperature": 0.5, "top_k": 20.0, "top_p": 0.75, "min_p": 0.25, "repetition_penalty": 1.5});
    });
    assert_eq!(
        ["temp", "top_k", "top_p", "min_p", "penalty_repeat"].map(setting),
        [0.5, 20.0, 0.75, 0.25, 1.5]
    );
    folder.edit("generation_config.json", |config| config["do_sample"] = json!(false));
    assert_eq!(setting("temp"), 0.0);
}

#[test]
fn nfc_is_applied_only_where_it_is_asked_for() {
    let (composed, decomposed) =
        ("\u{e9}t\u{e9} \u{d55c} \u{c5}", "e\u{301}te\u{301} \u{1112}\u{1161}\u{11ab} \u{212b}");
    let folder = Folder::new("qwen2");
    let plain = folder.tokenizer();
    assert_eq!(plain.decode(&plain.encode(decomposed)), decomposed.as_bytes());
    for normalizer in [json!({"type": "NFC"}), json!({"type": "Sequence", "normalizers": [{"type": "NFC"}]})]
    {
        let tokenizer = folder.edit("tokenizer.json", |json| json["normalizer"] = normalizer).tokenizer();
        assert_eq!(tokenizer.encode(decomposed), plain.encode(composed));
        assert_eq!(tokenizer.encode(b"e\xCC\x81\xFF"), plain.encode(b"\xC3\xA9\xFF"));
        // A marker is cut out first, so its `>` does not become U+226F.
        assert_eq!(tokenizer.encode_with_control("<s>\u{338}")[0], 790);
    }
}

#[test]
fn what_is_unknown_or_inconsistent_is_refused_by_name() {
    let cases = [
        ("config.json", "model_type", json!("mamba"), "`mamba`"),
        ("config.json", "hidden_act", json!("gelu"), "`gelu`"),
        ("config.json", "rope_scaling", json!({"type": "yarn"}), "`yarn`"),
        ("config.json", "rope_scaling", json!({"rope_type": "llama3"}), "`factor`"),
        ("config.json", "is_causal", json!(false), "`is_causal`"),
        ("config.json", "rope_interleaved", json!(true), "`rope_interleaved`"),
        ("config.json", "partial_rotary_factor", json!(0.5), "`partial_rotary_factor`"),
        ("config.json", "rope_parameters", json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor`"),
        ("config.json", "quantization_config", json!({"quant_method": "bitnet"}), "`quantization_config`"),
        ("config.json", "num_attention_heads", json!(0), "num_attention_heads"),
        ("config.json", "num_key_value_heads", json!(2), "attn_k"),
        ("config.json", "vocab_size", json!(u32::MAX), "limit"),
        ("config.json", "vocab_size", json!(790), "\"<s>\""),
        ("config.json", "hidden_size", json!("wide"), "line 4"),
        ("tokenizer.json", "pre_tokenizer", json!({"type": "Metaspace"}), "Metaspace"),
        ("tokenizer.json", "normalizer", json!({"type": "Lowercase"}), "Lowercase"),
        ("tokenizer.json", "model", json!({"type": "Unigram", "vocab": [["a", 0.0]]}), "Unigram"),
    ];
    for (file, key, value, cause) in cases {
        assert_refused(Folder::new("smollm").edit(file, |json| json[key] = value).open(), &[file, cause]);
    }
    let stray = [("model.layers.0.mlp.router.weight", &[2, 2][..])];
    assert_refused(Folder::new("smollm").weights("model.safetensors", &stray).open(), &["mlp.router"]);
    assert_refused(ModelFile::open(tempfile::tempdir().unwrap()), &["no config.json"]);
}

#[test]
fn smollm2_opens() {
    let Some(folder) = needs::real_model() else { return };
    let file = ModelFile::open(folder).unwrap();
    assert_eq!(file.tensors().len(), 30 * 9 + 2);
    assert_eq!(file.tensor("token_embd.weight").unwrap().shape(), [576, 49152]);
    assert_eq!(file.get::<&str>("tokenizer.ggml.pre").unwrap(), "smollm");
}
