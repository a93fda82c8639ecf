use phobos_gguf::{Format, ModelFile, Tensor};
use proptest::prelude::*;

use crate::{assert_refused, fixture, seeded};

#[test]
fn every_decoder_matches_pythons_gguf_exactly() {
    let file = ModelFile::open(fixture("formats.gguf")).unwrap();
    for &format in
        Format::ALL.iter().filter(|format| ![Format::F32, Format::Q2_0, Format::PTQ1_0].contains(format))
    {
        let blocks = file.tensor(format.name()).unwrap();
        let decoded = file.tensor(&format!("{format}.decoded")).unwrap();
        assert_eq!((blocks.format(), blocks.shape()), (format, &[512, 2][..]));
        assert_eq!(blocks.to_f32(), bytemuck::cast_slice::<u8, f32>(decoded.bytes()), "{format}");
    }
}

// Python's `gguf` has neither of the next two formats, so their blocks are written here as a quantiser would.
#[test]
fn ptq1_0_reads_the_trits_that_were_written() {
    let trit = |weight: usize| (weight * weight / 3 + weight / 7) % 3;
    let byte = |first: usize, stride: usize, digits: usize| {
        let number =
            (0..5).fold(0, |number, n| 3 * number + if n < digits { trit(first + n * stride) } else { 0 });
        (number * 256).div_ceil(243) as u8
    };
    let mut block: Vec<u8> = (0..16).map(|i| byte(i, 16, 5)).collect();
    block.extend((0..8).map(|i| byte(80 + i, 8, 5)).chain((0..2).map(|i| byte(120 + i, 2, 4))));
    block.extend(0x3400u16.to_le_bytes());
    let expected: Vec<f32> = (0..128).map(|weight| (trit(weight) as f32 - 1.0) / 4.0).collect();
    assert_eq!(Tensor::new("w", &[128], Format::PTQ1_0, block).unwrap().to_f32(), expected);
}

#[test]
fn q2_0_reads_its_codes_from_the_lowest_bits() {
    let mut block = [0b01_01_01_01; 18];
    block[..3].copy_from_slice(&[0x00, 0x34, 0b11_10_01_00]);
    block[17] = 0b00_01_01_10;
    let expected = [&[-0.25, 0.0, 0.25, 0.5][..], &[0.0; 56], &[0.25, 0.0, 0.0, -0.25]].concat();
    assert_eq!(Tensor::new("w", &[64], Format::Q2_0, block).unwrap().to_f32(), expected);
}

#[test]
fn zero_bytes_are_weights_of_zero() {
    for &format in Format::ALL {
        let zeros = Tensor::new("w", &[256], format, vec![0; format.byte_len(256).unwrap()]).unwrap();
        assert_eq!(zeros.to_f32(), [0.0; 256], "{format}");
    }
}

#[test]
fn q8_0_rounds_as_llama_cpp_does() {
    let file = ModelFile::open(fixture("formats.gguf")).unwrap();
    let ours = file.tensor("source").unwrap().quantize(Format::Q8_0).unwrap();
    assert_eq!(ours.bytes(), file.tensor("source.Q8_0").unwrap().bytes());
}

#[test]
fn a_tensor_quantised_in_parallel_equals_its_rows_quantised_alone() {
    let tensor = Tensor::random("w", &[576, 1001], Format::BF16, 1.0, 7).unwrap();
    let whole = tensor.quantize(Format::Q8_0).unwrap();
    for row in 0..tensor.rows() {
        let alone = Tensor::new("row", &[576], Format::BF16, tensor.row(row)).unwrap();
        assert_eq!(alone.quantize(Format::Q8_0).unwrap().bytes(), whole.row(row));
    }
}

#[test]
fn random_blocks_are_seeded_and_have_the_stated_spread() {
    for &format in Format::ALL {
        let random = |seed| Tensor::random("w", &[256, 256], format, 0.05, seed).unwrap().to_f32();
        let weights = random(1);
        let mean = weights.iter().sum::<f32>() / weights.len() as f32;
        let rms = (weights.iter().map(|w| w * w).sum::<f32>() / weights.len() as f32).sqrt();
        assert!(mean.abs() < 0.005 && (rms - 0.05).abs() < 0.005, "{format}: mean {mean}, RMS {rms}");
        assert!(weights == random(1) && weights != random(2));
    }
}

#[test]
fn impossible_tensors_are_refused_by_name() {
    assert_refused(Tensor::new("w", &[32], Format::Q8_0, [0; 33]), &["`w`", "34 bytes"]);
    assert_refused(Tensor::new("w", &[4, 0], Format::F32, []), &["`w`", "[4, 0]"]);
    assert_refused(Tensor::new("w", &[usize::MAX, 2], Format::F32, []), &["`w`", "too large"]);
    let narrow = Tensor::from_f32("w", &[16, 16], &[0.0; 256]).unwrap();
    assert_refused(narrow.quantize(Format::Q8_0), &["`w`", "rows of 16"]);
    assert_refused(narrow.quantize(Format::Q4_K), &["`w`", "Q4_K"]);
}

#[test]
fn format_names_parse_in_any_case() {
    assert_eq!("q8_0".parse(), Ok(Format::Q8_0));
    assert!("Q9".parse::<Format>().unwrap_err().contains("Q9"));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn q8_0_is_within_half_a_step(weights in prop::collection::vec(-100f32..100.0, 32)) {
        let quantised = Tensor::from_f32("w", &[32], &weights).unwrap().quantize(Format::Q8_0).unwrap();
        let largest = weights.iter().fold(0f32, |largest, w| largest.max(w.abs()));
        // Half a step, and the rounding of the scale to f16.
        let bound = largest / 254.0 + largest / 2048.0;
        for (got, want) in quantised.to_f32().iter().zip(&weights) {
            prop_assert!((got - want).abs() <= bound);
        }
    }
}
