//! The kernels of `examples/kernels`, at ragged and aligned sizes.

use phobos_ir::Scalar::{self, F16, F32};

use super::case::{Case, Tensor};

pub const SAXPY: &str = include_str!("../../../examples/kernels/saxpy.ph");
pub const GEMM: &str = include_str!("../../../examples/kernels/gemm.ph");
pub const GEMM_F16: &str = include_str!("../../../examples/kernels/gemm_f16.ph");
const GEMM_F16_F32: &str = include_str!("../../../examples/kernels/gemm_f16_f32.ph");
pub const GEMM_TF: &str = include_str!("../../../examples/kernels/gemm_tf.ph");
const GEMM_ROUND_FIRST: &str = include_str!("../../../examples/kernels/gemm_round_first.ph");
pub const SOFTMAX: &str = include_str!("../../../examples/kernels/softmax.ph");
pub const ATTENTION: &str = include_str!("../../../examples/kernels/attention_f16.ph");
const ATTENTION_CAUSAL: &str = include_str!("../../../examples/kernels/attention_causal.ph");
pub const ROWS: &str = include_str!("../../../examples/kernels/rows.ph");

pub fn inner(a: &[f64], b: impl Fn(usize) -> f64) -> f64 {
    a.iter().enumerate().map(|(k, a)| a * b(k)).sum()
}

pub fn softmax_of(scores: &[f64]) -> Vec<f64> {
    let total: f64 = scores.iter().map(|score| score.exp()).sum();
    scores.iter().map(|score| score.exp() / total).collect()
}

pub fn saxpy() -> Vec<Case> {
    let case = |(n, block): (usize, u32)| {
        let (x, y) = (Tensor::random(F32, &[n], 1), Tensor::random(F32, &[n], 2));
        let after = Tensor::matrix(F32, 1, n, |_, i| y.values[i] + 1.5 * x.values[i]).reshaped(&[n]);
        Case::new("saxpy", SAXPY).set("BLOCK", block).input(&x).updated(&y, after).scalar(1.5f32)
    };
    [(1, 1024), (2048, 1024), (2500, 1024), (5001, 4096)].map(case).into()
}

pub fn gemm() -> Vec<Case> {
    let case = |([m, n, k], [bm, bn, bk]): ([usize; 3], [usize; 3])| {
        let (a, b) = (Tensor::random(F32, &[m, k], 1), Tensor::random(F32, &[k, n], 2));
        let c = Tensor::matrix(F32, m, n, |i, j| 0.5 * inner(a.row(i), |k| b.at(k, j)));
        // Off by less than half a step of f16, which the tensor cores' operands round away.
        let a = Tensor { values: a.values.iter().map(|a| a * (1.0 + 1.0 / 8192.0)).collect(), ..a };
        let case = Case::new("gemm", GEMM).set("BM", bm).set("BN", bn).set("BK", bk);
        case.input(&a).input(&b).output(c).scalar(0.5f32).grid(m.div_ceil(bm), n.div_ceil(bn))
    };
    let sizes = [
        ([64, 64, 64], [32, 32, 16]),
        ([33, 47, 53], [32, 32, 16]),
        ([5, 3, 0], [32, 32, 16]),
        ([70, 132, 100], [64, 128, 32]),
        ([130, 65, 131], [128, 128, 64]),
    ];
    sizes.map(case).into()
}

/// Sizes, each with its tile if that is not the default.
type Products<'a> = &'a [([usize; 3], Option<[usize; 3]>)];

fn products(name: &str, source: &str, [from, to]: [Scalar; 2], sizes: Products) -> Vec<Case> {
    let case = |&([m, n, k], tile): &([usize; 3], Option<[usize; 3]>)| {
        let (a, b) = (Tensor::random(from, &[m, k], 1), Tensor::random(from, &[k, n], 2));
        let c = Tensor::matrix(to, m, n, |i, j| inner(a.row(i), |k| b.at(k, j)));
        let settings = ["BM", "BN", "BK"].into_iter().zip(tile.into_iter().flatten());
        let case = settings.fold(Case::new(name, source), |case, (name, value)| case.set(name, value));
        case.input(&a).input(&b).output(c)
    };
    sizes.iter().map(case).collect()
}

pub fn gemm_f16() -> Vec<Case> {
    let sizes =
        [([128, 256, 320], None), ([67, 136, 8], Some([64, 64, 32])), ([131, 72, 200], Some([256, 64, 64]))];
    products("gemm_f16", GEMM_F16, [F16, F16], &sizes)
}

pub fn gemm_f16_f32() -> Vec<Case> {
    products("gemm_f16_f32", GEMM_F16_F32, [F16, F32], &[([128, 256, 64], None), ([131, 72, 72], None)])
}

