//! A model whose last layers run on the CPU.

use phobos_ir::Chip;
use phobos_ir::sim::Simulator;
use phobos_nn::{Error, GenerateOptions, LoadOptions, Model};
use phobos_testkit::tiny::Tiny;

use crate::gpus;
use crate::oracle::Expected;

fn small(architecture: &'static str, layers: usize) -> Tiny {
    Tiny { layers, width: 64, hidden: 64, shared_hidden: 64, heads: 2, kv_heads: 1, ..Tiny::of(architecture) }
}

#[test]
fn any_cut_gives_the_same_logits() {
    for (architecture, layers) in [("qwen35", 3), ("glm4", 2)] {
        let path = small(architecture, layers).save();
        let expected = Expected::from_oracle(&path, 70);
        for (cpu_layers, device) in (1..layers).zip(gpus().into_iter().cycle()) {
            let options =
                LoadOptions::new().device(device).cpu_layers(cpu_layers).context(70).sequences(3).threads(1);
            let (model, case) =
                (Model::load_with(&path, &options).unwrap(), format!("{architecture}, {cpu_layers}"));
            [(70, 70), (12, 5), (3, 1)]
                .into_iter()
                .for_each(|(count, batch)| expected.check(&model, count, batch, &case));
            expected.check_together(&model, &[3, 0, 11], 2, &case);
        }
    }
}

#[test]
fn drafts_and_a_pause_change_nothing_with_offloaded_experts_too() {
    let path = small("qwen35moe", 3).save();
    let options = LoadOptions::new().simulator(Simulator::new(Chip::SM_75)).cpu_layers(2).threads(1);
    let model = Model::load_with(&path, &options.expert_cache(100_000).fixed_placement(true)).unwrap();
    let walk = |speculates, pauses| {
        let mut session = model.session();
        let options = GenerateOptions::new().temperature(0.0).max_tokens(6).speculate(speculates);
        for _ in 0..2 {
            let prompt = [session.tokens(), &[1, 2, 3, 4, 5, 1, 2, 3, 4]].concat();
            session.generate(&prompt, &options).unwrap().text().unwrap();
            if pauses {
                model.pause().and_then(|()| model.resume()).unwrap();
            }
        }
        session.tokens().to_vec()
    };
    assert_eq!(walk(true, true), walk(false, false));
}

#[test]
fn as_few_layers_leave_the_card_as_let_the_rest_fit() {
    let path = Tiny { width: 256, hidden: 1024, ..small("llama", 4) }.save();
    let options = LoadOptions::new().simulator(Simulator::new(Chip::SM_75)).context(64).threads(1);
    let refused = Model::load_with(&path, &options.clone().cpu_layers(2).vram_limit(1000));
    let Err(Error::OutOfDeviceMemory { needed: half, .. }) = refused else { panic!("{refused:?}") };
    let model = Model::load_with(&path, &options.clone().vram_limit(half)).unwrap();
    assert_eq!(model.device().cpu_layers, 2, "{}", model.device().description);
    Expected::from_oracle(&path, 3).check(&model, 3, 3, "half");

    let refused = Model::load_with(&path, &options.clone().vram_limit(1000));
    assert!(matches!(refused, Err(Error::OutOfDeviceMemory { needed, .. }) if needed > half), "{refused:?}");
    let message = Model::load_with(&path, &options.cpu_layers(4)).unwrap_err().to_string();
    assert!(message.contains("at most 3"), "{message}");
}
