//! Every kernel must run right on a card with few SMs, or with little shared memory.

use std::env;
use std::path::Path;
use std::process::Command;

use phobos_ir::{Chip, Request};
use phobos_nn::Format;

use crate::guest::GRAPHICS_LIMIT;

/// Tiny models are too narrow to fill the ring of weights.
fn projections_fit(formats: &[Format], widths: &[usize]) {
    let matvec = Request::file(Path::new(env!("CARGO_MANIFEST_DIR")).join("kernels/linear/matvec.ph"));
    for (format, &width) in formats.iter().flat_map(|format| widths.iter().map(move |width| (format, width)))
    {
        let file = format!("../quant/formats/{}.ph", format.name().to_ascii_lowercase());
        let request = matvec.clone().set("FORMAT_A", &file).set("INPUTS", width).set("OUTPUTS_A", 4096);
        for chip in [Chip::SM_120, Chip::SM_120.with_shared_limit(GRAPHICS_LIMIT)] {
            for rows in [1, 8] {
                let request = request.clone().set("EPILOGUE", "epilogues/store.ph").set("MAX_ROWS", rows);
                request
                    .lower(chip)
                    .unwrap_or_else(|error| panic!("{format}, {width} wide, {rows} rows on {chip}: {error}"));
            }
        }
    }
}

#[test]
fn a_wide_projection_fits_a_small_sm() {
    projections_fit(&[Format::Q6_K], &[4096]);
}

#[test]
#[ignore = "slow: lowers about 400 kernels"]
fn wide_projections_fit_a_small_sm_in_every_format() {
    projections_fit(Format::ALL, &[1024, 2560, 4096, 14_336]);
}

/// The variable holds for a whole process, so the tests of the reference models run in one of their own.
#[test]
#[ignore = "slow: runs the reference models again, with more blocks than the simulator usually has"]
fn the_models_are_right_with_20_sms() {
    let mut tests = Command::new(env::current_exe().unwrap());
    let output = tests.arg("reference").env("PHOBOS_SMS", "20").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && !report.contains(" 0 passed"), "{report}");
}
