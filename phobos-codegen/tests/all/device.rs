//! The calls that an engine makes, with real kernels, in the simulator and on a card.

use std::thread;

use phobos_cuda::{Arena, Staging};
use phobos_ir::device::{Code, Device, DeviceError, Function, Launch, Memory, Region};
use phobos_ir::sim::Simulator;
use phobos_ir::{Argument, Chip, Request, Scalar};

use crate::{card, uncached};

/// More shared memory than a kernel gets without asking.
const STEP: &str = "@launch(128) @grid(N / 128) @dynshared
kernel step(from: tensor<u32>[N], to: tensor<u32>[N], add: u32) {
  shared staged: tensor<u32>[120, 128]
  allow_next()
  wait_for_previous()
  let at = ctx.block.x * 128 + ctx.thread
  staged[119, ctx.thread] = from[N - 1 - at]
  barrier()
  to[at] = staged[119, ctx.thread] * 3 + add
}";

const COUNT: usize = 1024;

fn exercise<D: Device>(device: &D) {
    let code = uncached().compile_for(&Request::text("step.ph", STEP), device.info()).unwrap();
    let (function, stream) = (device.load(&code).unwrap(), device.stream().unwrap());
    assert!(function.resources().blocks_per_sm >= 1);
    assert!(device.info().simulated || function.resources().registers > 0);
    let mut arena = Arena::new(device);
    let buffers = arena.allocate_all(&[4 * COUNT; 2]).unwrap();
    let pinned = device.allocate_pinned(4 * COUNT).unwrap();
    assert!(pinned.iter().all(|&byte| byte == 0));
    let launch = |from: Region, to: Region, count: usize, add: u32| {
        let [from, to] = [from, to].map(|region| Argument::tensor(region, Scalar::U32, &[count]));
        Launch::new(&function, &[from, to, add.into()], None).unwrap()
    };
    let bytes = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let step = |words: Vec<u32>, add: u32| {
        words.iter().rev().map(|word| word.wrapping_mul(3).wrapping_add(add)).collect()
    };

    let mut expected: Vec<u32> = (0..COUNT as u32).collect();
    let mut staging = Staging::new(device, 768);
    staging.write(&stream, buffers[0], &bytes(&expected)).unwrap();
    let mut launches: Vec<_> =
        (0..6).map(|i| launch(buffers[i % 2], buffers[1 - i % 2], COUNT, i as u32)).collect();
    launches.insert(3, launch(buffers[0], buffers[1], 0, 99));
    let graph = device.record(&launches).unwrap();

    let start = device.mark(&stream).unwrap();
    launches.iter().for_each(|launch| device.launch(&stream, launch).unwrap());
    (0..3).for_each(|_| device.replay(&stream, &graph).unwrap());
    device.replay(&stream, &device.record(&[]).unwrap()).unwrap();
    // Any thread may call, and a kernel may write pinned memory.
    let last = launch(buffers[0], pinned.region(), COUNT, 7);
    let end = thread::scope(|scope| {
        scope
            .spawn(|| device.launch(&stream, &last).and_then(|()| device.mark(&stream)))
            .join()
            .unwrap()
            .unwrap()
    });
    device.wait(&end).unwrap();
    assert!(!device.elapsed(&start, &end).unwrap().is_zero());
    expected = (0..4).flat_map(|_| 0..6).chain([7]).fold(expected, step);
    assert!(pinned[..] == bytes(&expected), "the launches gave other values");

    device.copy(&stream, buffers[1], pinned.region()).unwrap();
    device.fill(&stream, buffers[1].part(4, 8), 0xab).unwrap();
    device.copy(&stream, pinned.region(), buffers[1]).unwrap();
    let mut read = [0; 16];
    device.read(&stream, &mut read, buffers[1]).unwrap();
    assert_eq!(read[..], bytes(&[expected[0], 0xabab_abab, 0xabab_abab, expected[3]]));
    assert_eq!(read, pinned[..16]);

    assert!(device.write(&stream, buffers[0].part(0, 8), &read).is_err());
    assert!(
        matches!(device.allocate(1 << 42), Err(DeviceError::OutOfMemory { requested, .. }) if requested == 1 << 42)
    );
    device.synchronize(&stream).unwrap();
}

#[test]
fn the_simulator_launches_replays_and_copies() {
    exercise(&Simulator::new(Chip::SM_90));
}

#[test]
fn the_card_launches_replays_and_copies() {
    card().iter().for_each(exercise);
}

#[test]
fn the_card_says_why_it_refuses_ptx() {
    let Some(card) = card() else { return };
    let code = uncached().compile_for(&Request::text("step.ph", STEP), card.info()).unwrap();
    let Code::Ptx { text, contract } = code else { panic!("a card takes PTX") };
    let message = card
        .load(&Code::Ptx { text: text.replace("bar.sync", "nonsense"), contract })
        .unwrap_err()
        .to_string();
    assert!(message.contains("`step`") && message.contains("nonsense"), "{message}");
}
