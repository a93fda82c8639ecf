//! How the KV cache holds keys and values.

use phobos_gguf::Format;

use super::Heads;
use crate::error::require;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum KvType {
    #[default]
    F16,
    /// A byte for each value, and an f16 scale for each 32.
    Q8_0,
    /// On the CPU alone, for comparisons that rounding would blur.
    F32,
}

impl KvType {
    /// Fails unless the cache can hold `layers` in `format`.
    pub fn new(format: Format, layers: &[Heads]) -> Result<KvType> {
        let kv_type =
            [KvType::F16, KvType::Q8_0, KvType::F32].into_iter().find(|known| known.format() == format);
        let kv_type = kv_type.ok_or_else(|| {
            Error::InvalidArgument(format!("the KV cache can be F16, Q8_0 or F32, not {format}"))
        })?;
        let block = format.block_weights();
        for Heads { size, .. } in layers {
            require(size.is_multiple_of(block), || {
                format!("a {format} KV cache needs heads that are a multiple of {block}, not of {size}")
            })?;
        }
        Ok(kv_type)
    }

    pub fn format(self) -> Format {
        match self {
            KvType::F16 => Format::F16,
            KvType::Q8_0 => Format::Q8_0,
            KvType::F32 => Format::F32,
        }
    }

    /// The bytes of whole heads that have `values` between them.
    pub fn bytes(self, values: usize) -> usize {
        values / self.format().block_weights() * self.format().block_bytes()
    }
}
