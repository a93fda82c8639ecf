//! A short run of the fuzzers that need only the public API.

use phobos_fuzz_checks::{gguf, kernel, session};
use phobos_testkit::mutations;

#[test]
fn a_damaged_model_runs_or_is_refused_by_name() {
    mutations::check_all(&gguf::seeds(), 100, gguf::check);
}

#[test]
fn damaged_source_compiles_or_is_refused_by_name() {
    mutations::check_all(&kernel::seeds(), 10, kernel::check);
}

#[test]
fn a_saved_cache_of_the_wrong_size_is_refused_by_name() {
    let mut saved = session::seeds().remove(1);
    let is_last_length = |&at: &usize| saved[at..at + 8] == ((saved.len() - at - 8) as u64).to_le_bytes();
    let at = (0..saved.len() - 8).find(is_last_length).unwrap();
    saved.splice(at.., 0u64.to_le_bytes());
    session::check(&saved);
}

#[test]
fn a_damaged_session_is_restored_or_refused_and_harms_no_other() {
    mutations::check_all(&session::seeds(), 100, session::check);
}
