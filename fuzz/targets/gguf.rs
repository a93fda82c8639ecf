#![no_main]

#[path = "../../phobos-nn/tests/all/fuzzing/gguf.rs"]
mod gguf;
#[path = "../../phobos-nn/tests/all/tiny.rs"]
mod tiny;

phobos_fuzz::fuzzer!(gguf);
