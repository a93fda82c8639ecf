//! Experts in the host's memory, with a cache on the device that grows and shrinks.

use std::path::Path;
use std::time::{Duration, Instant};

use phobos_ir::Chip;
use phobos_ir::device::Device as _;
use phobos_ir::sim::Simulator;
use phobos_nn::{Error, ExpertCache, Format, LoadOptions, Model};
use phobos_testkit::reference;
use phobos_testkit::tiny::Tiny;

use crate::oracle::Expected;
use crate::{TOLERANCE, assert_close, gpus, some_tokens};

const MIB: usize = 1 << 20;

fn cache_of(model: &Model) -> ExpertCache {
    model.expert_cache().expect("the experts are offloaded")
}

/// With room for every expert.
fn load(path: &Path, options: LoadOptions) -> Model {
    Model::load_with(path, &options.expert_cache(u64::MAX).threads(2)).unwrap()
}

/// Returns what sets the cache of a model, which is now whole, to so many slots.
fn resizer(model: &Model) -> impl Fn(usize) {
    let slot_bytes = cache_of(model).bytes / cache_of(model).slots as u64;
    move |slots| {
        let rest = model.memory().total() - model.memory().expert_cache;
        model.set_vram_budget(rest + slots as u64 * slot_bytes).unwrap();
        assert_eq!(cache_of(model).slots, slots);
    }
}

fn small() -> Tiny {
    Tiny { width: 64, hidden: 64, heads: 2, kv_heads: 1, head_size: 32, ..Tiny::of("qwen3moe") }
}

fn simulated() -> LoadOptions {
    LoadOptions::new().simulator(Simulator::new(Chip::SM_90))
}

fn check_reference(name: &str, device: phobos_nn::Device) {
    let path = reference(&format!("{name}.gguf"));
    let expected = Expected::read(&path.with_extension("ref.safetensors"));
    let model = load(&path, LoadOptions::new().device(device.clone()).context(expected.tokens.len()));
    let (resize, experts) = (resizer(&model), cache_of(&model).experts);
    // Half of the experts is when hits, copies and the cores all have a part in one layer.
    for slots in [experts, experts / 2, 2, 1, 0] {
        resize(slots);
        let case = format!("{name} on {device} with {slots} slots");
        [(40, 27), (14, 7), (6, 1)]
            .into_iter()
            .for_each(|(count, batch)| expected.check(&model, count, batch, &case));
        assert_eq!(cache_of(&model).misses == 0, slots == experts, "{case}");
    }
    assert!(cache_of(&model).bytes_copied > 0);

    let (mut session, vocabulary) = (model.session(), model.info().vocab_size);
    for (position, slots) in
        [experts, experts - 1, experts / 2, 3, 0, 1, experts / 2, experts].into_iter().enumerate()
    {
        resize(slots);
        let logits = session.score(&expected.tokens[position..][..1], 1).unwrap();
        let case = format!("{name} on {device}, resized to {slots}");
        assert_close(
            &logits,
            &expected.logits[position * vocabulary..][..vocabulary],
            vocabulary,
            TOLERANCE,
            &case,
        );
    }
}

#[test]
fn the_references_hold_with_any_cache_and_while_it_changes() {
    let gpus = gpus();
    check_reference("qwen3moe", gpus[0].clone());
    check_reference("qwen35moe", gpus[gpus.len() - 1].clone());
}

#[test]
#[ignore = "slow: both references on every chip"]
fn the_references_hold_on_every_chip() {
    for device in gpus() {
        ["qwen3moe", "qwen35moe"].into_iter().for_each(|name| check_reference(name, device.clone()));
    }
}

#[test]
fn layers_may_differ_in_format_and_rows_need_not_be_whole_units() {
    let formats = vec![("blk.0.ffn_up_exps", Format::F32), ("blk.1.ffn_down_exps", Format::BF16)];
    let path = Tiny { width: 80, hidden: 48, formats, ..small() }.save();
    let (expected, model) = (Expected::from_oracle(&path, 24), load(&path, simulated()));
    resizer(&model)(7);
    [24, 3, 1].into_iter().for_each(|batch| expected.check(&model, 24, batch, "mixed"));
}

/// sm_120 alone both overlaps launches and reads a prompt's weights through the read-only cache.
#[test]
fn a_prompts_products_start_only_once_their_experts_have_arrived() {
    let path = Tiny { layers: 1, ..small() }.save();
    let model = load(&path, LoadOptions::new().simulator(Simulator::new(Chip::SM_120)));
    Expected::from_oracle(&path, 9).check(&model, 9, 9, "sm_120");
}

