//! The values of tile kernels, in the simulator. `phobos-codegen` runs the same cases on a card.

mod optional_passes;

use phobos_ir::Chip;
use phobos_ir::device::Code;
use phobos_ir::sim::Simulator;
use phobos_testkit::tiles::{
    boosting, bounds, case, examples, library, ops, plain_cores, prefill, random, sums, warpgroups,
};

fn check(cases: Vec<case::Case>, chips: &[Chip]) {
    for (seed, case) in (0..).zip(cases) {
        for &chip in chips {
            let kernel = case.request.lower(chip).unwrap_or_else(|error| panic!("{}: {error}", case.name));
            case.check(&Simulator::new(chip).seed(seed), &Code::Ir(kernel.into()));
        }
    }
}

#[test]
#[ignore = "slow: every example again, on three more chips"]
fn the_examples_are_right_on_the_other_chips() {
    use examples::*;
    let examples = [
        saxpy,
        gemm,
        gemm_f16,
        gemm_f16_f32,
        gemm_tf,
        gemm_round_first,
        softmax,
        attention,
        causal_attention,
        rows,
        matvec,
        boosting::histogram,
        boosting::best_split,
    ];
    let plain = [plain_cores::gemm_f32, plain_cores::gemm_split_k, plain_cores::attention_f32];
    examples
        .into_iter()
        .chain(plain)
        .for_each(|cases| check(cases(), &[Chip::SM_86, Chip::SM_89, Chip::SM_120]));
}

macro_rules! tests {
    ($module:ident on $chips:expr => $($name:ident),*) => {$(
        #[test]
        fn $name() {
            check($module::$name(), &$chips);
        }
    )*};
}

tests!(examples on [Chip::SM_75, Chip::SM_80, Chip::SM_90] => saxpy, gemm, gemm_f16, gemm_f16_f32, gemm_tf, gemm_round_first, softmax, attention, causal_attention, rows);
tests!(ops on [Chip::SM_75, Chip::SM_80, Chip::SM_90] => products, chains);
tests!(ops on [Chip::SM_90] => windows, reductions, rearrangements, orderings);
tests!(plain_cores on [Chip::SM_75, Chip::SM_80, Chip::SM_90] => gemm_f32, gemm_split_k, attention_f32);
tests!(prefill on [Chip::SM_90] => prefill);
tests!(warpgroups on [Chip::SM_90] => operand_routes, nested_loops);
tests!(examples on [Chip::SM_75, Chip::SM_80, Chip::SM_90] => matvec);
tests!(boosting on [Chip::SM_75, Chip::SM_80, Chip::SM_90] => histogram, best_split);
tests!(library on [Chip::SM_75] => scans, gathers, constants, masked_subscripts, doubles, standard_library);
tests!(bounds on [Chip::SM_80] => views_of_views, wide_indices);
tests!(bounds on [Chip::SM_75, Chip::SM_80, Chip::SM_90] => products_of_views);
tests!(sums on [Chip::SM_80] => narrow_sums, scans_of_one_axis, single_updates, work_in_place, signed_zeros);
tests!(sums on [Chip::SM_75, Chip::SM_80, Chip::SM_90, Chip::SM_120] => products_of_f32);
tests!(random on [Chip::SM_75, Chip::SM_80] => programs);
