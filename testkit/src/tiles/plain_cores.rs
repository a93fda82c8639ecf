//! The examples in `f32` that use no tensor cores, at ragged and aligned sizes.

use phobos_ir::Scalar::F32;

use super::case::{Case, Tensor};
use super::examples::{inner, softmax_of};

const GEMM: &str = include_str!("../../../examples/kernels/gemm_f32.ph");
const SPLIT_K: &str = include_str!("../../../examples/kernels/gemm_split_k.ph");
const ATTENTION: &str = include_str!("../../../examples/kernels/attention_f32.ph");

fn operands([m, n, k]: [usize; 3]) -> [Tensor; 3] {
    let (a, b) = (Tensor::random(F32, &[m, k], 1), Tensor::random(F32, &[k, n], 2));
    let c = Tensor::matrix(F32, m, n, |i, j| inner(a.row(i), |k| b.at(k, j)));
    [a, b, c]
}

pub fn gemm_f32() -> Vec<Case> {
    let case = |[a, b, c]: [Tensor; 3]| Case::new("gemm_f32", GEMM).input(&a).input(&b).output(c);
    [[128, 256, 128], [131, 70, 53]].map(operands).map(case).into()
}

pub fn gemm_split_k() -> Vec<Case> {
    let case = |[a, b, product]: [Tensor; 3]| {
        let before = Tensor::random(F32, &product.shape, 3);
        let values = before.values.iter().zip(&product.values).map(|(a, b)| a + b).collect();
        Case::new("gemm_split_k", SPLIT_K).input(&a).input(&b).updated(&before, Tensor { values, ..product })
    };
    [[128, 128, 512], [37, 131, 75]].map(operands).map(case).into()
}

pub fn attention_f32() -> Vec<Case> {
    let case = |shape @ [heads, length, d]: [usize; 3]| {
        let [q, k, v] = [1, 2, 3].map(|seed| Tensor::random(F32, &shape, seed));
        let attend = |query: usize| {
            let first = query / length * length;
            let score = |key| inner(q.row(query), |i| k.at(first + key, i)) / (d as f64).sqrt();
            let (weights, v) = (softmax_of(&Vec::from_iter((0..length).map(score))), &v);
            (0..d).map(move |i| inner(&weights, |key| v.at(first + key, i)))
        };
        let o = Tensor { values: (0..heads * length).flat_map(attend).collect(), ..q.clone() };
        // `exp2` is the chip's approximation.
        Case::new("attention_f32", ATTENTION).set("D", d).input(&q).input(&k).input(&v).output(o).within(1e-5)
    };
    [[1, 128, 64], [2, 77, 32]].map(case).into()
}
