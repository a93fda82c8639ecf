//! The programs and machines that the library is a guest in.

use std::fs;
use std::path::Path;
use std::process::Command;

use phobos_nn::{GenerateOptions, Model};
use phobos_testkit::needs::{Lack, skip};

use crate::{TINY_MODEL, build, in_repository, run};

/// Runs `binding.c` as `prepare` has it, checks its answer, and returns its backend and the reason for that.
fn choice(prepare: impl FnOnce(&Path) -> Command) -> [String; 2] {
    let (folder, model) = (tempfile::tempdir().unwrap(), in_repository(TINY_MODEL));
    let program = build("phobos-capi/tests/binding.c", folder.path(), "libphobos.so", "");
    let output = run(prepare(&program).arg(&model).env("PHOBOS_KERNEL_CACHE_DIR", folder.path()));
    let lines: Vec<&str> = output.splitn(3, '\n').collect();
    let (mut session, options) =
        (Model::load(model).unwrap().session(), GenerateOptions::new().temperature(0.0));
    assert_eq!(lines[2], session.complete("abc", &options.max_tokens(4)).unwrap().text().unwrap());
    [lines[0], lines[1]].map(String::from)
}

#[test]
fn a_game_uses_the_library_and_exits_while_it_works() {
    let folder = tempfile::tempdir().unwrap();
    let program = build("phobos-capi/tests/guest.c", folder.path(), "libphobos.so", "-pthread");
    let features = cfg!(feature = "constraints").then_some("constraints");
    run(Command::new(program).arg(in_repository(TINY_MODEL)).args(features));
}

#[test]
fn a_binding_for_the_first_header_works_and_no_struct_has_a_layout() {
    let [backend, reason] = choice(|program| Command::new(program));
    assert!(
        if backend == "cpu" { reason.starts_with("no usable GPU") } else { reason.is_empty() },
        "{reason}"
    );
    let header = fs::read_to_string(in_repository("include/phobos.h")).unwrap();
    assert!(!header.lines().any(|line| line.starts_with("typedef struct") && line.contains('{')));
}

#[test]
fn an_old_driver_is_named_and_the_cpu_answers() {
    let words = include_str!("../../../phobos-cuda/src/driver.rs").split('"');
    let names = words.filter(|text| text.contains(" cuInit ")).flat_map(str::split_whitespace);
    let others = names.filter(|name| name.starts_with("cu") && *name != "cuDriverGetVersion");
    let stubs: String = others.map(|name| format!("int {name}(void) {{ __builtin_trap(); }}\n")).collect();
    let version = "int cuDriverGetVersion(int *version) { *version = 11080; return 0; }\n";
    for (source, cause) in [(stubs + version, "it supports CUDA 11.8"), (version.into(), "it lacks cu")] {
        let [backend, reason] = choice(|program| {
            let [source_file, driver] = ["driver.c", "libcuda.so"].map(|name| program.with_file_name(name));
            fs::write(&source_file, source).unwrap();
            run(Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([driver, source_file]));
            let mut command = Command::new(program);
            command.env("LD_LIBRARY_PATH", program.parent().unwrap());
            command
        });
        assert!(backend == "cpu" && reason.contains("too old") && reason.contains(cause), "{reason}");
    }
}

#[test]
fn a_processor_without_avx_answers() {
    const EMULATOR: &str = "qemu-x86_64";
    if Command::new(EMULATOR).arg("--version").output().is_err() {
        return skip(Lack::Setup, format_args!("{EMULATOR} is not installed"));
    }
    let [backend, _] = choice(|program| {
        let mut command = Command::new(EMULATOR);
        command.args(["-cpu", "Nehalem", "-E", "CUDA_VISIBLE_DEVICES="]).arg(program);
        command
    });
    assert_eq!(backend, "cpu");
}
