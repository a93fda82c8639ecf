use phobos_cuda::Staging;
use phobos_ir::Chip;
use phobos_ir::device::{Device, Memory};
use phobos_ir::sim::Simulator;

/// The simulator copies only when it is waited for, so a chunk that is reused or freed early shows.
#[test]
fn no_chunk_is_reused_or_freed_before_its_copy() {
    let device = Simulator::new(Chip::SM_75);
    let (stream, memory) = (device.stream().unwrap(), device.allocate(10_000).unwrap());
    let bytes: Vec<u8> = (0..10_000).map(|index| (index % 251) as u8).collect();
    let mut staging = Staging::new(&device, 512);
    staging.write(&stream, memory.region(), &bytes[..9_900]).unwrap();
    staging
        .upload(&stream, memory.region().part(9_900, 100), |chunk| chunk.copy_from_slice(&bytes[9_900..]))
        .unwrap();
    drop(staging);
    let mut read = vec![0; bytes.len()];
    device.read(&stream, &mut read, memory.region()).unwrap();
    assert!(read == bytes);
}

#[test]
fn what_does_not_fit_is_refused() {
    let device = Simulator::new(Chip::SM_75);
    let (stream, memory) = (device.stream().unwrap(), device.allocate(513).unwrap());
    let mut staging = Staging::new(&device, 512);
    assert!(staging.upload(&stream, memory.region(), |_| unreachable!()).is_err());
    assert!(staging.write(&stream, memory.region(), &[0; 514]).is_err());
}
