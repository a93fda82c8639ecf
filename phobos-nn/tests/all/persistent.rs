//! The persistent kernel must give the graph's bits. In the simulator it is also checked for races and deadlock.

use phobos_codegen::Compiler;
use phobos_ir::device::{Device as _, Launch, Memory};
use phobos_ir::sim::Simulator;
use phobos_ir::{Argument, Chip, Request, Scalar};
use phobos_nn::{Device, Format, LoadOptions, Trial, tune};
use phobos_testkit::tiny::{ARCHITECTURES, Tiny};

use crate::gpus;

#[track_caller]
fn assert_forms_agree(tiny: &Tiny, options: &LoadOptions) {
    let tuning = tune(tiny.save(), options).unwrap();
    assert!(tuning.trials().len() >= 2);
    for Trial { rows, persistent, .. } in tuning.trials() {
        assert!(persistent.is_ok(), "{}, {rows} rows, {options:?}: {persistent:?}", tiny.architecture);
    }
}

fn simulated(chip: Chip, multiprocessors: u32, seed: u64) -> (Simulator, LoadOptions) {
    let simulator = Simulator::new(chip).multiprocessors(multiprocessors).seed(seed);
    (simulator.clone(), LoadOptions::new().simulator(simulator))
}

#[test]
fn one_launch_takes_the_layers_and_gives_the_bits_of_the_graph() {
    let formats = vec![("blk.1.attn_v", Format::Q6_K), ("ffn_down", Format::Q8_0)];
    let tiny = Tiny { format: Format::Q4_K, formats, hidden: 512, ..Tiny::default() };
    let (simulator, options) = simulated(Chip::SM_86, 3, 0);
    assert_forms_agree(&tiny, &options);
    let launched = simulator.take_launched();
    let last_fused = launched.iter().rposition(|kernel| kernel == "persistent").unwrap();
    assert!(!launched[..last_fused].iter().any(|kernel| kernel == "matvec"), "{launched:?}");

    for card in gpus().into_iter().filter(|device| matches!(device, Device::Cuda(_))) {
        assert_forms_agree(&tiny, &LoadOptions::new().device(card));
    }
}

#[test]
fn a_model_with_too_many_kernels_uses_the_graph() {
    let formats = vec![
        ("blk.1", Format::Q8_0),
        ("blk.2", Format::Q6_K),
        ("blk.3", Format::BF16),
        ("blk.4", Format::Q4_K),
    ];
    let tiny = Tiny { layers: 5, formats, ..Tiny::default() };
    let tuning = tune(tiny.save(), &simulated(Chip::SM_75, 1, 0).1).unwrap();
    for trial in tuning.trials() {
        assert!(
            !trial.persistent_wins() && trial.persistent.as_ref().unwrap_err().contains("16 is the most")
        );
    }
}

#[test]
fn a_wait_that_expires_fails_the_pass_and_ends() {
    let stuck = "kernel stuck(failed: tensor<u32>[1], hangs: bool) {
        wait_for_previous()
        while hangs && ctx.block.x == 0 && load<relaxed>(failed[0]) == 0 {}
    }";
    let request = Request::file(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/common/persistent.ph"))
        .set("MAX_POLLS", 1000)
        .stages([Request::text("stuck.ph", stuck)]);
    let device = Simulator::new(Chip::SM_75);
    let function = device.load(&Compiler::new().compile_for(&request, device.info()).unwrap()).unwrap();
    let (stream, [table, failed]) =
        (device.stream().unwrap(), [3 * 384, 4].map(|bytes| device.allocate(bytes).unwrap()));
    for hangs in [0, 1] {
        // One round of body 0, on a grid of 2 x 1 x 1.
        let mut entry = [0; 48];
        entry[..6].copy_from_slice(&[0, 2 | 1 << 32, 1 | 1 << 32, 0, failed.region().address(), hangs]);
        device.write(&stream, table.region(), bytemuck::cast_slice(&entry.repeat(3))).unwrap();
        device.fill(&stream, failed.region(), 0).unwrap();
        let arguments = [
            Argument::tensor(table.region(), Scalar::U64, &[3, 48]),
            Argument::tensor(failed.region(), Scalar::U32, &[1]),
        ];
        device.launch(&stream, &Launch::new(&function, &arguments, Some([2, 1, 1])).unwrap()).unwrap();
        let mut word = [0; 4];
        device.read(&stream, &mut word, failed.region()).unwrap();
        assert_eq!(u64::from(u32::from_le_bytes(word)), hangs);
    }
}

#[test]
#[ignore = "slow: runs every architecture in both forms on three chips"]
fn every_architecture_fuses_on_every_kind_of_chip() {
    for (seed, architecture) in (1..).zip(ARCHITECTURES) {
        let tiny = Tiny { format: Format::Q4_K, ..Tiny::of(architecture) };
        for (chip, multiprocessors) in [(Chip::SM_75, 2), (Chip::SM_86, 20), (Chip::SM_90, 3)] {
            assert_forms_agree(&tiny, &simulated(chip, multiprocessors, seed).1);
        }
    }
}
