//! Compares a tensor with what it should hold.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use phobos_ir::Scalar;

/// Tensors are compared in pieces of this many bytes, most of which are often identical.
const PIECE: usize = 16 << 10;
/// About this many pieces give the size of a typical element.
const SAMPLED_PIECES: usize = 32;

pub(super) struct Expected<'a> {
    bytes: std::borrow::Cow<'a, [u8]>,
    element: Scalar,
    /// The median size of the elements that are finite and not zero. A mean would follow outliers.
    typical: f64,
}

impl<'a> Expected<'a> {
    pub fn new(bytes: impl Into<std::borrow::Cow<'a, [u8]>>, element: Scalar) -> Self {
        let bytes = bytes.into();
        let pieces = bytes.chunks(PIECE).step_by((bytes.len() / PIECE / SAMPLED_PIECES).max(1));
        let mut sizes: Vec<f64> = pieces.flat_map(|piece| floats(piece, element)).map(f64::abs).collect();
        sizes.retain(|size| size.is_finite() && *size > 0.0);
        sizes.sort_unstable_by(f64::total_cmp);
        Self { typical: sizes.get(sizes.len() / 2).copied().unwrap_or(0.0), bytes, element }
    }

    /// Describes the first element that differs. Integers must be equal, and NaN matches NaN.
    pub fn difference(&self, actual: &[u8], tolerance: f64) -> Option<String> {
        let size = self.element.bytes() as usize;
        let pieces = actual.chunks(PIECE).zip(self.bytes.chunks(PIECE)).enumerate();
        pieces.filter(|(_, (got, right))| got != right).find_map(|(piece, (got, right))| {
            let place = |at: usize| piece * PIECE / size + at;
            if !self.element.is_float() {
                let at = got.iter().zip(right).position(|(a, b)| a != b)?;
                return Some(format!("element {} differs", place(at / size)));
            }
            let (got, right) = (floats(got, self.element), floats(right, self.element));
            let is_close = |a: f64, b: f64| match b.is_finite() {
                true => (a - b).abs() <= tolerance * (self.typical + b.abs()),
                false => a == b || (a.is_nan() && b.is_nan()),
            };
            let at = (0..got.len()).find(|&at| !is_close(got[at], right[at]))?;
            Some(format!("element {} is {:.6e}, not {:.6e}", place(at), got[at], right[at]))
        })
    }
}

/// Nothing for integers.
fn floats(bytes: &[u8], element: Scalar) -> Vec<f64> {
    use bytemuck::pod_collect_to_vec as read;
    let singles: Vec<f32> = match element {
        Scalar::F16 => read::<_, f16>(bytes).to_f32_vec(),
        Scalar::BF16 => read::<_, bf16>(bytes).to_f32_vec(),
        Scalar::F32 => read(bytes),
        Scalar::F64 => return read(bytes),
        _ => return Vec::new(),
    };
    singles.into_iter().map(f64::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn difference(got: &[f32], right: &[f32]) -> Option<String> {
        Expected::new(bytemuck::cast_slice::<_, u8>(right), Scalar::F32)
            .difference(bytemuck::cast_slice(got), 1e-2)
    }

    #[test]
    fn rounding_passes_and_an_outlier_hides_nothing() {
        let right = [1.0, 2.0, 1e-9, -3e38, f32::NAN, f32::INFINITY];
        assert_eq!(difference(&[1.001, 2.0, -1e-4, -3e38, -f32::NAN, f32::INFINITY], &right), None);
        for (at, wrong) in [(0, 1.1), (1, f32::NAN), (2, 0.5), (4, 0.0), (5, 3e38)] {
            let mut got = right;
            got[at] = wrong;
            assert!(difference(&got, &right).unwrap().starts_with(&format!("element {at} ")));
        }
    }

    #[test]
    fn integers_must_be_equal_to_the_last_element() {
        let right = vec![i64::MAX; 5000];
        let mut got = right.clone();
        got[4999] -= 1;
        let expected = Expected::new(bytemuck::cast_slice::<_, u8>(&right), Scalar::I64);
        assert_eq!(expected.difference(bytemuck::cast_slice(&got), 1.0).unwrap(), "element 4999 differs");
    }
}
