use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use phobos_gguf::{Format, ModelFile, Result, Tensor, Tokenizer, Writer, shard_names};
use phobos_testkit::reference;
use proptest::prelude::*;

use crate::{assert_refused, assert_same_tensors, reopen, seeded};

fn tensors() -> [Tensor; 3] {
    [("first", [3, 1], Format::F32), ("second", [32, 2], Format::Q8_0), ("third", [16, 1], Format::F16)]
        .map(|(name, shape, format)| Tensor::random(name, &shape, format, 1.0, 1).unwrap())
}

pub fn tiny() -> Writer {
    let mut writer = Writer::new();
    writer.set("general.architecture", "llama").set("llama.block_count", 2u32);
    writer.set("tokenizer.ggml.model", "gpt2").set("tokenizer.ggml.pre", "gpt-2");
    writer.set("tokenizer.ggml.tokens", ["a", "b", "ab"].map(String::from).to_vec());
    writer.set("tokenizer.ggml.merges", vec!["a b".to_owned()]).set("tokenizer.ggml.eos_token_id", 2u32);
    for tensor in tensors() {
        writer.add(tensor);
    }
    writer
}

fn tiny_bytes() -> Vec<u8> {
    bytes_of(&tiny())
}

pub fn bytes_of(writer: &Writer) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    writer.write(dir.path().join("model.gguf")).unwrap();
    fs::read(dir.path().join("model.gguf")).unwrap()
}

fn open_bytes(bytes: &[u8]) -> Result<ModelFile> {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("model.gguf"), bytes).unwrap();
    ModelFile::open(dir.path().join("model.gguf"))
}

/// Opens the tiny file with `patch` written at `offset` from the end of the first `anchor` in it.
fn open_patched(anchor: &str, offset: isize, patch: &[u8]) -> Result<ModelFile> {
    let mut bytes = tiny_bytes();
    let found = bytes.windows(anchor.len()).position(|window| window == anchor.as_bytes()).unwrap();
    bytes[(found + anchor.len()).checked_add_signed(offset).unwrap()..][..patch.len()].copy_from_slice(patch);
    open_bytes(&bytes)
}

#[test]
fn every_kind_of_value_and_tensor_survives_writing() {
    for alignment in [1u32, 32, 4096] {
        let mut writer = tiny();
        writer.set("general.alignment", alignment).set("i8", -1i8).set("u16", 2u16).set("i64", -3i64);
        writer
            .set("f64", 0.5f64)
            .set("flags", vec![true, false])
            .set("bytes", vec![1u8, 2])
            .set("text", "é\0");
        let file = reopen(&writer).unwrap();
        assert_eq!(
            (file.get("i8").ok(), file.get("u16").ok(), file.get("i64").ok()),
            (Some(-1i64), Some(2usize), Some(-3i32))
        );
        assert_eq!((file.get("f64").ok(), file.get("text").ok()), (Some(0.5f32), Some("é\0")));
        assert_eq!(
            (file.get("flags").ok(), file.get("bytes").ok()),
            (Some(vec![true, false]), Some(vec![1u32, 2]))
        );
        for (read, written) in file.tensors().iter().zip(tensors()) {
            assert_eq!(
                (read.name(), read.shape(), read.bytes()),
                (written.name(), written.shape(), written.bytes())
            );
            assert!(read.bytes().as_ptr().cast::<u32>().is_aligned());
        }
    }
}

#[test]
fn getters_name_the_file_and_the_key() {
    let file = reopen(tiny().set("negative", -1i32)).unwrap();
    assert_refused(file.get::<u32>("absent"), &["model.gguf", "`absent` is missing"]);
    assert_refused(
        file.optional::<u32>("general.architecture"),
        &["model.gguf", "general.architecture", "\"llama\""],
    );
    assert_refused(file.get::<usize>("negative"), &["`negative`", "-1"]);
    assert_refused(file.tensor("fourth"), &["model.gguf", "`fourth` is missing"]);
    assert_eq!(file.optional::<u32>("absent").unwrap(), None);
}

