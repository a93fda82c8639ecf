//! Loads, answers, cancels and frees for `PHOBOS_TEST_SOAK_SECONDS`, and then holds no more than before.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use phobos_ir::Chip;
use phobos_ir::device::Device as _;
use phobos_ir::sim::Simulator;
use phobos_nn::{Error, FinishReason, GenerateOptions, LoadCanceller, LoadOptions, Message, Model};
use phobos_testkit::tiny::Tiny;

use crate::replies::small;
use crate::{cpu, is_alone};

/// The allocator keeps a few freed blocks for each thread, and counts them as used.
const HEAP_SLACK_BYTES: usize = 256 << 10;
/// It also keeps the stacks of ended threads, and pages that are partly free.
const RESIDENT_SLACK_BYTES: usize = 16 << 20;
/// A round in the simulator takes as long as many on the CPU.
const CPU_ROUNDS: u64 = 20;

const M_ARENA_MAX: i32 = -8;

#[repr(C)]
struct HeapCounts {
    _sizes: [usize; 4],
    mapped: usize,
    _small: [usize; 2],
    used: usize,
    _free: [usize; 2],
}

unsafe extern "C" {
    safe fn mallinfo2() -> HeapCounts;
    safe fn malloc_trim(spare: usize) -> i32;
    safe fn mallopt(parameter: i32, value: i32) -> i32;
}

/// The bytes that are allocated, and those that are resident.
fn memory() -> [usize; 2] {
    malloc_trim(0);
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let resident = status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap();
    let heap = mallinfo2();
    [heap.used + heap.mapped, resident.parse::<usize>().unwrap() << 10]
}

/// A model's whole life, with each way in which a reply can end.
fn round(path: &Path, options: &LoadOptions, seed: u64) {
    let canceller = LoadCanceller::new();
    canceller.cancel();
    assert!(matches!(
        Model::load_with(path, &options.clone().cancelled_by(&canceller)),
        Err(Error::Cancelled)
    ));

    let model = Model::load_with(path, &options.clone().context(64).sequences(3)).unwrap();
    let (mut first, mut second) = (model.session(), model.session());
    let endless = GenerateOptions::new().seed(seed);
    first.chat(&[Message::user("a")], &endless.clone().max_tokens(2)).unwrap().text().unwrap();
    let saved = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    first.save(&saved).unwrap();
    assert_eq!(model.restore(&saved).unwrap().tokens(), first.tokens());

    let canceller = second.canceller();
    let mut reply = second.generate(&[1, 2], &endless).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| canceller.cancel());
        reply.text().unwrap();
    });
    assert!(reply.finish_reason().is_some());
    let mut reply = first.generate(&[3, 4], &endless).unwrap();
    reply.cancel();
    assert_eq!(reply.finish_reason(), Some(FinishReason::Cancelled));

    // The last handle goes on another thread, while the model's own is at work.
    _ = second.generate(&[5, 6], &endless).unwrap().poll();
    drop((model, first));
    thread::spawn(move || drop(second)).join().unwrap();
}

#[test]
fn memory_threads_and_descriptors_return_to_their_baseline() {
    if !is_alone() {
        return;
    }
    // The allocator makes up to eight arenas a core, and never trims their tops, so what it keeps grows with the machine.
    assert_eq!(mallopt(M_ARENA_MAX, 1), 1);
    let seconds = env::var("PHOBOS_TEST_SOAK_SECONDS").map_or(2.0, |text| text.parse().unwrap());
    let paths = ["llama", "qwen35moe"].map(|architecture| Tiny { layers: 1, ..small(architecture) }.save());
    let card = Simulator::new(Chip::SM_75);
    let rounds = |seed: u64| {
        round(&paths[0], &LoadOptions::new().simulator(card.clone()), seed);
        card.take_launched();
        (0..CPU_ROUNDS).for_each(|turn| round(&paths[turn as usize % 2], &cpu(), seed * CPU_ROUNDS + turn));
    };
    let held = || {
        let count = |name: &str| fs::read_dir(format!("/proc/self/{name}")).unwrap().count();
        let is_mapped = fs::read_to_string("/proc/self/maps").unwrap().contains(".gguf");
        (count("task"), count("fd"), is_mapped, card.free_bytes().unwrap())
    };
    let before = held();
    rounds(0);
    let (warm, start) = (memory(), Instant::now());
    let count =
        (1..).inspect(|&seed| rounds(seed)).find(|_| start.elapsed().as_secs_f64() > seconds).unwrap();

    // The kernel lists a thread for a moment after it is joined.
    let settles = (0..500).any(|_| {
        thread::sleep(Duration::from_millis(10));
        held() == before
    });
    assert!(settles, "from {before:?} to {:?}", held());
    let after = memory();
    let report = format!(
        "{} loads took the heap and resident bytes from {warm:?} to {after:?}",
        count * (CPU_ROUNDS + 1)
    );
    eprintln!("{report}");
    assert!(after[0] < warm[0] + HEAP_SLACK_BYTES && after[1] < warm[1] + RESIDENT_SLACK_BYTES, "{report}");
}
