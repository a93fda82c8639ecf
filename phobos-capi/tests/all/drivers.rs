//! Drivers that refuse a feature or have little memory, played by the mock in `packaging/tests`.
#![cfg(feature = "jit")]

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use phobos_testkit::tiny::Tiny;
use tempfile::{TempDir, TempPath};

use crate::{build, in_repository, run};

const RESERVE_BYTES: u64 = 512 << 20;

/// A program that replies once on a card whose default form of decode is the persistent kernel.
struct Host {
    folder: TempDir,
    model: TempPath,
}

impl Host {
    fn new() -> Host {
        let (folder, mock) = (tempfile::tempdir().unwrap(), in_repository("packaging/tests/driver.c"));
        let (source, defined) =
            (include_str!("../../../phobos-cuda/src/driver.rs"), fs::read_to_string(&mock).unwrap());
        let is_idle = |name: &&str| {
            name.strip_prefix("cu").is_some_and(|rest| rest.starts_with(char::is_uppercase))
                && !defined.contains(&format!("int {name}("))
        };
        let names: BTreeSet<_> =
            source.split(|c: char| !c.is_alphanumeric() && c != '_').filter(is_idle).collect();
        let [idle, driver] = ["idle.c", "libcuda.so"].map(|name| folder.path().join(name));
        fs::write(
            &idle,
            String::from_iter(names.iter().map(|name| format!("int {name}(void) {{ return 0; }}\n"))),
        )
        .unwrap();
        run(Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([driver, mock, idle]));
        build("phobos-capi/tests/placement.c", folder.path(), "libphobos.so", "");
        let model =
            Tiny { layers: 2, width: 256, hidden: 4096, heads: 2, kv_heads: 1, ..Tiny::default() }.save();
        Host { folder, model }
    }

    /// Where it ran, its bytes there, why not on the card, and what the driver counted.
    fn run(&self, variable: &str, value: &str) -> [String; 4] {
        let mut program = Command::new(self.folder.path().join("program"));
        program.arg(&self.model).env("LD_LIBRARY_PATH", self.folder.path());
        program.env("PHOBOS_KERNEL_CACHE_DIR", self.folder.path());
        program.env_remove("PHOBOS_CHIP").env_remove("PHOBOS_FUSED").env_remove("PHOBOS_GRAPHS");
        let output = run(program.envs([("MOCK_CARD", "86"), ("MOCK_REPORTS", "1"), (variable, value)]));
        Vec::from_iter(output.lines().map(String::from)).try_into().unwrap()
    }
}

/// One test, since its loads share their compiled kernels.
#[test]
fn a_load_takes_the_form_that_the_driver_allows_and_leaves_it_room() {
    let host = Host::new();
    for (variable, value, counts) in [
        ("MOCK_REFUSES", "nothing", "graphs 1, cooperative 1"),
        ("MOCK_REFUSES", "cooperative attribute", "graphs 1, cooperative 0"),
        ("MOCK_REFUSES", "cooperative launch", "graphs 1, cooperative 0"),
        ("MOCK_REFUSES", "cooperative node", "graphs 0, cooperative 1"),
        ("MOCK_REFUSES", "graph", "graphs 0, cooperative 1"),
        ("MOCK_REFUSES", "graph instance", "graphs 0, cooperative 1"),
        ("MOCK_REFUSES", "graph launch", "graphs 0, cooperative 1"),
        ("PHOBOS_GRAPHS", "0", "graphs 0, cooperative 1"),
    ] {
        let [place, _, reason, counted] = host.run(variable, value);
        assert_eq!([&place, &reason, &counted], ["cuda:0, 0 on the CPU", "", counts], "{value}");
    }
    for (refused, cause) in [("compiler", "cannot compile PTX"), ("ptx", "cannot load kernel")] {
        let [place, _, reason, _] = host.run("MOCK_REFUSES", refused);
        assert!(place.starts_with("cpu") && reason.contains(cause), "{place}: {reason}");
    }

    let with_free = |bytes: u64| host.run("MOCK_FREE", &bytes.to_string());
    let whole: u64 = with_free(1 << 36)[1].parse().unwrap();
    assert_eq!(with_free(RESERVE_BYTES + whole)[0], "cuda:0, 0 on the CPU");
    let places = [1, 2, 3, 4, 5, 6, 7].map(|eighths| {
        let [place, bytes, ..] = with_free(RESERVE_BYTES + whole * eighths / 8);
        assert!(place.starts_with("cpu") || bytes.parse::<u64>().unwrap() <= whole * eighths / 8, "{bytes}");
        place
    });
    assert!(places.contains(&"cuda:0, 1 on the CPU".into()), "{places:?}");
    let [place, _, reason, _] = with_free(whole + (2 << 20));
    assert!(place.starts_with("cpu") && reason.contains("out of device memory"), "{place}: {reason}");
}
