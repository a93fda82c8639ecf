//! Life inside another program: its files, its limits and its changes of mind.

use std::fs;

use phobos_ir::Chip;
use phobos_ir::device::Device as _;
use phobos_ir::sim::Simulator;
use phobos_nn::{Error, Format, GenerateOptions, LoadCanceller, LoadOptions, Model, Result, Stage};

use crate::replies::{gpu, small};
use crate::tiny::Tiny;
use crate::{cpu, some_tokens};

/// A buffer's bytes from some place on.
struct Tail(Vec<u8>, usize);

impl AsRef<[u8]> for Tail {
    fn as_ref(&self) -> &[u8] {
        &self.0[self.1..]
    }
}

fn one_layer() -> Tiny {
    Tiny { layers: 1, ..small("llama") }
}

#[test]
fn a_model_in_a_pack_or_at_an_odd_address_gives_the_same_logits() {
    let (path, pack) = (one_layer().save(), tempfile::NamedTempFile::new().unwrap());
    let plain = fs::read(&path).unwrap();
    let size = plain.len() as u64;
    for (target, offsets) in [(cpu(), &[13, 4100][..]), (gpu(), &[13])] {
        let logits = |model: Result<Model>| model.unwrap().session().score(&some_tokens(2, 1), 2).unwrap();
        let expected = logits(Model::load_with(&path, &target));
        for &offset in offsets {
            let packed = [&vec![0xAB; offset][..], &plain, b"more"].concat();
            fs::write(&pack, &packed).unwrap();
            assert!(logits(Model::load_part(&pack, offset as u64, size, &target)) == expected);
            assert!(logits(Model::load_bytes(Tail(packed, offset), &target)) == expected);
        }
    }
    fs::write(&pack, [&[0; 13][..], &plain].concat()).unwrap();
    Model::load_part(&pack, 13, u64::MAX, &cpu()).unwrap();
    for (offset, length, cause) in
        [(12, size, "not a GGUF"), (13, size / 2, "cut off"), (u64::MAX, 1, "past the file's end")]
    {
        let message = Model::load_part(&pack, offset, length, &cpu()).unwrap_err().to_string();
        assert!(message.contains(cause) && message.contains(pack.path().to_str().unwrap()), "{message}");
    }
    assert!(Model::load_bytes([], &cpu()).unwrap_err().to_string().starts_with("<buffer>"));
}

#[test]
fn a_load_is_cancelled_at_any_stage_and_leaves_nothing_on_the_card() {
    let (path, card) = (one_layer().save(), Simulator::new(Chip::SM_75));
    let free = card.free_bytes().unwrap();
    for stage in [Stage::Quantizing, Stage::CompilingKernels, Stage::LoadingWeights] {
        let canceller = LoadCanceller::new();
        let options =
            LoadOptions::new().simulator(card.clone()).quantize(Format::Q8_0).cancelled_by(&canceller);
        let options = options.progress(move |step| {
            if step.stage == stage {
                // Only the kernels that were under way may still be reported.
                assert!(step.done < step.total || stage == Stage::CompilingKernels, "{step:?}");
                canceller.cancel();
            }
        });
        let load = Model::load_with(&path, &options);
        assert!(matches!(load, Err(Error::Cancelled)), "{stage}: {load:?}");
        assert_eq!(card.free_bytes().unwrap(), free);
    }
}

#[test]
fn a_context_of_one_token_works() {
    let mut session = Model::load_with(one_layer().save(), &cpu().context(1)).unwrap().session();
    assert!(matches!(session.feed(&[1, 2]), Err(Error::ContextExceeded { needed: 2, context: 1, .. })));
    let mut reply = session.generate(&[1], &GenerateOptions::new()).unwrap();
    assert_eq!(reply.text().map(|_| reply.usage().generated_tokens).unwrap(), 1);
}
