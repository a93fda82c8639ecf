use phobos_cuda::Arena;
use phobos_ir::Chip;
use phobos_ir::device::{Device, DeviceError, Region};
use phobos_ir::sim::Simulator;

const MIB: usize = 1 << 20;

fn device(bytes: usize) -> Simulator {
    Simulator::new(Chip::SM_90).memory_bytes(bytes)
}

/// The tensors of Llama 3.1 8B in Q4_K_M.
fn llama_8b() -> Vec<usize> {
    let (q4, q6) = (|rows: usize| rows * 4096 / 256 * 144, |rows: usize| rows * 4096 / 256 * 210);
    let layer = |index: usize| {
        let mixed = |rows| if index.is_multiple_of(2) { q6(rows) } else { q4(rows) };
        [16384, q4(4096), q4(1024), mixed(1024), q4(4096), 16384, q4(14336), q4(14336), mixed(14336)]
    };
    [q4(128256)].into_iter().chain((0..32).flat_map(layer)).chain([16384, q6(128256)]).collect()
}

fn assert_sound(mut regions: Vec<Region>, sizes: &[usize]) {
    assert_eq!(regions.iter().map(|region| region.bytes()).collect::<Vec<_>>(), sizes);
    assert!(regions.iter().all(|region| region.address().is_multiple_of(256)));
    regions.sort_by_key(|region| region.address());
    assert!(regions.windows(2).all(|pair| pair[0].address() + pair[0].bytes() as u64 <= pair[1].address()));
}

#[test]
fn a_model_wastes_under_one_percent_even_in_whole_pages() {
    let (device, sizes) = (device(8 << 30), llama_8b());
    let mut arena = Arena::new(&device);
    assert_sound(arena.allocate_all(&sizes).unwrap(), &sizes);
    let (held, needed) = (arena.bytes_held(), sizes.iter().sum::<usize>());
    assert!(
        held.is_multiple_of(2 * MIB) && held >= needed && held - needed < needed / 100,
        "{held} for {needed}"
    );
    assert_eq!(device.free_bytes().unwrap(), (8 << 30) - held);
    drop(arena);
    assert_eq!(device.free_bytes().unwrap(), 8 << 30);
}

#[test]
fn small_regions_share_a_slab() {
    let mut arena = Arena::new(&device(64 * MIB));
    let sizes = [0, 1, 255, 256, 257, 100_000, 0, 3];
    assert_sound(sizes.iter().map(|&bytes| arena.allocate(bytes).unwrap()).collect(), &sizes);
    assert_eq!(arena.bytes_held(), 2 * MIB);
}

#[test]
fn the_limit_can_be_reached_and_not_passed() {
    let mut arena = Arena::new(&device(64 * MIB)).limit(3 * MIB);
    arena.allocate(MIB).unwrap();
    arena.allocate_all(&[MIB, MIB - 256]).unwrap();
    assert!(matches!(arena.allocate(257), Err(DeviceError::OutOfMemory { requested: 512, free: 256 })));
    arena.allocate(256).unwrap();
    assert_eq!(arena.bytes_held(), 3 * MIB);
}

#[test]
fn a_list_that_does_not_fit_takes_nothing() {
    let device = device(300 * MIB);
    let mut arena = Arena::new(&device);
    let error = arena.allocate_all(&[64 * MIB; 6]).unwrap_err();
    assert!(
        matches!(error, DeviceError::OutOfMemory { requested, free } if (requested, free) == (384 * MIB, 300 * MIB))
    );
    assert!(matches!(arena.allocate_all(&[usize::MAX, usize::MAX]), Err(DeviceError::OutOfMemory { .. })));
    assert_eq!((arena.bytes_held(), device.free_bytes().unwrap()), (0, 300 * MIB));
    arena.allocate_all(&[64 * MIB; 4]).unwrap();
}
