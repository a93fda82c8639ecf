//! The tile kernels that `phobos-ir` checks in the simulator, through ptxas and on a card.

#[path = "../../../phobos-ir/tests/all/tiles/case.rs"]
mod case;
#[path = "../../../phobos-ir/tests/all/tiles/examples.rs"]
mod examples;
#[path = "../../../phobos-ir/tests/all/tiles/ops.rs"]
mod ops;
#[path = "../../../phobos-ir/tests/all/tiles/random.rs"]
mod random;

use phobos_ir::Chip;
use phobos_ir::device::Device;

use crate::assembly::{assemble, ptx_of};
use crate::{card, uncached};
use case::Case;

/// The first case of each has the example's default settings.
fn examples() -> [Vec<Case>; 6] {
    use examples::*;
    [saxpy(), gemm(), gemm_f16(), softmax(), attention(), rows()]
}

#[test]
fn the_examples_assemble_for_every_chip_without_spills() {
    for cases in examples() {
        let Case { name, request, .. } = &cases[0];
        for chip in Chip::all() {
            let code = uncached().compile(request, chip).unwrap_or_else(|error| panic!("{name}: {error}"));
            match assemble(name, &ptx_of(code), chip) {
                Some(report) => {
                    assert!(report.contains(" 0 bytes spill stores"), "{name} for {chip}:\n{report}")
                }
                None => eprintln!("skipped assembling {name} for {chip}: PHOBOS_TEST_PTXAS is unset"),
            }
        }
    }
}

/// Runs the cases as code for the card's own chip, and for the older ones that take other routes.
fn check_on_the_card(cases: impl IntoIterator<Item = Vec<Case>>) {
    let Some(card) = card() else { return };
    let own = card.info().chip;
    let older =
        Chip::all().take_while(|&chip| chip != own).filter(|chip| [Chip::SM_75, Chip::SM_86].contains(chip));
    let chips: Vec<_> = older.chain([own]).collect();
    for case in cases.into_iter().flatten() {
        for &chip in &chips {
            let code = uncached()
                .compile(&case.request, chip)
                .unwrap_or_else(|error| panic!("{}: {error}", case.name));
            case.check(&card, &code);
        }
    }
}

#[test]
fn the_examples_are_right_on_the_card() {
    check_on_the_card(examples());
}

#[test]
fn products_are_right_on_the_card() {
    check_on_the_card([ops::products(), ops::chains()]);
}

#[test]
fn other_tile_ops_are_right_on_the_card() {
    check_on_the_card([ops::windows(), ops::reductions(), ops::rearrangements(), ops::orderings()]);
}

#[test]
fn random_programs_are_right_on_the_card() {
    check_on_the_card([random::programs()]);
}

#[test]
#[ignore = "slow: assembles hundreds of kernels"]
fn every_case_assembles() {
    let ops = [
        ops::products,
        ops::chains,
        ops::windows,
        ops::reductions,
        ops::rearrangements,
        ops::orderings,
        random::programs,
    ];
    for Case { name, request, .. } in examples().into_iter().chain(ops.map(|cases| cases())).flatten() {
        for chip in [Chip::SM_75, Chip::SM_90] {
            let code = uncached().compile(&request, chip).unwrap_or_else(|error| panic!("{name}: {error}"));
            if assemble(&name, &ptx_of(code), chip).is_none() {
                return eprintln!("skipped: PHOBOS_TEST_PTXAS is unset");
            }
        }
    }
}
