//! What the passes make of a kernel, and what they refuse.

mod barriers;
mod lowering;
mod uniformity;

use phobos_ir::ir::{Kernel, Op, walk};
use phobos_ir::{Chip, Request};

/// A kernel of 128 threads around `body`.
fn source(attributes: &str, body: &str) -> String {
    format!("{attributes}\nkernel k(X: tensor<f32>[M, N], Y: tensor<f32>[M, N], n: i32) {{\n{body}\n}}")
}

fn lower(source: &str, chip: Chip) -> Kernel {
    Request::text("k.ph", source).lower(chip).unwrap_or_else(|error| panic!("{error}"))
}

fn error(source: &str, chip: Chip) -> String {
    match Request::text("k.ph", source).lower(chip) {
        Ok(_) => panic!("this compiles:\n{source}"),
        Err(error) => error.to_string(),
    }
}

fn count(kernel: &Kernel, wanted: impl Fn(&Op) -> bool) -> usize {
    let mut count = 0;
    walk(&kernel.body, &mut |inst| count += usize::from(wanted(&inst.op)));
    count
}

#[test]
fn snapshots_match() {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/all/passes/snapshots");
    for name in ["dead_code", "row_sums", "pipelined_dot"] {
        let kernel = Request::file(folder.join(format!("{name}.ph"))).lower(Chip::SM_80).unwrap();
        let snapshot = folder.join(format!("{name}.ir"));
        if std::env::var_os("PHOBOS_TEST_BLESS").is_some() {
            std::fs::write(&snapshot, kernel.to_string()).unwrap();
        }
        let expected = std::fs::read_to_string(snapshot).unwrap();
        assert!(kernel.to_string() == expected, "if this is right, set PHOBOS_TEST_BLESS:\n{kernel}");
    }
}

#[test]
fn an_op_that_the_chip_lacks_names_the_feature_to_test() {
    let message = error(&source("", "copy_commit()"), Chip::SM_75);
    assert!(message.contains("if chip.async_copy") && message.contains("k.ph:3:"), "{message}");
}

#[test]
fn the_contract_tells_what_the_kernel_does() {
    let text = source("", "shared unused: tensor<f32>[64]; wait_for_previous(); Y[0, 0] = X[0, 0]");
    let contract = lower(&text, Chip::SM_90).contract;
    let written =
        |it: &phobos_ir::Parameter| matches!(it.kind, phobos_ir::ParameterKind::Tensor { written: true, .. });
    assert_eq!(contract.parameters.iter().map(written).collect::<Vec<_>>(), [false, true, false]);
    assert!(contract.dependent && contract.shared_bytes == 0);
    assert!(!lower(&text, Chip::SM_80).contract.dependent);
}

#[test]
fn too_much_shared_memory_says_what_to_do() {
    let body = "shared table: tensor<f32>[16384]; shared more: tensor<f32>[4096]; table[n] = more[n]";
    let message = error(&source("", body), Chip::SM_80);
    assert!(message.contains("`table` takes 65536") && message.contains("marked `@dynshared`"), "{message}");
    assert_eq!(lower(&source("@dynshared", body), Chip::SM_80).contract.shared_bytes, 81920);
    assert!(error(&source("@dynshared", body), Chip::SM_75).contains("sm_75 gives a block at most 65536"));
}

#[test]
fn the_verifier_catches_broken_ir() {
    use phobos_ir::ir::{Level, verify};
    let sound = lower(&source("", "Y[0, 0] = X[0, 0] + f32(n)"), Chip::SM_80);
    let failure = |damage: fn(&mut Kernel)| {
        let mut kernel = sound.clone();
        damage(&mut kernel);
        verify(&kernel, Level::Thread).unwrap_err().message
    };
    assert!(failure(|kernel| kernel.body.reverse()).contains("not in scope"));
    assert!(failure(|kernel| kernel.body.push(kernel.body[0].clone())).contains("second time"));
    assert!(failure(|kernel| kernel.body.last_mut().unwrap().args.reverse()).contains("wrong types"));
}