#[test]
fn a_file_cut_at_any_length_is_refused() {
    let bytes = tiny_bytes();
    for len in 0..bytes.len() {
        assert_refused(open_bytes(&bytes[..len]), &["model.gguf", "cut off"]);
    }
    assert_refused(open_bytes(&bytes[..bytes.len() - 1]), &["tensor `third`"]);
}

#[test]
fn absurd_counts_are_refused_before_anything_is_allocated() {
    let huge = (1u64 << 60).to_le_bytes();
    assert_refused(open_patched("GGUF", 4, &huge), &["model.gguf", "tensor count"]);
    assert_refused(open_patched("GGUF", 4, &100_000u64.to_le_bytes()), &["limit of 65536"]);
    assert_refused(open_patched("GGUF", 12, &huge), &["model.gguf", "key count"]);
    assert_refused(open_patched("GGUF", 20, &huge), &["key 0", "length"]);
    assert_refused(open_patched("general.architecture", 4, &huge), &["general.architecture", "length"]);
    assert_refused(open_patched("general.architecture", 7, &[8]), &["limit of 67108864"]);
    assert_refused(open_patched("ggml.tokens", 8, &huge), &["tokenizer.ggml.tokens", "length"]);
    assert_refused(open_patched("second", 0, &[255; 4]), &["`second`", "dimensions"]);
    assert_refused(open_patched("second", 12, &huge), &["`second`", "too large"]);
    assert_refused(open_patched("third", 24, &huge), &["`third`", "offset"]);
}

#[test]
fn malformed_headers_are_refused_with_the_cause() {
    assert_refused(reopen(tiny().set("", 1u8)), &["model.gguf", "key 0", "empty"]);
    assert_refused(reopen(tiny().set("general.alignment", 0u32)), &["general.alignment"]);
    assert_refused(open_bytes(b"<!DOCTYPE html>"), &["model.gguf", "not a GGUF", "web page"]);
    assert_refused(open_bytes(b"\xEF\xBB\xBF\r\n<HTML>"), &["web page"]);
    assert_refused(open_bytes(b"version https://git-lfs.github.com/spec/v1"), &["git lfs pull"]);
    assert_refused(open_patched("GGUF", 0, &[9]), &["version 9"]);
    assert_refused(open_patched("GGUF", 0, &[0, 0, 0, 3]), &["big-endian"]);
    assert_refused(open_patched("third", -5, b"first"), &["`first` appears twice"]);
    assert_refused(open_patched("tokenizer.ggml.tokens", -6, b"merges"), &["merges`", "twice"]);
}

#[test]
fn tensor_formats_are_never_guessed() {
    assert_refused(open_patched("second", 20, &[15]), &["model.gguf", "`second`", "Q8_K", "not supported"]);
    assert_refused(open_patched("second", 20, &[200]), &["`second`", "unknown type id 200"]);
    assert_refused(open_patched("second", 20, &[0]), &["offset", "after `second` (F32"]);
}

#[test]
fn a_forks_q2_0_with_blocks_of_128_is_refused_by_tensor_and_type() {
    // Such a block takes 34 bytes, as 32 weights do in Q8_0. So a Q8_0 tensor is relabelled, with 4 times the width.
    let relabelled = |writer: &Writer| {
        let mut bytes = bytes_of(writer);
        let shape = bytes.windows(7).position(|name| name == b"ternary").unwrap() + 7 + 4;
        bytes[shape..shape + 8].copy_from_slice(&1024u64.to_le_bytes());
        bytes[shape + 16] = 42;
        open_bytes(&bytes)
    };
    let mut writer = Writer::new();
    writer.add(Tensor::random("ternary", &[256, 8], Format::Q8_0, 1.0, 1).unwrap());
    assert_refused(relabelled(&writer), &["model.gguf", "`ternary` (Q2_0)", "cut off"]);
    writer.add(Tensor::random("wide", &[256, 8], Format::F32, 1.0, 1).unwrap());
    assert_refused(relabelled(&writer), &["model.gguf", "offset", "after `ternary` (Q2_0"]);
}

