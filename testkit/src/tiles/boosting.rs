//! The examples that find a gradient-boosted tree's next split.

use phobos_ir::Scalar::{F32, I32, U8};

use super::case::{Case, Tensor};

const HISTOGRAM: &str = include_str!("../../../examples/kernels/histogram.ph");
const BEST_SPLIT: &str = include_str!("../../../examples/kernels/best_split.ph");

/// Features, samples and bins.
const SIZES: [[usize; 3]; 3] = [[2, 4096, 256], [3, 4501, 37], [1, 5, 300]];

/// The inputs of `histogram`, then its result. The node has every second sample, backwards.
fn node([features, samples, bins]: [usize; 3]) -> [Tensor; 5] {
    let binned =
        Tensor::matrix(U8, features, samples, |f, i| ((i * i / 7 + f * i + i / 3) % bins.min(256)) as f64);
    let (gradients, mut hessians) = (Tensor::random(F32, &[samples], 1), Tensor::random(F32, &[samples], 2));
    hessians.values.iter_mut().for_each(|value| *value = value.abs());
    let members: Vec<usize> = (0..samples).rev().step_by(2).collect();
    let sums = Tensor::matrix(F32, 2 * features, bins, |row, bin| {
        let inside = members.iter().filter(|&&i| binned.at(row / 2, i) == bin as f64);
        inside.map(|&i| [&gradients, &hessians][row % 2].values[i]).sum()
    });
    let listed = Tensor::matrix(I32, 1, members.len(), |_, i| members[i] as f64).reshaped(&[members.len()]);
    [binned, gradients, hessians, listed, sums.reshaped(&[features, 2, bins])]
}

pub fn histogram() -> Vec<Case> {
    let case = |size: [usize; 3]| {
        let [inputs @ .., sums] = node(size);
        let zeros = Tensor { values: vec![0.0; sums.values.len()], ..sums.clone() };
        inputs
            .iter()
            .fold(Case::new("histogram", HISTOGRAM).set("BINS", size[2]), Case::input)
            .updated(&zeros, sums)
    };
    SIZES.map(case).into()
}

pub fn best_split() -> Vec<Case> {
    let case = |size @ [features, _, bins]: [usize; 3]| {
        let [.., sums] = node(size);
        let best = |feature: usize| {
            let side = |bins: std::ops::Range<usize>| {
                [0, 1].map(|it| sums.row(2 * feature + it)[bins.clone()].iter().sum())
            };
            let score = |[gradient, hessian]: [f64; 2]| gradient * gradient / (hessian + 1.0);
            (0..bins).fold([0.0, -1.0], |best, bin| {
                let (left, right) = (side(0..bin + 1), side(bin + 1..bins));
                let gain = 0.5 * (score(left) + score(right) - score(side(0..bins)));
                if left[1].min(right[1]) >= 2.0 && gain > best[0] { [gain, bin as f64] } else { best }
            })
        };
        let column = |element, it: usize| {
            Tensor::matrix(element, 1, features, |_, f| best(f)[it]).reshaped(&[features])
        };
        let case =
            Case::new("best_split", BEST_SPLIT).set("BINS", bins).input(&sums).scalar(1.0f32).scalar(2.0f32);
        // The sums are exact, and each of three quotients below 16 is off by two units in its last place.
        case.output(column(F32, 0)).output(column(I32, 1)).within(1e-5)
    };
    SIZES.map(case).into()
}
