//! The fuzzers' checks that need only public APIs. Each module has `seeds` and `check`. `fuzz/` runs them under
//! libFuzzer, and the tests of `phobos-nn` on seeded mutations.

pub mod gguf;
pub mod kernel;
pub mod session;
