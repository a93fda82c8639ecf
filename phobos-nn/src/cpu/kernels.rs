//! The three inner loops of the CPU backend, in the best instructions that this CPU has.

use phobos_gguf::Format;

#[cfg(target_arch = "x86_64")]
use super::avx2::Avx2;

#[derive(Clone, Copy)]
pub(super) struct Kernels {
    instructions: Instructions,
    /// Weights go through the file crate's scalar decoders, which share no code with any backend.
    oracle: bool,
}

#[derive(Clone, Copy)]
enum Instructions {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
}

impl Kernels {
    pub fn detect(oracle: bool) -> Kernels {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = Avx2::detect() {
            return Kernels { instructions: Instructions::Avx2(avx2), oracle };
        }
        Kernels { instructions: Instructions::Portable, oracle }
    }

    pub fn name(self) -> &'static str {
        match self.instructions {
            Instructions::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2(_) => "AVX2",
        }
    }

    /// Expands whole blocks of `format`.
    pub fn decode(self, format: Format, bytes: &[u8], values: &mut [f32]) {
        match self.instructions {
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2(avx2) if !self.oracle => avx2.decode(format, bytes, values),
            _ => format.decode(bytes, values),
        }
    }

    /// `products[i][w] = inputs[i] . weights[w]`, for rows of `length` values.
    ///
    /// A product is summed in the same order whatever else is in the call, so batching changes no bit.
    pub fn dots(self, inputs: &[f32], weights: &[f32], length: usize, products: &mut [f32]) {
        match self.instructions {
            Instructions::Portable => {
                for (input, products) in
                    inputs.chunks(length).zip(products.chunks_mut(weights.len() / length))
                {
                    for (weight, product) in weights.chunks(length).zip(products) {
                        *product = dot(input, weight);
                    }
                }
            }
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2(avx2) => avx2.dots(inputs, weights, length, products),
        }
    }

    /// Adds `factors[r] * rows[r]` to `sum`, for every row.
    pub fn add_weighted(self, factors: &[f32], rows: &[f32], sum: &mut [f32]) {
        match self.instructions {
            Instructions::Portable => {
                for (factor, row) in factors.iter().zip(rows.chunks(sum.len())) {
                    sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += factor * value);
                }
            }
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2(avx2) => avx2.add_weighted(factors, rows, sum),
        }
    }
}

/// Separate sums let the compiler use whatever vectors the target has.
fn dot(left: &[f32], right: &[f32]) -> f32 {
    const LANES: usize = 16;
    let ((left, left_tail), (right, right_tail)) = (left.as_chunks::<LANES>(), right.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (left, right) in left.iter().zip(right) {
        for lane in 0..LANES {
            sums[lane] += left[lane] * right[lane];
        }
    }
    sums.iter().sum::<f32>() + left_tail.iter().zip(right_tail).map(|(a, b)| a * b).sum::<f32>()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn both() -> [Kernels; 2] {
        [Kernels::detect(false), Kernels { instructions: Instructions::Portable, oracle: false }]
    }

    /// Small integers, whose sums are exact in any order.
    fn integers(count: usize, step: usize) -> Vec<f32> {
        (0..count).map(|index| (index * step % 23) as f32 - 11.0).collect()
    }

    #[test]
    fn dots_are_right_at_every_edge() {
        for kernels in both() {
            for (rows, width, length) in [(1, 1, 1), (2, 3, 8), (3, 4, 21), (4, 5, 64), (8, 11, 35)] {
                let (inputs, weights) = (integers(rows * length, 5), integers(width * length, 7));
                let mut products = vec![f32::NAN; rows * width];
                kernels.dots(&inputs, &weights, length, &mut products);
                for (index, &product) in products.iter().enumerate() {
                    let (input, weight) =
                        (&inputs[index / width * length..], &weights[index % width * length..]);
                    assert_eq!(product, (0..length).map(|at| input[at] * weight[at]).sum::<f32>());
                }
            }
        }
    }

    #[test]
    fn every_format_expands_as_its_scalar_decoder_does() {
        for &format in Format::ALL {
            let bytes = format.random_blocks(19, 1.0, 3);
            let [mut fast, mut plain] = [(); 2].map(|()| vec![f32::NAN; 19 * format.block_weights()]);
            Kernels::detect(false).decode(format, &bytes, &mut fast);
            format.decode(&bytes, &mut plain);
            assert_eq!(fast, plain, "{format}");
        }
    }

    #[test]
    fn weighted_rows_add_to_the_sum() {
        for kernels in both() {
            let (rows, mut sum) = (integers(2 * 19, 5), vec![1.0; 19]);
            kernels.add_weighted(&[2.0, -3.0], &rows, &mut sum);
            assert!((0..19).all(|at| sum[at] == 1.0 + 2.0 * rows[at] - 3.0 * rows[19 + at]));
        }
    }
}
