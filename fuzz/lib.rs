//! Makes a fuzzer of a module with `seeds` and `check`, which the tests of `make test` also run.
//!
//! libFuzzer's panic hook aborts before anything unwinds, so a panic that Phobos would catch is a finding too.

use std::fs;
use std::path::Path;

use phobos_testkit::mutations;

/// Puts the seeds in the folder that `cargo fuzz run` starts from.
pub fn sow(target: &str, seeds: Vec<Vec<u8>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&corpus).unwrap();
    for (index, seed) in seeds.iter().enumerate() {
        fs::write(corpus.join(format!("seed-{index}")), seed).unwrap();
    }
}

/// Takes turns between libFuzzer's edits and ours.
pub fn mutate(buffer: &mut [u8], length: usize, most: usize, seed: u32) -> usize {
    if seed.is_multiple_of(2) {
        return libfuzzer_sys::fuzzer_mutate(buffer, length, most);
    }
    let edited = mutations::mutated(&buffer[..length], seed.into());
    let length = edited.len().min(most);
    buffer[..length].copy_from_slice(&edited[..length]);
    length
}

#[macro_export]
macro_rules! fuzzer {
    ($($module:ident)::+) => {
        libfuzzer_sys::fuzz_target!(
            init: $crate::sow(env!("CARGO_BIN_NAME"), $($module)::+::seeds()),
            |input: &[u8]| $($module)::+::check(input)
        );
        libfuzzer_sys::fuzz_mutator!(|buffer: &mut [u8], length: usize, most: usize, seed: u32| {
            $crate::mutate(buffer, length, most, seed)
        });
    };
}
