//! The host's process survives its threads, its limits, unloading and `fork()`.

use std::path::Path;
use std::process::Command;

use phobos_testkit::needs;
use phobos_testkit::tiny::Tiny;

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

/// Runs `memory.c` with so many MiB to spare from `stage` on, and returns how many calls were refused with each.
fn refusals(model: &Path, stage: &str, spare_mib: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let folder = tempfile::tempdir().unwrap();
    let program = build("phobos-capi/tests/memory.c", folder.path(), "libphobos.so", "");
    let count = |mib: usize| {
        let mut command = Command::new(&program);
        run(command.arg(model).arg(folder.path().join("session")).arg(stage).arg(mib.to_string()))
            .parse()
            .unwrap()
    };
    spare_mib.into_iter().map(count).collect()
}

/// Its vocabulary, logits and recurrent states each take more than the margin that is kept for small allocations.
fn roomy() -> Tiny {
    let words = (0..60_000).map(|word| format!("word{word}").into_bytes()).collect();
    Tiny { layers: 2, width: 32, delta_value_heads: 64, delta_head_size: 256, words, ..Tiny::of("qwen35moe") }
}

#[test]
fn a_lack_of_address_space_is_an_error_after_which_calls_work() {
    let model = roomy().save();
    for stage in ["load", "use"] {
        let refused = refusals(&model, stage, [2, 20, 60, 127, 270, 4096]);
        assert!(refused[0] > 0 && refused[5] == 0, "{stage}: {refused:?}");
    }
    // Some of these leave a tiny model room for a reply, but not for the stack of the thread that a poll starts.
    refusals(&in_repository(TINY_MODEL), "use", 16..22);
}

#[test]
#[ignore = "slow: runs a model under several hundred limits"]
fn no_limit_on_address_space_aborts() {
    let real = needs::real_model();
    for stage in ["load", "use"] {
        refusals(&roomy().save(), stage, (1..40).chain((40..600).step_by(7)));
        if let Some(model) = &real {
            refusals(model, stage, (10..800).step_by(65));
        }
    }
    refusals(&in_repository(TINY_MODEL), "word", [50, 130, 260, 400, 700]);
}

#[test]
fn a_word_of_120_mib_is_too_long_for_a_prompt_and_can_be_tokenized() {
    assert_eq!(refusals(&in_repository(TINY_MODEL), "word", [3500]), [0]);
}
