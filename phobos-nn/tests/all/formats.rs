//! Blocks that random weights never reach.

use phobos_gguf::{Format, Tensor};
use phobos_testkit::tiny::{Tiny, save};

use crate::oracle;

/// Checks a model whose head is four bands of 65 rows, which `change` gets by their number, block by block.
fn check_head(format: Format, rms: f32, change: impl Fn(usize, &mut [u8])) {
    let tiny = Tiny { layers: 1, ..Tiny::default() };
    let mut bytes = format.random_blocks(tiny.width * tiny.vocab_size() / format.block_weights(), rms, 1);
    let band_bytes = bytes.len() / 4;
    for (band, blocks) in bytes.chunks_mut(band_bytes).enumerate() {
        blocks.chunks_mut(format.block_bytes()).for_each(|block| change(band, block));
    }
    let head = Tensor::new("output.weight", &[tiny.width, tiny.vocab_size()], format, bytes).unwrap();
    oracle::check_file(&save(tiny.writer().add(head)), 12, &[1, 12], &format!("{format} of RMS {rms}"));
}

#[test]
fn minimums_count_when_the_scale_is_zero_tiny_or_negative() {
    check_head(Format::Q4_K, 4.0, |band, block| match band {
        0 => block[..2].fill(0),
        1 => block[..2].copy_from_slice(&[3, 0x80]),
        2 => block[1] ^= 0x80,
        _ => {}
    });
}

#[test]
#[ignore = "slow: loads two models of each format"]
fn weights_may_be_tiny_or_large() {
    for &format in Format::ALL {
        [1e-3, 8.0].into_iter().for_each(|rms| check_head(format, rms, |_, _| {}));
    }
}
