//! The header and the libraries, as a C compiler and its programs meet them.
#![cfg(target_os = "linux")]

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use phobos_nn::{GenerateOptions, Message, Model};

const TINY_MODEL: &str = "phobos-nn/tests/data/llama.gguf";
const ODD_NAMES: [&[u8]; 2] = ["模型 é".as_bytes(), b"not \xFF UTF-8"];

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Cargo leaves the libraries beside the test.
fn library(name: &str) -> PathBuf {
    env::current_exe().unwrap().with_file_name(name)
}

#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn compiler(name: &str) -> Command {
    let mut command = Command::new(name);
    command.args(["-Wall", "-Wextra", "-Werror", "-pedantic", "-I"]).arg(in_repository("include"));
    command
}

/// Compiles a program into `folder`, against a library and those that it needs.
fn build(source: &str, folder: &Path, against: &str, needs: &str) -> PathBuf {
    let program = folder.join("program");
    run(compiler("cc")
        .arg("-std=c99")
        .arg(in_repository(source))
        .arg(library(against))
        .args(needs.split_whitespace())
        .arg("-o")
        .arg(&program));
    program
}

/// What the example prints, by way of the Rust API.
fn answer(model: &Path, question: &str) -> String {
    let options = GenerateOptions::new().temperature(0.0).max_tokens(128);
    let mut session = Model::load(model).unwrap().session();
    session.chat(&[Message::user(question)], &options).unwrap().text().unwrap() + "\n"
}

#[test]
fn the_header_is_what_cbindgen_writes() {
    let config = cbindgen::Config::from_file(in_repository("phobos-capi/cbindgen.toml")).unwrap();
    let builder =
        cbindgen::Builder::new().with_config(config).with_src(in_repository("phobos-capi/src/lib.rs"));
    let fresh = Path::new(env!("CARGO_TARGET_TMPDIR")).join("phobos.h");
    builder.generate().unwrap().write_to_file(&fresh);
    let unchanged = fs::read(&fresh).ok() == fs::read(in_repository("include/phobos.h")).ok();
    assert!(unchanged, "the header is out of date: cp {} include/", fresh.display());
}

#[test]
fn the_header_is_valid_cpp() {
    run(compiler("c++")
        .args(["-std=c++11", "-fsyntax-only", "-x", "c++"])
        .arg(in_repository("include/phobos.h")));
}

#[test]
fn the_library_exports_the_headers_functions_and_nothing_else() {
    let symbols = run(Command::new("nm").args(["-D", "--defined-only", "-j"]).arg(library("libphobos.so")));
    let header = fs::read_to_string(in_repository("include/phobos.h")).unwrap();
    let code = header.lines().filter(|line| !line.trim_start().starts_with("//"));
    let declared = code.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next());
    let declared: BTreeSet<&str> = declared.filter(|name| name.starts_with("phobos_")).collect();
    assert_eq!(symbols.lines().collect::<BTreeSet<_>>(), declared);
}

#[test]
fn the_library_keeps_the_headers_promises() {
    let folder = tempfile::tempdir().unwrap();
    let program = build("phobos-capi/tests/contract.c", folder.path(), "libphobos.so", "");
    let cache = cfg!(feature = "jit").then(|| folder.path().join(OsStr::from_bytes(&ODD_NAMES.concat())));
    run(Command::new(program).arg(in_repository(TINY_MODEL)).args(&cache));
    assert!(cache.is_none_or(|cache| cache.join("sm_75").read_dir().unwrap().count() > 0));
}

#[test]
fn the_example_answers_with_a_model_under_any_path() {
    let root = tempfile::tempdir().unwrap();
    let program = build("examples/c/chat.c", root.path(), "libphobos.so", "");
    let expected = answer(&in_repository(TINY_MODEL), "Hello é");
    for name in ODD_NAMES.map(OsStr::from_bytes) {
        let folder = root.path().join(name);
        let model = folder.join(name).with_extension("gguf");
        fs::create_dir(&folder).unwrap();
        fs::copy(in_repository(TINY_MODEL), &model).unwrap();
        let mut command = Command::new(&program);
        assert_eq!(run(command.arg(model).arg("Hello é").env("PHOBOS_KERNEL_CACHE_DIR", folder)), expected);
    }
}

#[test]
fn the_example_launches_a_kernel() {
    let folder = tempfile::tempdir().unwrap();
    let mut program = Command::new(build("examples/c/launch.c", folder.path(), "libphobos.so", ""));
    program.arg(in_repository("examples/kernels/saxpy.ph")).env("PHOBOS_KERNEL_CACHE_DIR", folder.path());
    assert_eq!(run(&mut program), "12 24 36 48\n");
}

#[test]
fn the_example_answers_with_a_real_model() {
    let Some(model) = env::var_os("PHOBOS_TEST_MODEL") else {
        return eprintln!("skipped: PHOBOS_TEST_MODEL does not name the SmolLM2-135M-Instruct folder");
    };
    let folder = tempfile::tempdir().unwrap();
    let program = build("examples/c/chat.c", folder.path(), "libphobos.so", "");
    let answer = run(Command::new(program).arg(model).arg("What is the capital of France?"));
    assert!(answer.contains("Paris"), "{answer}");
}

#[test]
#[ignore = "links LLVM into a program, which is slow"]
fn the_example_links_statically() {
    let (folder, model) = (tempfile::tempdir().unwrap(), in_repository(TINY_MODEL));
    let mut needs = String::from("-lm -Wl,--gc-sections");
    if cfg!(feature = "jit") {
        let config = Path::new(&env::var_os("MLIR_SYS_220_PREFIX").unwrap()).join("bin/llvm-config");
        let llvm = run(Command::new(config).args(["--link-static", "--ldflags", "--libs"]));
        needs = format!("{llvm} -lstdc++ -lz -lzstd {needs}");
    }
    let program = build("examples/c/chat.c", folder.path(), "libphobos.a", &needs);
    assert_eq!(run(Command::new(program).arg(&model).arg("Hello")), answer(&model, "Hello"));
}
