//! Opening and tokenizing with little memory. An allocation that fails and is not fallible aborts the tests.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::ErrorKind;

use phobos_gguf::{EncodeError, Error, Format, ModelFile, Result, Tensor, Tokenizer};
use phobos_testkit::needs;

use crate::folder::Folder;
use crate::gguf::{bytes_of, tiny};
use crate::tokenizer::SENTENCEPIECE;

const MIB: usize = 1 << 20;

thread_local! {
    /// The bytes that this thread may still allocate.
    static ROOM: Cell<usize> = const { Cell::new(usize::MAX) };
}

struct Limited;

#[global_allocator]
static ALLOCATOR: Limited = Limited;

// SAFETY: every block comes from the system's allocator, and goes back to it.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some(rest) = ROOM.get().checked_sub(layout.size()) else { return std::ptr::null_mut() };
        ROOM.set(rest);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        ROOM.set(ROOM.get().saturating_add(layout.size()));
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(block, layout) }
    }
}

fn within<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    ROOM.set(bytes);
    let result = work();
    ROOM.set(usize::MAX);
    result
}

/// Gives `work` more and more memory, until it succeeds. It must have run out before.
#[track_caller]
fn assert_fallible<T>(work: impl Fn() -> Result<T>) {
    let mut room = MIB;
    while let Err(error) = within(room, &work) {
        assert!(
            matches!(&error, Error::Io { cause, .. } if cause.kind() == ErrorKind::OutOfMemory),
            "{error}"
        );
        room += room / 4;
    }
    assert!(room > MIB);
}

#[test]
fn a_model_that_memory_cannot_hold_is_an_error() {
    let tokens = Vec::from_iter((0..100_000).map(|id| format!("t{id}")));
    let merges = Vec::from_iter((10..100_000).map(|id| format!("t{} {}", id / 10, id % 10)));
    let digits = (0..10).map(|digit| digit.to_string());
    let mut writer = tiny();
    writer.set("tokenizer.ggml.tokens", Vec::from_iter(tokens.into_iter().chain(digits)));
    writer.set("tokenizer.ggml.merges", merges).set("text", "a".repeat(8 * MIB));
    writer.add(Tensor::random("large", &[2048, 2048], Format::F16, 1.0, 1).unwrap());
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("game.pack");
    for model in ["gpt2", "llama"] {
        // At an odd offset, the tensors are copied.
        std::fs::write(&path, [&[0], &*bytes_of(writer.set("tokenizer.ggml.model", model))].concat())
            .unwrap();
        assert_fallible(|| Tokenizer::new(&ModelFile::open_part(&path, 1, u64::MAX)?));
    }
    let large = ModelFile::open_part(&path, 1, u64::MAX).unwrap().tensor("large").unwrap();
    assert!(within(MIB, || large.quantize(Format::Q8_0)).unwrap_err().to_string().contains("out of memory"));

    let folder = Folder::new("smollm");
    folder.edit("config.json", |config| config["vocab_size"] = 200_000.into());
    folder.edit("tokenizer_config.json", |config| {
        config["list"] = vec![serde_json::json!({"a": 1}); 20_000].into()
    });
    assert_fallible(|| Tokenizer::new(&folder.open()?));
    if let Some(real) = needs::real_model() {
        assert_fallible(|| Tokenizer::new(&ModelFile::open(&real)?));
    }
}

#[test]
fn a_huge_word_takes_the_memory_of_its_tokens_or_of_the_limit() {
    let (word, bpe) = ("the".repeat(40 * MIB), Folder::new("llama-bpe").tokenizer());
    for tokenizer in [&bpe, &*SENTENCEPIECE] {
        for text in [&word[..], &word[..tokenizer.max_text_bytes(8192)]] {
            assert_eq!(within(4 * MIB, || tokenizer.encode_within(text, 8192)), Err(EncodeError::TooLong));
        }
        let text = &word[..3 * MIB];
        assert_eq!(within(MIB, || tokenizer.encode_within(text, usize::MAX)), Err(EncodeError::OutOfMemory));
        let tokens = tokenizer.encode(text);
        // A growing list is there twice for a moment, and SentencePiece copies the text.
        assert!(within(3 * size_of_val(&*tokens) + text.len() + MIB, || tokenizer.encode(text)) == tokens);
    }
}
