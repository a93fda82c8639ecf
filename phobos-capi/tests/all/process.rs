//! The host's process survives its threads, its limits, unloading and `fork()`.

use std::process::Command;

use crate::{TINY_MODEL, build, compiler, in_repository, library, run};

/// Runs a program that takes the tiny model and a path to save to.
fn passes(source: &str) {
    let folder = tempfile::tempdir().unwrap();
    let program = build(source, folder.path(), "libphobos.so", "-pthread");
    run(Command::new(program).arg(in_repository(TINY_MODEL)).arg(folder.path().join("session")));
}

#[test]
fn a_thread_that_waits_on_a_session_holds_up_no_other() {
    passes("phobos-capi/tests/threads.c");
}

#[test]
fn the_child_of_a_fork_is_refused_its_parents_model_and_loads_its_own() {
    passes("phobos-capi/tests/fork.c");
}

#[test]
fn the_library_is_marked_to_stay_loaded() {
    assert!(run(Command::new("readelf").arg("-d").arg(library("libphobos.so"))).contains("NODELETE"));
}

#[test]
#[ignore = "slow: loads a model 1,100 times"]
fn memory_stays_flat_however_often_the_library_is_opened_and_closed() {
    let folder = tempfile::tempdir().unwrap();
    let (program, source) = (folder.path().join("program"), in_repository("phobos-capi/tests/unload.c"));
    run(compiler("cc").arg(source).args(["-ldl", "-pthread", "-o"]).arg(&program));
    let growth = run(Command::new(program).arg(library("libphobos.so")).arg(in_repository(TINY_MODEL)));
    eprintln!("the heap grew by {growth} KiB");
    // The allocator's arenas keep a little, and a leak of 100 bytes a round would be more.
    assert!(growth.parse::<i64>().unwrap() < 100, "{growth} KiB");
}