#[test]
fn a_model_that_does_not_fit_offloads_unless_that_is_forbidden() {
    let path = Tiny { experts: 64, width: 256, hidden: 256, ..small() }.save();
    let options = simulated().context(64).threads(2);
    let whole = Model::load_with(&path, &options).unwrap();
    assert_eq!(whole.expert_cache(), None);
    let limit = whole.memory().total() - whole.memory().weights / 3;
    let refused = Model::load_with(&path, &options.clone().vram_limit(limit).offload(false));
    assert!(matches!(refused, Err(Error::OutOfDeviceMemory { .. })), "{refused:?}");

    let model = Model::load_with(&path, &options.vram_limit(limit)).unwrap();
    Expected::from_oracle(&path, 12).check(&model, 12, 10, "offloaded");
    let cache = cache_of(&model);
    assert!(model.memory().total() <= limit && cache.slots > 0 && cache.slots < cache.experts, "{cache:?}");

    // Neither can go below what is not cache, and both still work.
    for model in [whole, model] {
        assert!(matches!(model.set_vram_budget(1000), Err(Error::OutOfDeviceMemory { available: 1000, .. })));
        assert_eq!(model.memory().expert_cache, 0);
        model.session().feed(&[1]).unwrap();
    }
}

#[test]
fn an_idle_model_yields_to_another_program_and_regrows() {
    let path = small().save();
    let card = Simulator::new(Chip::SM_90).memory_bytes(3 << 30);
    let (expected, model) =
        (Expected::from_oracle(&path, 4), load(&path, LoadOptions::new().simulator(card.clone())));
    let whole = cache_of(&model);
    let wait_for = |condition: &dyn Fn(usize) -> bool| {
        let start = Instant::now();
        while !condition(cache_of(&model).slots) {
            assert!(start.elapsed() < Duration::from_secs(60), "{:?}", cache_of(&model));
            std::thread::sleep(Duration::from_millis(5));
        }
    };
    let taken = card.allocate(card.free_bytes().unwrap() - 512 * MIB + whole.bytes as usize / 2).unwrap();
    wait_for(&|slots| slots < whole.slots);
    assert_eq!((cache_of(&model).slots, card.free_bytes().unwrap()), (whole.slots / 2, 512 * MIB));
    expected.check(&model, 4, 1, "squeezed");
    drop(taken);
    wait_for(&|slots| slots == whole.slots);
    expected.check(&model, 4, 1, "released");
}

#[test]
fn what_is_used_again_stays_in_the_cache() {
    let path = Tiny { experts: 32, ..small() }.save();
    let model = load(&path, simulated());
    resizer(&model)(6);
    let misses = || {
        let before = cache_of(&model).misses;
        model.session().feed(&[7]).unwrap();
        cache_of(&model).misses - before
    };
    let misses = [(); 6].map(|()| misses());
    assert!(misses[0] > 0 && misses[5] == 0, "{misses:?}");
}

#[test]
fn fixed_placement_gives_the_same_bits_whatever_came_before() {
    let path = small().save();
    let model = load(&path, simulated().fixed_placement(true));
    resizer(&model)(8);
    let score = |seed| [20, 1].map(|batch| model.session().score(&some_tokens(20, seed), batch).unwrap());
    let (first, _, again) = (score(1), score(2), score(1));
    assert!(first == again && cache_of(&model).bytes_copied > 0 && cache_of(&model).hits > 0);
    Expected::from_oracle(&path, 20).check(&model, 20, 20, "fixed");
}

#[test]
fn any_allocation_may_be_refused_and_pinning_only_costs_speed() {
    let path = Tiny { experts: 2, experts_used: 1, ..small() }.save();
    let (card, expected) = (Simulator::new(Chip::SM_90), Expected::from_oracle(&path, 12));
    let options = LoadOptions::new().simulator(card.clone()).expert_cache(60_000).context(64).threads(1);
    let mut unpinned = 0;
    for after in 0.. {
        card.refuse_allocation(Some(after));
        let model = Model::load_with(&path, &options);
        if card.refuse_allocation(None) {
            break;
        }
        let Ok(model) = model else { continue };
        [10, 1].into_iter().for_each(|batch| expected.check(&model, 12, batch, &format!("refusal {after}")));
        unpinned += usize::from(!cache_of(&model).is_pinned && cache_of(&model).bytes_copied > 0);
    }
    assert_eq!(unpinned, 2, "one for each layer");
}

#[test]
fn a_pace_and_a_pause_keep_the_values_and_the_budget() {
    let path = small().save();
    let (expected, model) = (Expected::from_oracle(&path, 12), load(&path, simulated()));
    resizer(&model)(8);
    let budget = model.memory().total();
    model.set_pace(Duration::from_micros(100), Duration::from_micros(200)).unwrap();
    expected.check(&model, 12, 10, "paced");
    model.pause().unwrap();
    assert_eq!(model.expert_cache(), None);
    model.resume().unwrap();
    assert!(model.memory().total() <= budget && cache_of(&model).slots > 0);
    expected.check(&model, 12, 10, "resumed");
}
