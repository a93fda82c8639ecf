//! What some tests need from outside the repository, and the one rule for a test that lacks it.

use std::env;
use std::fmt::Display;
use std::path::PathBuf;

/// `.ci/run` sets it. The server's `conftest.py` reads it too.
const NO_SKIPS: &str = "PHOBOS_TEST_NO_SKIPS";

/// What a skipped test lacks.
#[derive(Clone, Copy, PartialEq)]
pub enum Lack {
    /// A card, or one of a certain chip or size.
    Card,
    /// Other people's files, which the repository may not hold.
    PublicFiles,
    /// Anything that `.ci/run` installs, downloads or builds.
    Setup,
}

/// Says that a test, or a part of one, is skipped. Under CI a lack of setup fails it instead.
#[track_caller]
pub fn skip(lack: Lack, reason: impl Display) {
    let is_forbidden = lack == Lack::Setup && env::var_os(NO_SKIPS).is_some_and(|value| !value.is_empty());
    assert!(!is_forbidden, "{NO_SKIPS} forbids this skip: {reason}");
    eprintln!("skipped: {reason}");
}

#[track_caller]
fn path_in(variable: &str, lack: Lack, what: &str) -> Option<PathBuf> {
    let path = env::var_os(variable).map(PathBuf::from);
    if path.is_none() {
        skip(lack, format_args!("{variable} does not name {what}"));
    }
    path
}

/// The folder of SmolLM2-135M-Instruct, or else a skip.
#[track_caller]
pub fn real_model() -> Option<PathBuf> {
    path_in("PHOBOS_TEST_MODEL", Lack::Setup, "the folder of SmolLM2-135M-Instruct")
}

/// NVIDIA's assembler, or else a skip.
#[track_caller]
pub fn ptxas() -> Option<PathBuf> {
    path_in("PHOBOS_TEST_PTXAS", Lack::Setup, "ptxas")
}

/// A Python with the scripts' libraries, or else a skip.
#[track_caller]
pub fn python() -> Option<PathBuf> {
    path_in("PHOBOS_TEST_PYTHON", Lack::Setup, "a Python with the scripts' libraries")
}

/// A real model's chat template or vocabulary, by its path under `public/`, or else a skip.
#[track_caller]
pub fn public_file(name: &str) -> Option<PathBuf> {
    let folder = path_in("PHOBOS_TEST_SHARED", Lack::PublicFiles, &format!("a folder with public/{name}"))?;
    Some(folder.join("public").join(name))
}
