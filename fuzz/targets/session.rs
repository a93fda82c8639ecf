#![no_main]

#[path = "../../phobos-nn/tests/all/fuzzing/session.rs"]
mod session;
#[path = "../../phobos-nn/tests/all/tiny.rs"]
mod tiny;

phobos_fuzz::fuzzer!(session);
