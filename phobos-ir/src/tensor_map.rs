//! Tensor maps: how the tensor memory accelerator (TMA) cuts boxes from a tensor parameter.

use serde::{Deserialize, Serialize};

use crate::{Contract, Dim, ParameterKind};

const MAX_RANK: usize = 5;
const MAX_BOX_SIDE: u32 = 256;
/// A row of the tensor or of a box is a multiple of this many bytes.
const ROW_ALIGNMENT: u64 = 16;
/// No step along an axis may reach this many bytes.
const STRIDE_LIMIT: u64 = 1 << 40;

/// A descriptor that the driver encodes at each launch, from the tensor's address and shape.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TensorMap {
    /// An index into [`Contract::parameters`], of a tensor with 1 to 5 dimensions.
    pub tensor: usize,
    /// The box's length along each axis of the tensor, outermost first, each from 1 to 256. In shared memory
    /// a box is dense and row-major, and its rows are a multiple of 16 bytes.
    pub lengths: Vec<u32>,
    /// Whether shared memory holds the box under the swizzle of its rows' width, which is then 32, 64 or 128
    /// bytes. The swizzle of width `w` moves address `a` to `a ^ ((a >> 7) % (w / 16) << 4)`.
    pub swizzled: bool,
    /// A map needs a tensor that is not empty, and whose rows are a multiple of 16 bytes. Any other fails the
    /// launch, unless the map is optional: then the kernel tests its extents itself, and leaves the map alone.
    pub optional: bool,
}

impl TensorMap {
    /// The bytes in a row of the box.
    pub fn row_bytes(&self, contract: &Contract) -> u32 {
        self.lengths.last().map_or(0, |length| length * contract.parameters[self.tensor].element.bytes())
    }

    /// The tensor's dimensions, given each extent's size.
    #[doc(hidden)]
    pub fn shape(&self, contract: &Contract, extents: &[u64]) -> Vec<u64> {
        let ParameterKind::Tensor { dims, .. } = &contract.parameters[self.tensor].kind else {
            return Vec::new();
        };
        let size = |dim: &Dim| match *dim {
            Dim::Fixed(size) => size.into(),
            Dim::Extent(index) => extents[index],
        };
        dims.iter().map(size).collect()
    }

    /// Why the map cannot be encoded for these extents, if it cannot.
    #[doc(hidden)]
    pub fn obstacle(&self, contract: &Contract, extents: &[u64]) -> Option<String> {
        let (parameter, shape) = (&contract.parameters[self.tensor], self.shape(contract, extents));
        let (name, element) = (&parameter.name, u64::from(parameter.element.bytes()));
        let row = shape.last().map_or(0, |length| length * element);
        let need = if shape.contains(&0) {
            "it must not be empty".to_owned()
        } else if !row.is_multiple_of(ROW_ALIGNMENT) {
            format!("its rows must be a multiple of {ROW_ALIGNMENT} bytes, not {row}")
        } else if shape.iter().skip(1).fold(element, |bytes, &n| bytes.saturating_mul(n)) >= STRIDE_LIMIT {
            "its strides must be below 2^40 bytes".to_owned()
        } else {
            return None;
        };
        Some(format!("`{name}` is copied in boxes, so {need}"))
    }

    /// What is wrong with the map itself, whatever the launch.
    pub(crate) fn flaw(&self, contract: &Contract) -> Option<&'static str> {
        let kind = contract.parameters.get(self.tensor).map(|parameter| &parameter.kind);
        let Some(ParameterKind::Tensor { dims, row_stride: None, .. }) = kind else {
            return Some("a box is cut from a tensor that has no `stride`");
        };
        if !(1..=MAX_RANK).contains(&dims.len()) || dims.len() != self.lengths.len() {
            Some("a box is cut from a tensor of 1 to 5 dimensions, and has no more than that tensor")
        } else if self.lengths.iter().any(|length| !(1..=MAX_BOX_SIDE).contains(length)) {
            Some("a box has 1 to 256 elements along each axis")
        } else if self.swizzled && !matches!(self.row_bytes(contract), 32 | 64 | 128) {
            Some("a swizzled box has rows of 32, 64 or 128 bytes")
        } else if !u64::from(self.row_bytes(contract)).is_multiple_of(ROW_ALIGNMENT) {
            Some("the rows of a box are a multiple of 16 bytes")
        } else {
            None
        }
    }
}
