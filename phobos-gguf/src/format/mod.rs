//! Block formats: how a row of weights is stored. A new format is a row of the table below and a decoder.

mod blocks;

use std::fmt;
use std::str::FromStr;

struct Spec {
    name: &'static str,
    /// The tensor type in a GGUF file.
    id: u32,
    weights: usize,
    bytes: usize,
    decode: fn(&[u8], &mut [f32]),
    encode: Option<Encoder>,
    /// For formats with scales: the offset of each f16 scale in a block, and its value when the other bytes
    /// are uniformly random and the weights are to have mean 0 and RMS 1.
    unit_scales: &'static [(usize, f32)],
}

/// Stores a whole number of blocks.
pub(crate) type Encoder = fn(&[f32], &mut [u8]);

macro_rules! formats {
    (@encode) => { None };
    (@encode $encode:ident) => {
        Some(|weights, bytes| {
            for (weights, block) in weights.as_chunks().0.iter().zip(bytes.as_chunks_mut().0) {
                blocks::$encode(weights, block);
            }
        })
    };
    ($($name:ident = $id:literal: $weights:literal in $bytes:literal, $scales:expr, $decode:ident $(, $encode:ident)?;)*) => {
        /// How a tensor's weights are stored. Each row is a whole number of blocks, laid out as in GGUF.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[allow(non_camel_case_types)]
        #[non_exhaustive]
        pub enum Format { $($name),* }

        impl Format {
            /// Every format that Phobos reads.
            pub const ALL: &[Format] = &[$(Format::$name),*];
        }

        const SPECS: &[Spec] = &[$(Spec {
            name: stringify!($name),
            id: $id,
            weights: $weights,
            bytes: $bytes,
            decode: |bytes, weights| {
                let blocks = bytes.as_chunks::<$bytes>().0;
                for (block, weights) in blocks.iter().zip(weights.as_chunks_mut::<$weights>().0) {
                    blocks::$decode(block, weights);
                }
            },
            encode: formats!(@encode $($encode)?),
            unit_scales: &$scales,
        }),*];
    };
}

// name = GGUF type: weights in bytes, unit scales, decoder, encoder
formats! {
    F32 = 0: 1 in 4, [], decode_f32, encode_f32;
    F16 = 1: 1 in 2, [], decode_f16, encode_f16;
    BF16 = 30: 1 in 2, [], decode_bf16, encode_bf16;
    Q8_0 = 8: 32 in 34, [(0, 1.0 / 74.0)], decode_q8_0, encode_q8_0;
    Q4_K = 12: 256 in 144, [(0, 1.0 / 258.0), (2, 7.5 / 258.0)], decode_q4_k;
    Q6_K = 14: 256 in 210, [(208, 1.0 / 1367.0)], decode_q6_k;
}

/// GGUF's other tensor types, so that a refusal can name them.
#[rustfmt::skip]
const UNSUPPORTED: &[(u32, &str)] = &[
    (2, "Q4_0"), (3, "Q4_1"), (6, "Q5_0"), (7, "Q5_1"), (9, "Q8_1"), (10, "Q2_K"), (11, "Q3_K"), (13, "Q5_K"),
    (15, "Q8_K"), (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"), (20, "IQ4_NL"),
    (21, "IQ3_S"), (22, "IQ2_S"), (23, "IQ4_XS"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"),
    (28, "F64"), (29, "IQ1_M"), (34, "TQ1_0"), (35, "TQ2_0"), (39, "MXFP4"), (40, "NVFP4"), (41, "Q1_0"),
    (42, "Q2_0"), (143, "PTQ1_0"),
];

impl Format {
    const fn spec(self) -> &'static Spec {
        &SPECS[self as usize]
    }

    /// GGUF's name for the format, such as `Q4_K`.
    pub const fn name(self) -> &'static str {
        self.spec().name
    }

    /// Weights in one block: 1 for the float formats.
    pub const fn block_weights(self) -> usize {
        self.spec().weights
    }

    pub const fn block_bytes(self) -> usize {
        self.spec().bytes
    }

    pub const fn is_quantized(self) -> bool {
        self.block_weights() > 1
    }

    /// Whether [`Tensor::quantize`](crate::Tensor::quantize) can produce this format.
    pub const fn can_encode(self) -> bool {
        self.spec().encode.is_some()
    }

    /// Decodes whole blocks with plain scalar code: the reference that faster kernels are checked against.
    ///
    /// # Panics
    /// If `bytes` and `weights` are not the same whole number of blocks.
    pub fn decode(self, bytes: &[u8], weights: &mut [f32]) {
        assert_eq!(self.byte_len(weights.len()), Some(bytes.len()), "{} weights of {self}", weights.len());
        (self.spec().decode)(bytes, weights);
    }

    /// The bytes that `weights` weights take, if they are a whole number of blocks.
    pub fn byte_len(self, weights: usize) -> Option<usize> {
        let blocks = weights.is_multiple_of(self.block_weights()).then(|| weights / self.block_weights())?;
        blocks.checked_mul(self.block_bytes())
    }

    /// Seeded valid blocks for tests, with every field exercised. The weights have a mean near 0 and an RMS
    /// near `rms`.
    #[doc(hidden)]
    pub fn random_blocks(self, blocks: usize, rms: f32, seed: u64) -> Vec<u8> {
        let mut random = SplitMix(seed);
        let spec = self.spec();
        let mut bytes = vec![0; blocks * spec.bytes];
        match spec.encode {
            Some(encode) if !self.is_quantized() => {
                let weights: Vec<f32> = (0..blocks).map(|_| random.signed() * rms * 3f32.sqrt()).collect();
                encode(&weights, &mut bytes);
            }
            _ => {
                for block in bytes.chunks_exact_mut(spec.bytes) {
                    block.fill_with(|| random.next() as u8);
                    let spread = 1.0 + random.signed() / 4.0;
                    for &(at, unit) in spec.unit_scales {
                        block[at..at + 2]
                            .copy_from_slice(&half::f16::from_f32(unit * rms * spread).to_le_bytes());
                    }
                }
            }
        }
        bytes
    }

    pub(crate) fn encoder(self) -> Option<Encoder> {
        self.spec().encode
    }

    pub(crate) fn id(self) -> u32 {
        self.spec().id
    }

    /// The format of a GGUF tensor type, or why there is none.
    pub(crate) fn from_id(id: u32) -> Result<Self, String> {
        Self::ALL.iter().copied().find(|format| format.id() == id).ok_or_else(|| {
            match UNSUPPORTED.iter().find(|(known, _)| *known == id) {
                Some((_, name)) => Self::refusal(name),
                None => Self::refusal(&format!("with the unknown type id {id}")),
            }
        })
    }

    pub(crate) fn refusal(name: &str) -> String {
        let supported: Vec<_> = Self::ALL.iter().map(|format| format.name()).collect();
        format!("the format {name} is not supported (supported: {})", supported.join(", "))
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Parses a format's name in any letter case.
impl FromStr for Format {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.iter().find(|format| format.name().eq_ignore_ascii_case(name));
        found.copied().ok_or_else(|| Self::refusal(name))
    }
}

struct SplitMix(u64);

impl SplitMix {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        z ^ (z >> 31)
    }

    /// Uniform in [-1, 1).
    fn signed(&mut self) -> f32 {
        (self.next() >> 40) as f32 / (1 << 23) as f32 - 1.0
    }
}