pub fn gemm_tf() -> Vec<Case> {
    products("gemm_tf", GEMM_TF, [F32, F32], &[([128, 256, 192], None), ([131, 68, 76], None)])
}

pub fn gemm_round_first() -> Vec<Case> {
    let sizes = [([128, 256, 192], None), ([131, 264, 72], None)];
    let cases = products("gemm_round_first", GEMM_ROUND_FIRST, [F32, F32], &sizes);
    let with_copies = |(case, ([m, n, k], _)): (Case, ([usize; 3], _))| {
        case.output(Tensor::random(F16, &[m, k], 1)).output(Tensor::random(F16, &[k, n], 2))
    };
    cases.into_iter().zip(sizes).map(with_copies).collect()
}

pub fn softmax() -> Vec<Case> {
    let case = |([m, n], [rows, columns]): ([usize; 2], [usize; 2])| {
        let mut x = Tensor::random(F32, &[m, n], 1);
        x.values.iter_mut().for_each(|value| *value = *value * 4.0 - 20.0);
        let y = Tensor { values: (0..m).flat_map(|row| softmax_of(x.row(row))).collect(), ..x.clone() };
        // `exp` is the chip's approximation.
        Case::new("softmax", SOFTMAX)
            .set("ROWS", rows)
            .set("COLUMNS", columns)
            .input(&x)
            .output(y)
            .within(1e-6)
    };
    [([8, 512], [4, 512]), ([5, 1203], [4, 512]), ([2, 2100], [1, 2048]), ([17, 7], [16, 512])]
        .map(case)
        .into()
}

pub fn attention() -> Vec<Case> {
    let sizes = [([1, 256, 128], None), ([2, 77, 64], Some([64, 32])), ([1, 70, 80], Some([64, 32]))];
    attend(Case::new("attention", ATTENTION), false, &sizes)
}

pub fn causal_attention() -> Vec<Case> {
    let mut base = Case::new("attention_causal", ATTENTION_CAUSAL);
    base.request = base.request.with_file("attention_f16.ph", ATTENTION);
    attend(base, true, &[([1, 150, 128], None), ([2, 192, 64], Some([64, 32]))])
}

fn attend(base: Case, causal: bool, sizes: &[([usize; 3], Option<[usize; 2]>)]) -> Vec<Case> {
    let case = |&([heads, length, d], tile): &([usize; 3], Option<[usize; 2]>)| {
        let shape = [heads, length, d];
        let [mut q, k, v] = [1, 2, 3].map(|seed| Tensor::random(F16, &shape, seed));
        q.values.iter_mut().for_each(|value| *value *= 4.0);
        let attend = |query: usize| {
            let first = query / length * length;
            let keys = first..if causal { query + 1 } else { first + length };
            let scores: Vec<_> =
                keys.map(|key| inner(q.row(query), |i| k.at(key, i)) / (d as f64).sqrt()).collect();
            let (weights, v) = (softmax_of(&scores), &v);
            (0..d).map(move |i| inner(&weights, |key| v.at(first + key, i)))
        };
        let o = Tensor { values: (0..heads * length).flat_map(attend).collect(), ..q.clone() };
        let settings = ["BM", "BN"].into_iter().zip(tile.into_iter().flatten());
        let case = settings.fold(base.clone().set("D", d), |case, (name, value)| case.set(name, value));
        // The weights and the result are each rounded to f16, and the values are at most 1.
        case.input(&q).input(&k).input(&v).output(o).within(1e-3)
    };
    sizes.iter().map(case).collect()
}

pub fn matvec() -> Vec<Case> {
    let case = |(n, k): (usize, usize)| {
        let (w, x) = (Tensor::random(F16, &[n, k], 1), Tensor::random(F32, &[k], 2));
        let y = Tensor::matrix(F32, 1, n, |_, row| inner(w.row(row), |k| x.values[k])).reshaped(&[n]);
        Case::new("matvec", include_str!("../../../examples/kernels/matvec.ph")).input(&w).input(&x).output(y)
    };
    [(8, 2048), (7, 1320), (5, 77), (1, 0)].map(case).into()
}

pub fn rows() -> Vec<Case> {
    let case = |(n, k): (usize, usize)| {
        let (w, x) = (Tensor::random(F32, &[n, k], 1), Tensor::random(F32, &[1, k], 2));
        let y = Tensor::matrix(F32, 1, n, |_, row| inner(w.row(row), |k| x.values[k])).reshaped(&[n]);
        Case::new("rows", ROWS).set("K", k).input(&w).input(&x).output(y).grid(n.div_ceil(4), 1)
    };
    [(8, 512), (7, 384)].map(case).into()
}
