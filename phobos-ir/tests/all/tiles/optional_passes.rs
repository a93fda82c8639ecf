//! The passes that only make a kernel faster or smaller, on random programs.

use phobos_ir::Chip;
use phobos_ir::device::Code;
use phobos_ir::ir::{Block, Kernel, Op, Switches};
use phobos_ir::sim::Simulator;
use phobos_testkit::tiles::case::Case;
use phobos_testkit::tiles::examples;
use phobos_testkit::tiles::random::program;

fn lower(case: &Case, chip: Chip, switches: Switches) -> Kernel {
    case.request
        .clone()
        .switches(switches)
        .lower(chip)
        .unwrap_or_else(|error| panic!("{}: {error}", case.name))
}

/// Each program is checked exactly against plain Rust, so all its variants give equal values.
fn compare_on_and_off(seeds: std::ops::Range<u64>) {
    // How many programs each pass changes.
    let mut changed = [0; 3];
    for seed in seeds.clone() {
        let (case, chip) = (program(seed), [Chip::SM_80, Chip::SM_90][seed as usize % 2]);
        let [on, alone @ .., _] = [0, 1, 2, 4, 7].map(|off: u8| {
            let [no_pipelining, no_barrier_elision, no_shared_reuse] = [1, 2, 4].map(|bit| off & bit != 0);
            let switches =
                Switches { no_pipelining, no_barrier_elision, no_shared_reuse, ..Switches::default() };
            let kernel = match case.request.clone().switches(switches).lower(chip) {
                Err(error) if no_shared_reuse && error.to_string().contains("bytes of shared memory") => {
                    return None;
                }
                lowered => lowered.unwrap_or_else(|error| panic!("{}: {error}", case.name)),
            };
            let report = kernel.report();
            case.check(&Simulator::new(chip).seed(seed), &Code::Ir(kernel.into()));
            Some(report)
        });
        changed
            .iter_mut()
            .zip(alone)
            .for_each(|(count, off)| *count += u64::from(off.is_some() && off != on));
    }
    assert!(
        changed.iter().all(|&count| count >= (seeds.end - seeds.start) / 4),
        "too few were changed: {changed:?}"
    );
}

#[test]
fn values_are_the_same_with_each_pass_on_and_off() {
    compare_on_and_off(100..112);
}

#[test]
#[ignore = "slow: a thousand kernels"]
fn values_are_the_same_with_each_pass_on_and_off_in_many_programs() {
    compare_on_and_off(200..400);
}

/// Removes the barrier that `*skip` others come before, and says whether there was one.
fn drop_barrier(block: &mut Block, skip: &mut usize) -> bool {
    for position in 0..block.len() {
        if matches!(block[position].op, Op::Barrier { .. }) {
            if *skip == 0 {
                block.remove(position);
                return true;
            }
            *skip -= 1;
        }
        if block[position].blocks.iter_mut().any(|inner| drop_barrier(inner, skip)) {
            return true;
        }
    }
    false
}

/// For each barrier, whether the simulator faults without it. Where it does not, the values must be right.
fn missed(case: &Case, chip: Chip) -> Vec<bool> {
    let sound = lower(case, chip, Switches::default());
    let without = |barrier: usize| {
        let mut kernel = sound.clone();
        drop_barrier(&mut kernel.body, &mut { barrier }).then(|| {
            let fault = case.run(&Simulator::new(chip).seed(barrier as u64), &Code::Ir(kernel.into())).err();
            let text = fault.map(|fault| fault.to_string());
            text.inspect(|text| assert!(text.contains("race") || text.contains("unwritten"), "{text}"))
                .is_some()
        })
    };
    (0..).map_while(without).collect()
}

#[test]
fn a_dropped_barrier_is_caught_or_was_not_needed() {
    // The passes cannot know which branches run, or that two windows of a tensor lie apart.
    let caught: Vec<bool> = (100..108).flat_map(|seed| missed(&program(seed), Chip::SM_80)).collect();
    let count = caught.iter().filter(|&&it| it).count();
    assert!(count >= 40 && 3 * count >= caught.len(), "{count} of {} were caught", caught.len());
}

#[test]
fn every_barrier_of_a_pipelined_product_is_needed() {
    for chip in [Chip::SM_75, Chip::SM_80] {
        let caught = missed(&examples::gemm()[0], chip);
        assert!(!caught.is_empty() && !caught.contains(&false), "{chip}: {caught:?}");
    }
}

#[test]
fn the_report_tells_what_the_passes_did() {
    let source = "kernel k(X: tensor<f32>[64, 64], Y: tensor<f32>[64, 64], Z: tensor<f32>[64, 64]) {
        Y[:, :] = transpose(X[:, :])
        Z[:, :] = transpose(X[:, :] + 1.0)
        barrier()
    }";
    let report = lower(&Case::new("k", source), Chip::SM_80, Switches::default()).report();
    for line in [
        "shared memory: 16384 bytes",
        "2 of 2 buffers share bytes, which saves 16384",
        "barriers: 3 kept and 5 dropped between tile ops, and 1 of the source",
        "pipelining: none",
    ] {
        assert!(report.contains(line), "{report}");
    }
    let report = lower(&examples::gemm()[0], Chip::SM_75, Switches::default()).report();
    assert!(report.contains("pipelining: 2 deep"), "{report}");
}
