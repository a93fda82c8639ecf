//! How much of a device's memory a load takes, and how much it leaves.

use std::path::Path;

use phobos_ir::Chip;
use phobos_ir::device::Device as _;
use phobos_ir::sim::Simulator;
use phobos_nn::{Error, LoadOptions, Model, ModelInfo};
use phobos_testkit::tiny::Tiny;

use crate::cpu;
use crate::replies::small;

/// What a load leaves free on a card.
const RESERVE_BYTES: u64 = 512 << 20;
const CONTEXT: usize = 8192;

/// A card on which a load may take `room` bytes.
pub fn card_with(room: u64) -> Simulator {
    Simulator::new(Chip::SM_75).memory_bytes((RESERVE_BYTES + room) as usize)
}

fn on(card: &Simulator) -> LoadOptions {
    LoadOptions::new().simulator(card.clone()).context(CONTEXT).threads(1)
}

/// The least that holds the whole model with one context.
fn needs(path: &Path) -> u64 {
    match Model::load_with(path, &on(&card_with(0)).offload(false)) {
        Err(Error::OutOfDeviceMemory { needed, .. }) => needed,
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_cache_takes_its_share_between_one_context_and_the_sequences() {
    let path = small("llama").save();
    let load = |options: LoadOptions, share| Model::load_with(&path, &options.cache_share(share)).unwrap();
    let (room, many) = (200 << 20, |card: &Simulator| on(card).sequences(4096));
    for options in [many(&card_with(room)), many(&card_with(8 * room)).vram_limit(room)] {
        let model = load(options, 0.5);
        let (memory, capacity) = (model.memory(), model.cache_use().capacity);
        let share = memory.kv_cache as f64 / (room - memory.weights - memory.scratch) as f64;
        assert!((0.47..0.52).contains(&share), "{share}: {memory:?}");
        assert_eq!(model.info().kv_cache_bytes, memory.kv_cache);

        model.pause().and_then(|()| model.resume()).unwrap();
        assert_eq!((model.memory(), model.cache_use().capacity), (memory, capacity));
        model.session().feed(&[1]).unwrap();
    }
    let contexts = |model: Model| (model.cache_use().capacity / CONTEXT, model.device().cpu_layers);
    for target in [on(&card_with(room)), cpu().context(CONTEXT)] {
        assert_eq!(contexts(load(target.clone().sequences(3), 0.5)), (3, 0));
        assert_eq!(contexts(load(target.sequences(3), 1e-12)), (1, 0));
    }
    let all = load(many(&card_with(room)), 1.0);
    assert!(all.memory().total() > room / 4 * 3 && all.device().cpu_layers == 0, "{:?}", all.memory());

    let info = |options| ModelInfo::read(&path, &options).map(|info| info.kv_cache_bytes);
    assert_eq!(info(cpu().sequences(3).cache_share(0.5)).unwrap(), info(cpu()).unwrap());
    for share in [0.0, -1.0, 1.01, f32::NAN] {
        assert!(matches!(info(cpu().cache_share(share)), Err(Error::InvalidArgument(_))), "{share}");
    }
}

#[test]
fn a_share_leaves_room_for_the_recurrent_states_of_its_contexts() {
    let (path, room) = (small("qwen35").save(), 100 << 20);
    let options = on(&card_with(room)).context(64).sequences(4096).cache_share(0.5);
    let model = Model::load_with(path, &options).unwrap();
    let (info, contexts) = (model.info(), model.cache_use().capacity as u64 / 64);
    assert!(contexts > 1 && info.kv_cache_bytes + 3 * contexts * info.state_bytes <= room / 2, "{contexts}");
}

#[test]
fn a_model_that_only_just_fits_leaves_the_reserve_and_no_share_pushes_weights_off() {
    let path = Tiny { layers: 2, width: 256, hidden: 1024, ..small("llama") }.save();
    let needed = needs(&path);
    // The second card would hold the whole model, were it not for the reserve.
    for (room, cpu_layers) in [(needed, 0), (needed - 1, 1)] {
        let card = card_with(room);
        let model = Model::load_with(&path, &on(&card).sequences(32).cache_share(1.0)).unwrap();
        assert_eq!((model.device().cpu_layers, model.cache_use().capacity), (cpu_layers, CONTEXT));
        assert!(card.free_bytes().unwrap() as u64 >= RESERVE_BYTES);
    }
}

#[test]
fn recurrent_states_leave_half_of_the_reserve() {
    let (path, card) = (Tiny { layers: 1, ..small("qwen35") }.save(), card_with(100 << 20));
    let model = Model::load_with(path, &on(&card).sequences(4)).unwrap();
    let _other_program = card.allocate(card.free_bytes().unwrap() - RESERVE_BYTES as usize / 2).unwrap();
    let mut sessions = [model.session(), model.session()];
    sessions[0].feed(&[1]).unwrap();
    _ = sessions[1].feed(&[2]);
    assert_eq!(card.free_bytes().unwrap() as u64, RESERVE_BYTES / 2);
}
