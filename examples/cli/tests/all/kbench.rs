//! `phobos kbench`, at small sizes in the simulator.

use std::fs;

use serde_json::Value as Json;

use crate::{Home, Outcome};

const KBENCH: &str = "kbench --device sim -r 1";

#[test]
fn every_row_is_checked_and_reported() {
    let home = Home::new();
    let table =
        home.phobos(&format!("{KBENCH} --size 64 --no-tune --csv out.csv --json out.json")).succeeds();
    let lines: Vec<Json> = serde_json::from_slice(&fs::read(home.path("out.json")).unwrap()).unwrap();
    let csv = fs::read_to_string(home.path("out.csv")).unwrap();
    assert_eq!((lines.len(), table.lines().count(), csv.lines().count()), (11, 13, 12));
    assert!(csv.starts_with("row,shape,") && csv.contains("\n\"f16\",\"64x64x64\","), "{csv}");
    assert!(lines.iter().all(|line| line["rate"].as_f64() > Some(0.0) && line["share_of_cublas"].is_null()));
}

#[test]
fn a_row_is_tuned_once() {
    let home = Home::new();
    let run = |flags: &str| home.phobos(&format!("{KBENCH} --size 32 --only saxpy {flags}")).streams();
    for (flags, tunes) in [("", true), ("", false), ("--retune", true)] {
        let (table, notes) = run(flags);
        assert!(table.contains('=') && notes.contains("tuning saxpy") == tunes, "{table}{notes}");
    }
}

#[test]
fn wrong_values_get_no_time_and_stop_no_other_combination() {
    let home = Home::new();
    let source = "@autotune(SKIP in [0], TIMES in [1])\n@launch(32)\n@grid(ceil_div(N, 32))\n\
        kernel k(from: tensor<f32>[N], to: tensor<f32>[N], by: f32) {\n\
          let i = ctx.block.x * 32 + ctx.thread\n\
          if i < N - SKIP { to[i] += f32(TIMES) * by * from[i] }\n}";
    home.write("saxpy.ph", source);
    let line = format!("{KBENCH} --size 8 --only saxpy --kernels . --set SKIP=1,0 --set TIMES=2,1");
    let output = home.phobos(&line).output().unwrap();
    let (table, notes) =
        (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap());
    assert_eq!(output.status.code(), Some(1));
    assert!(table.lines().count() == 3 && table.ends_with("SKIP=0 TIMES=1\n"), "{table}");
    assert!(notes.contains("SKIP=1 TIMES=1: wrong values: element 127") && notes.contains("3 of"), "{notes}");
    home.phobos("kbench --only f64").is_refused(&["f64", "split-k"]);
}