pub fn write_shards(dir: &Path, stem: &OsStr) -> Vec<PathBuf> {
    let write = |(index, tensor): (usize, Tensor)| {
        let mut writer = if index == 0 { tiny() } else { Writer::new() };
        writer.remove("second").remove("third").add(tensor);
        writer.set("split.no", index as u16).set("split.count", 3u16).set("split.tensors.count", 3i32);
        let mut name = stem.to_owned();
        name.push(format!("-{:05}-of-00003.gguf", index + 1));
        writer.write(dir.join(&name)).unwrap();
        dir.join(name)
    };
    tensors().into_iter().enumerate().map(write).collect()
}

#[test]
fn any_shard_opens_the_whole_model_and_a_missing_one_is_named() {
    let dir = tempfile::tempdir().unwrap();
    let shards = write_shards(dir.path(), "模型 é".as_ref());
    let whole = reopen(&tiny()).unwrap();
    for shard in &shards {
        let file = ModelFile::open(shard).unwrap();
        assert_same_tensors(&file, &whole);
        assert!(file.metadata().eq(whole.metadata()));
    }
    fs::remove_file(&shards[2]).unwrap();
    assert_refused(ModelFile::open(&shards[0]), &["模型 é-00003-of-00003.gguf", "missing"]);
    fs::copy(&shards[1], &shards[2]).unwrap();
    assert_refused(ModelFile::open(&shards[0]), &["00003-of-00003", "holds shard 2"]);
    fs::rename(&shards[0], dir.path().join("renamed.gguf")).unwrap();
    assert_refused(ModelFile::open(dir.path().join("renamed.gguf")), &["renamed.gguf", "one of 3 shards"]);
}

#[test]
#[cfg(target_os = "linux")]
fn shards_need_not_have_utf8_names() {
    use std::os::unix::ffi::OsStrExt;
    let dir = tempfile::tempdir().unwrap();
    let shards = write_shards(dir.path(), OsStr::from_bytes(b"caf\xE9"));
    assert_eq!(ModelFile::open(&shards[1]).unwrap().tensors().len(), 3);
}

#[test]
fn only_a_shards_name_has_siblings() {
    assert_eq!(
        shard_names("a-00002-of-00002.GGUF".as_ref()).unwrap(),
        ["a-00001-of-00002.GGUF", "a-00002-of-00002.GGUF"]
    );
    for name in ["a.gguf", "a-00003-of-00002.gguf", "模型模型模型模型模型.gguf"] {
        assert_eq!(shard_names(name.as_ref()), None);
    }
}

#[test]
fn rewriting_a_file_leaves_its_open_tensors_intact() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("model.gguf");
    tiny().write(&path).unwrap();
    let file = ModelFile::open(&path).unwrap();
    Writer::from(&file).remove("first").write(&path).unwrap();
    assert_same_tensors(&file, &reopen(&tiny()).unwrap());
    assert_eq!(ModelFile::open(&path).unwrap().tensors().len(), 2);
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
}

#[test]
fn a_converted_model_opens() {
    let file = ModelFile::open(reference("llama.gguf")).unwrap();
    assert_eq!((file.architecture().unwrap(), file.tensors().len()), ("llama", 22));
    assert_eq!(file.tensor("blk.1.ffn_down.weight").unwrap().shape(), [192, 256]);
    assert_eq!(Tokenizer::new(&file).unwrap().end_tokens(), [380, 382]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_file_is_refused_by_name_or_is_usable(edits in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4)) {
        let mut bytes = tiny_bytes();
        for (index, byte) in edits {
            *index.get_mut(&mut bytes) = byte;
        }
        match open_bytes(&bytes).and_then(|file| Ok((Tokenizer::new(&file)?, file))) {
            Err(error) => prop_assert!(error.to_string().contains("model.gguf")),
            Ok((tokenizer, file)) => {
                prop_assert!(tokenizer.encode("abba").iter().all(|&id| (id as usize) < tokenizer.vocab_size()));
                prop_assert!(file.tensors().iter().all(|tensor| tensor.to_f32().len() == tensor.rows() * tensor.cols()));
            }
        }
    }
}
