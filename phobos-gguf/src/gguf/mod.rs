//! The GGUF container: a header of metadata and tensor descriptions, then aligned tensor data.

mod reader;
mod split;
mod writer;

pub use reader::peek_value;
pub use split::shard_names;
pub(crate) use split::{open, open_embedded};
pub use writer::Writer;

use crate::FromValue;
use crate::model_file::Metadata;

const MAGIC: &[u8; 4] = b"GGUF";
const VERSION: u32 = 3;
const ARRAY_TYPE: u32 = 9;

/// Hands `$then!` each scalar metadata type as `Variant = id`.
macro_rules! with_value_types {
    ($then:ident) => {
        $then!(
            U8 = 0,
            I8 = 1,
            U16 = 2,
            I16 = 3,
            U32 = 4,
            I32 = 5,
            F32 = 6,
            Bool = 7,
            String = 8,
            U64 = 10,
            I64 = 11,
            F64 = 12
        )
    };
}
use with_value_types;

/// The multiple of bytes at which the data, and each tensor in it, starts.
fn alignment(metadata: &Metadata) -> Result<usize, String> {
    const MAX_ALIGNMENT: usize = 1 << 24;
    let Some(value) = metadata.get("general.alignment") else { return Ok(32) };
    usize::from_value(value)
        .filter(|&alignment| alignment.is_power_of_two() && alignment <= MAX_ALIGNMENT)
        .ok_or_else(|| {
            format!("the key `general.alignment` must be a power of two up to 2^24, but is {value}")
        })
}
