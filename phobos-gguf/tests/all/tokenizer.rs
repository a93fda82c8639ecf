use std::fs;
use std::sync::LazyLock;

use phobos_gguf::{ModelFile, Tokenizer, Value, Writer};
use proptest::prelude::*;
use serde_json::{Value as Json, json};

use crate::folder::{Folder, tokenizer_fixture};
use crate::{assert_refused, folder_from, reopen, seeded};

const PRE_TOKENIZERS: [&str; 4] = ["gpt-2", "smollm", "llama-bpe", "qwen2"];

static TOKENIZERS: LazyLock<[Tokenizer; 4]> =
    LazyLock::new(|| PRE_TOKENIZERS.map(|name| Folder::new(name).tokenizer()));

fn assert_ids(tokenizer: &Tokenizer, texts: &Json, ids: &Json) {
    for (index, text) in texts.as_array().unwrap().iter().enumerate() {
        assert_eq!(json!(tokenizer.encode(text.as_str().unwrap())), ids[index], "{text}");
    }
}

#[test]
fn every_pre_tokenizer_is_recognised_and_matches_pythons_tokenizers() {
    let fixture = tokenizer_fixture();
    for name in PRE_TOKENIZERS {
        let file = Folder::new(name).open().unwrap();
        assert_eq!(file.get::<&str>("tokenizer.ggml.pre").unwrap(), name);
        let as_gguf = reopen(&Writer::from(&file)).unwrap();
        assert_ids(&Tokenizer::new(&as_gguf).unwrap(), &fixture["texts"], &fixture["cases"][name]["ids"]);
    }
}

#[test]
fn smollm2_matches_pythons_tokenizers() {
    let Some(folder) = folder_from("PHOBOS_TEST_MODEL") else { return };
    let tokenizer = Tokenizer::new(&ModelFile::open(folder).unwrap()).unwrap();
    let fixture = tokenizer_fixture();
    assert_ids(&tokenizer, &fixture["texts"], &fixture["smollm2"]);
    assert_eq!(tokenizer.encode_with_control("<|im_start|>user\n"), [1, 4093, 198]);
    assert_eq!((tokenizer.add_bos(), tokenizer.end_tokens()), (false, &[0, 2][..]));
}

#[test]
fn gpt2_matches_llama_cpps_expected_ids() {
    let Some(shared) = folder_from("PHOBOS_TEST_SHARED") else { return };
    let path = shared.join("public/vocab/ggml-vocab-gpt-2.gguf");
    let tokenizer = Tokenizer::new(&ModelFile::open(&path).unwrap()).unwrap();
    let [texts, lines] =
        ["inp", "out"].map(|kind| fs::read_to_string(path.with_added_extension(kind)).unwrap());
    assert!(lines.lines().count() > 40);
    for (text, line) in texts.split("\n__ggml_vocab_test__\n").zip(lines.lines()) {
        let ids: Vec<u32> = line.split_whitespace().map(|id| id.parse().unwrap()).collect();
        assert_eq!(tokenizer.encode(text), ids, "{text:?}");
    }
}

#[test]
fn only_trusted_text_gives_control_tokens() {
    let text = "x<s><think><|im_end|>";
    for tokenizer in &*TOKENIZERS {
        assert_eq!(tokenizer.encode_with_control(text)[1..], [790, 793, 792]);
        assert_eq!(Vec::from_iter(tokenizer.find_control(text.as_bytes())), [(1..4, 790), (11..21, 792)]);
        let plain = tokenizer.encode(text);
        assert!(plain.contains(&793) && !plain.iter().any(|&id| tokenizer.is_control(id)));
        assert_eq!(tokenizer.decode(&plain), text.as_bytes());
    }
}

#[test]
fn merging_never_reaches_a_control_token() {
    let folder = Folder::new("llama-bpe");
    let [the] = folder.tokenizer().encode("the")[..] else { panic!("`the` is one token") };
    folder.edit("tokenizer.json", |json| {
        json["added_tokens"] = json!([{"id": the, "content": "the", "special": true}])
    });
    assert!(!folder.tokenizer().encode("the").contains(&the));
}

#[test]
fn megabyte_runs_round_trip_on_a_small_stack() {
    let run = || {
        for tokenizer in &TOKENIZERS[1..3] {
            for unit in ["q", " ", "\n", "the", "1", " \n"] {
                let text = unit.repeat((1 << 20) / unit.len());
                assert!(tokenizer.decode(&tokenizer.encode(&text)) == text.as_bytes(), "{unit:?}");
            }
        }
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(run).unwrap().join().unwrap();
}

#[test]
fn half_a_character_and_nul_become_byte_tokens() {
    for tokenizer in &*TOKENIZERS {
        for bytes in [&b"\xE2\x82"[..], b"a\0b", b"the\xE2\x82 cat\xFF"] {
            assert_eq!(tokenizer.decode(&tokenizer.encode(bytes)), bytes);
        }
    }
}

#[test]
fn an_unknown_or_inconsistent_vocabulary_is_refused_by_name() {
    let file = Folder::new("qwen2").open().unwrap();
    let cases: [(&str, Value, &str); _] = [
        ("tokenizer.ggml.pre", "falcon".into(), "`falcon`"),
        ("tokenizer.ggml.model", "bert".into(), "`bert`"),
        ("tokenizer.ggml.eos_token_id", 800u32.into(), "eos_token_id` is 800"),
        ("tokenizer.ggml.token_type", vec![1i32].into(), "token_type"),
        ("tokenizer.ggml.merges", vec!["ab".to_owned()].into(), "\"ab\""),
    ];
    for (key, value, cause) in cases {
        assert_refused(
            Tokenizer::new(&reopen(Writer::from(&file).set(key, value)).unwrap()),
            &["model.gguf", cause],
        );
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_bytes_round_trip(bytes in any::<Vec<u8>>(), text in r"(\PC|\s|the|<s>|<think>|'s|[0-9]){0,40}") {
        for tokenizer in &*TOKENIZERS {
            for input in [&bytes, text.as_bytes()] {
                prop_assert_eq!(tokenizer.decode(&tokenizer.encode(input)), input);
                prop_assert_eq!(tokenizer.decode(&tokenizer.encode_with_control(input)), input);
            }
        }
    }
}
