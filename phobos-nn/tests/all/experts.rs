//! Routed and shared experts, in the shapes and with the scores that the other tests do not bring.

use std::ops::Range;
use std::path::Path;

use phobos_gguf::{ModelFile, Tensor};
use phobos_ir::{Chip, Feature, Request};
use phobos_nn::{Error, Format, LoadOptions, Model};
use phobos_testkit::tiny::{Tiny, save};
use tempfile::TempPath;

use crate::oracle::Expected;
use crate::{TOLERANCE, assert_close, cpu, gpus, oracle, some_tokens, targets};

const ROUTER: &str = "blk.0.ffn_gate_inp.weight";

/// One layer, with attention, and with a shared expert.
fn small() -> Tiny {
    Tiny {
        layers: 1,
        attention_interval: 1,
        width: 64,
        hidden: 32,
        shared_hidden: 32,
        heads: 1,
        kv_heads: 1,
        ..Tiny::of("qwen35moe")
    }
}

fn with_router(tiny: &Tiny, change: impl Fn(usize, &mut [f32])) -> TempPath {
    let mut router = ModelFile::open(tiny.save()).unwrap().tensor(ROUTER).unwrap().to_f32();
    router.chunks_mut(tiny.width).enumerate().for_each(|(expert, row)| change(expert, row));
    save(tiny.writer().add(Tensor::from_f32(ROUTER, &[tiny.width, tiny.experts], &router).unwrap()))
}

#[test]
fn many_experts_in_formats_that_differ() {
    let formats = vec![("ffn_up_exps", Format::Q8_0), ("ffn_down_shexp", Format::Q8_0)];
    let tiny = Tiny { experts: 150, experts_used: 6, shared_hidden: 160, formats, ..small() };
    let path = tiny.save();
    let expected = Expected::from_oracle(&path, 12);
    for device in gpus() {
        let model = Model::load_with(&path, &LoadOptions::new().device(device.clone())).unwrap();
        [7, 12].into_iter().for_each(|batch| expected.check(&model, 12, batch, "6 of 150"));
        let score = |batch| model.session().score(&expected.tokens[..9], batch).unwrap();
        assert!(score(1) == score(8), "in decode a row depends on the others, on {device}");
    }
}

#[test]
#[ignore = "slow: compiles the experts' kernels for six more shapes"]
fn unusual_shapes_of_experts_work() {
    let unshared = Tiny { architecture: "qwen3moe", ..small() };
    for (case, tiny) in [
        ("all experts used", Tiny { experts: 3, experts_used: 3, ..unshared.clone() }),
        ("two scores a lane", Tiny { experts: 33, experts_used: 1, ..unshared.clone() }),
        ("the most experts", Tiny { experts: 512, experts_used: 16, hidden: 16, ..unshared.clone() }),
        ("rows too long for one sweep", Tiny { width: 2352, experts: 4, ..unshared.clone() }),
        ("experts too wide for one sweep", Tiny { hidden: 2352, experts: 4, ..unshared }),
        (
            "the formats of a real file",
            Tiny {
                width: 512,
                hidden: 768,
                shared_hidden: 512,
                experts: 12,
                experts_used: 8,
                format: Format::Q8_0,
                formats: vec![("down_exps", Format::Q6_K), ("_exps", Format::Q4_K)],
                ..small()
            },
        ),
    ] {
        oracle::check(&tiny, 10, &[1, 8, 10], case);
    }
}

/// Every row then picks the same two experts, which fill several tiles while the others have none.
#[test]
fn of_equal_scores_the_lower_experts_win() {
    let (tiny, tokens) = (small(), some_tokens(200, 1));
    let path = with_router(&tiny, |_, row| row.fill(0.0));
    let oracle = Model::load_with(&path, &cpu().cpu_oracle(true)).unwrap();
    let expected = oracle.session().score(&tokens, 1).unwrap();
    for device in gpus() {
        let model = Model::load_with(&path, &LoadOptions::new().device(device.clone())).unwrap();
        for (count, batch) in [(2, 1), (8, 8), (70, 70), (200, 200)] {
            let logits = model.session().score(&tokens[..count], batch).unwrap();
            let (width, case) = (tiny.vocab_size(), format!("batches of {batch} on {device}"));
            assert_close(&logits, &expected[..count * width], width, TOLERANCE, &case);
        }
    }
}

