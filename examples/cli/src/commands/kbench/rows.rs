//! The problems that `kbench` times, with their data and their right answers.

use std::sync::LazyLock;

use half::f16;
use phobos_ir::Scalar::{self, F16, F32};

use super::peaks::Limit;

/// The factor of saxpy.
pub const GAIN: f32 = 0.5;
const READ_WIDTH: usize = 4096;

pub struct Row {
    pub name: &'static str,
    pub file: &'static str,
    pub work: Work,
    /// The element types of the inputs and of the output.
    pub types: (Scalar, Scalar),
    pub limit: Limit,
}

#[derive(Clone, Copy)]
pub enum Work {
    Saxpy(usize),
    /// The sums of this many rows of [`READ_WIDTH`].
    Read(usize),
    /// M, N and K.
    Product([usize; 3]),
    /// A product whose blocks add their parts to the output, which is cleared before each launch.
    SplitProduct([usize; 3]),
    /// Heads, tokens, and the width of a head.
    Attention([usize; 3]),
}

pub fn all(size: usize) -> [Row; 11] {
    use Limit::*;
    use Work::*;
    let row = |name, file, work, types, limit| Row { name, file, work, types, limit };
    let (square, deep) = (Product([size; 3]), SplitProduct([size / 8, size / 8, size * 4]));
    let (heads, head) = (Attention([size.div_ceil(128), size, 128]), Attention([1, size, 64]));
    [
        row("read", "read.ph", Read((16 * size * size).div_ceil(READ_WIDTH)), (F32, F32), Memory),
        row("saxpy", "saxpy.ph", Saxpy(2 * size * size), (F32, F32), Memory),
        row("f32", "gemm_f32.ph", square, (F32, F32), Cores),
        row("split-k", "gemm_split_k.ph", deep, (F32, F32), Cores),
        row("f32-tensor", "gemm_round_first.ph", square, (F32, F32), TensorCores),
        row("f32-direct", "gemm_tf.ph", square, (F32, F32), TensorCores),
        row("f16-f32", "gemm_f16_f32.ph", square, (F16, F32), TensorCores),
        row("f16", "gemm_f16.ph", square, (F16, F16), TensorCores),
        row("attention", "attention_f16.ph", heads, (F16, F16), TensorCores),
        row("head-f32", "attention_f32.ph", head, (F32, F32), Cores),
        row("head-f16", "attention_f16.ph", head, (F16, F16), TensorCores),
    ]
}

/// Normally distributed numbers, which tensors repeat. Their count is prime, so no two rows are alike.
static NOISE: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let mut random = fastrand::Rng::with_seed(1);
    let mut normal =
        || (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (std::f32::consts::TAU * random.f32()).cos();
    (0..1_000_003).map(|_| normal()).collect()
});

/// The endless contents of one tensor.
pub struct Noise(Vec<f32>, Scalar);

impl Noise {
    fn new(tensor: usize, element: Scalar) -> Self {
        let mut period = NOISE.clone();
        period.rotate_left(tensor * 314_159 % NOISE.len());
        if element == F16 {
            period.iter_mut().for_each(|x| *x = f16::from_f32(*x).to_f32());
        }
        Self(period, element)
    }

    /// One period, as the device stores it.
    pub fn bytes(&self) -> Vec<u8> {
        match self.1 {
            F16 => self.0.iter().flat_map(|&x| f16::from_f32(x).to_le_bytes()).collect(),
            _ => bytemuck::cast_slice(&self.0).to_vec(),
        }
    }

    fn at(&self, index: usize) -> f64 {
        self.0[index % self.0.len()].into()
    }
}

impl Row {
    /// The shape of each tensor, in the kernel's order. The last one is the output.
    pub fn shapes(&self) -> Vec<Vec<usize>> {
        match self.work {
            Work::Saxpy(n) => vec![vec![n]; 2],
            Work::Read(rows) => vec![vec![rows, READ_WIDTH], vec![rows]],
            Work::Product([m, n, k]) | Work::SplitProduct([m, n, k]) => {
                vec![vec![m, k], vec![k, n], vec![m, n]]
            }
            Work::Attention(shape) => vec![shape.to_vec(); 4],
        }
    }

