//! What makes random bytes a valid block with weights of a given size.

use half::f16;

/// Where a block has its scale, and the RMS of its weights when that is 1 and the other bytes are random.
#[derive(Clone, Copy)]
pub(super) enum Scales {
    None,
    /// An f16.
    One(usize, f32),
    /// An f16 that takes a random sign, which also centres lopsided codes.
    Signed(usize, f32),
    /// An f16 and, after it, a minimum that centres the weights when it is this many times the scale.
    WithMinimum(usize, f32, f32),
    /// An f16 in the top nibbles of four 16-bit words.
    Nibbles(usize, f32),
    /// A power of two, as a byte with a bias of 128.
    Exponent(usize, f32),
}

impl Scales {
    pub fn set(self, block: &mut [u8], rms: f32, random: &mut SplitMix) {
        let wanted = rms * (1.0 + random.signed() / 4.0);
        let mut put =
            |at: usize, value: f32| block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
        match self {
            Scales::None => {}
            Scales::One(at, unit) => put(at, wanted / unit),
            Scales::Signed(at, unit) => put(at, (wanted / unit).copysign(random.signed())),
            Scales::WithMinimum(at, unit, ratio) => {
                put(at, wanted / unit);
                put(at + 2, wanted / unit * ratio);
            }
            Scales::Nibbles(at, unit) => {
                let bits = f16::from_f32(wanted / unit).to_bits();
                for (i, word) in block[at..].chunks_exact_mut(2).enumerate() {
                    word[1] = word[1] & 15 | ((bits >> (4 * i)) as u8) << 4;
                }
            }
            // Rounding up or down at random raises the RMS by about 8%.
            Scales::Exponent(at, unit) => {
                block[at] = ((wanted / unit / 1.08).log2() + 128.0 + random.signed() / 2.0).round() as u8;
            }
        }
    }
}

pub(super) struct SplitMix(pub u64);

impl SplitMix {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        z ^ (z >> 31)
    }

    /// Uniform in [-1, 1).
    pub fn signed(&mut self) -> f32 {
        (self.next() >> 40) as f32 / (1 << 23) as f32 - 1.0
    }
}
