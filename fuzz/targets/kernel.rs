#![no_main]

#[path = "../../phobos-nn/tests/all/fuzzing/kernel.rs"]
mod kernel;

phobos_fuzz::fuzzer!(kernel);