    pub fn label(&self) -> String {
        match self.work {
            Work::Saxpy(n) => n.to_string(),
            Work::Read(rows) => format!("{rows}x{READ_WIDTH}"),
            Work::Product([a, b, c]) | Work::SplitProduct([a, b, c]) | Work::Attention([a, b, c]) => {
                format!("{a}x{b}x{c}")
            }
        }
    }

    /// The bytes moved if memory is the limit, or else the floating-point operations.
    pub fn amount(&self) -> f64 {
        match self.work {
            Work::Saxpy(n) => 12.0 * n as f64,
            Work::Read(rows) => 4.0 * (rows * READ_WIDTH) as f64,
            Work::Product([m, n, k]) | Work::SplitProduct([m, n, k]) => 2.0 * (m * n * k) as f64,
            Work::Attention([heads, tokens, width]) => 4.0 * (heads * tokens * tokens * width) as f64,
        }
    }

    /// How far an output may be off, as a share of its own size plus that of a typical one. Rounding to
    /// f16 costs up to 5e-4 each time, and the worst of millions of outputs is some six deviations out.
    pub fn tolerance(&self) -> f32 {
        match (self.work, self.limit) {
            (Work::Attention(_), _) | (_, Limit::TensorCores) => 5e-3,
            _ => 1e-4,
        }
    }

    /// The contents of each tensor that the kernel reads.
    pub fn inputs(&self) -> Vec<Noise> {
        let count = match self.work {
            Work::Read(_) => 1,
            Work::Attention(_) => 3,
            _ => 2,
        };
        (0..count).map(|tensor| Noise::new(tensor, self.types.0)).collect()
    }

    /// Some of the output, computed in f64: places and values.
    pub fn samples(&self, inputs: &[Noise]) -> Vec<(usize, f32)> {
        let mut random = fastrand::Rng::with_seed(2);
        let mut places = |count, end: usize| {
            [0, end - 1].into_iter().chain((2..count).map(|_| random.usize(..end))).collect::<Vec<_>>()
        };
        let (a, b) = (&inputs[0], &inputs[1 % inputs.len()]);
        match self.work {
            Work::Read(rows) => {
                let sum = |row: usize| (0..READ_WIDTH).map(|i| a.at(row * READ_WIDTH + i)).sum::<f64>();
                places(64, rows).into_iter().map(|row| (row, sum(row) as f32)).collect()
            }
            Work::Saxpy(n) => places(4096, n)
                .into_iter()
                .map(|i| (i, (f64::from(GAIN) * a.at(i) + b.at(i)) as f32))
                .collect(),
            Work::Product([m, n, k]) | Work::SplitProduct([m, n, k]) => {
                let product =
                    |at: usize| (0..k).map(|i| a.at(at / n * k + i) * b.at(i * n + at % n)).sum::<f64>();
                places(512, m * n).into_iter().map(|at| (at, product(at) as f32)).collect()
            }
            Work::Attention([heads, tokens, width]) => {
                let attend = |query: usize| {
                    let (mut sums, mut total) = (vec![0.0; width], 0.0);
                    let asked: Vec<f64> = (0..width).map(|i| a.at(query * width + i)).collect();
                    for key in (0..tokens).map(|key| (query / tokens * tokens + key) * width) {
                        let score: f64 = (0..width).map(|i| asked[i] * b.at(key + i)).sum();
                        let weight = (score / (width as f64).sqrt()).exp();
                        total += weight;
                        (0..width).for_each(|i| sums[i] += weight * inputs[2].at(key + i));
                    }
                    (query * width..).zip(sums.into_iter().map(move |sum| (sum / total) as f32))
                };
                places(32, heads * tokens).into_iter().flat_map(attend).collect()
            }
        }
    }
}