fn nan_scores_fail_the_pass(poisoned: Range<usize>) {
    let path = with_router(&small(), |expert, row| {
        if poisoned.contains(&expert) {
            row[0] = f32::NAN;
        }
    });
    for target in targets() {
        let model = target.load(&path);
        for count in [1, 3, 12] {
            let result = model.session().feed(&some_tokens(count, 1));
            assert!(matches!(result, Err(Error::InvalidLogits)), "{:?}: {result:?}", target.options);
        }
    }
}

#[test]
fn one_nan_score_fails_the_pass() {
    nan_scores_fail_the_pass(5..6);
}

#[test]
#[ignore = "slow: loads one more model on every target"]
fn scores_that_are_all_nan_fail_the_pass() {
    nan_scores_fail_the_pass(0..8);
}

/// The width, the experts' width and the shared one's; how many experts there are, and are used.
type Shape = [usize; 5];
const QWEN36_35B: Shape = [2048, 512, 512, 256, 8];

/// Models of real sizes are too large to simulate, and it is those that fill shared memory.
fn decode_fits([width, hidden, shared, count, used]: Shape, format: Format, chip: Chip) {
    let format = format!("../quant/formats/{}.ph", format.name().to_ascii_lowercase());
    for rows in [1, 8] {
        let kernel = |file: &str, inputs: usize, outputs: usize| {
            (Request::file(Path::new(env!("CARGO_MANIFEST_DIR")).join("kernels").join(file)))
                .set("FORMAT_A", &format)
                .set("INPUTS", inputs)
                .set("OUTPUTS_A", outputs)
                .set("SHARED_WIDTH", shared)
                .set("EXPERTS", count)
                .set("TOP_K", used)
                .set("MAX_ROWS", rows)
        };
        let gate_up = kernel("moe/gate_up.ph", width, 2 * hidden).set("NORMED", true);
        for request in [gate_up, kernel("moe/down.ph", hidden, width)] {
            let case = format!("{used} of {count} in {format}, {width} by {hidden}, {rows} rows on {chip}");
            let contract = request.lower(chip).unwrap_or_else(|error| panic!("{case}: {error}")).contract;
            if rows == 1 && chip.has(Feature::DependentLaunch) {
                assert!(2 * (contract.shared_bytes + 1024) <= chip.sm_shared_bytes(), "{case}");
            }
        }
    }
}

#[test]
fn a_real_shape_fits_in_shared_memory() {
    for chip in [Chip::SM_75, Chip::SM_86, Chip::SM_90] {
        decode_fits(QWEN36_35B, Format::Q5_K, chip);
    }
}

#[test]
#[ignore = "slow: lowers about 600 kernels"]
fn every_real_shape_fits_in_shared_memory() {
    let others = [
        [2048, 768, 0, 128, 8],
        [3072, 1024, 1024, 256, 8],
        [4096, 1536, 0, 128, 8],
        [4096, 1024, 1024, 512, 10],
        [6144, 2560, 0, 160, 8],
    ];
    for shape in others.into_iter().chain([QWEN36_35B]) {
        for format in [Format::IQ1_M, Format::Q4_K, Format::Q5_K, Format::Q6_K, Format::Q8_0, Format::BF16] {
            for chip in [Chip::SM_75, Chip::SM_86, Chip::SM_90, Chip::SM_120] {
                decode_fits(shape, format, chip);
            }
        }
    }
}

#[test]
fn too_many_experts_are_refused_by_number() {
    let path = Tiny { experts: 40, experts_used: 17, ..small() }.save();
    for device in gpus() {
        let error = Model::load_with(&path, &LoadOptions::new().device(device)).unwrap_err();
        assert!(error.to_string().contains("17 experts of 40"), "{error}");
    }
}
