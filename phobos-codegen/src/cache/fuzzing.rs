//! Any bytes as an entry of a kernel pack, for the fuzzer in `fuzz/` and for a short run here.

use std::fs;

use phobos_ir::device::{Function, Launch, Region, Resources};
use phobos_ir::{Argument, Chip, Contract, Dim, Parameter, ParameterKind, Request};

use super::{Cache, EntryState, Key, encode_kernel, header};

const SOURCES: [&str; 2] = [
    "@grid(ceil_div(M, 64), min(N, 4)) @aligned(N = 8) @tensorcore @dynshared
    kernel boxes(A: tensor<f16>[M, N], C: tensor<f32>[64, 64], gain: f32) {
        var total: tile<f32>[64, 64] = 0.0
        for k in range(0, N, 64) { total += dot_t(A[0 :+ 64, k :+ 64], A[64 :+ 64, k :+ 64]) }
        C[0 :+ 64, 0 :+ 64] = total * gain
    }",
    "@persistent kernel rows(x: tensor<u8>[M, 4], n: i32) { x[n, 0] = 1; grid_barrier() }",
];

/// The bodies of two entries, and one whole entry.
pub fn seeds() -> Vec<Vec<u8>> {
    let contracts =
        SOURCES.map(|source| Request::text("seed.ph", source).lower(Chip::SM_90).unwrap().contract);
    assert!(!contracts[0].tensor_maps.is_empty());
    let [first, second] = contracts.map(|contract| encode_kernel(&contract, ".version 8.0\n"));
    let whole = format!("{}\n{second}", header(&key().hash, &second));
    [first, second, whole].map(String::into_bytes).into()
}

fn key() -> Key {
    Key::kernel("", Chip::SM_90)
}

/// Reads the input as a whole entry, and as the body of one with a valid checksum.
pub fn check(input: &[u8]) {
    let (folder, key, body) = (tempfile::tempdir().unwrap(), key(), String::from_utf8_lossy(input));
    let (cache, path) = (Cache::at(folder.path().into()), key.path(folder.path()));
    fs::create_dir(path.parent().unwrap()).unwrap();
    for entry in [input, format!("{}\n{body}", header(&key.hash, &body)).as_bytes()] {
        fs::write(&path, entry).unwrap();
        let listed = cache.entries().unwrap();
        if let Some(code) = cache.find_kernel(&key) {
            assert_eq!(listed[0].state, EntryState::Current);
            launch(code.contract());
        }
        // Some file systems flush a file that is written over.
        fs::remove_file(&path).unwrap();
    }
}

#[derive(Clone)]
struct Loaded(Contract);

impl Function for Loaded {
    fn contract(&self) -> &Contract {
        &self.0
    }

    fn resources(&self) -> Resources {
        Resources::default()
    }
}

/// Does with a contract what the host does before it calls the driver.
fn launch(contract: &Contract) {
    let everything = Region::new(0, usize::MAX);
    let shape = |dims: &[Dim]| -> Vec<usize> {
        dims.iter().map(|dim| if let Dim::Fixed(size) = dim { *size as usize } else { 128 }).collect()
    };
    let argument = |parameter: &Parameter| match &parameter.kind {
        ParameterKind::Tensor { dims, .. } => Argument::tensor(everything, parameter.element, &shape(dims)),
        ParameterKind::Table { dims, .. } => Argument::table(everything, parameter.element, &shape(dims)),
        _ => Argument::scalar(parameter.element, 1),
    };
    let arguments: Vec<Argument> = contract.parameters.iter().map(argument).collect();
    for grid in [None, Some([1; 3])] {
        let Ok(launch) = Launch::new(&Loaded(contract.clone()), &arguments, grid) else { continue };
        for map in &contract.tensor_maps {
            _ = (map.obstacle(contract, &launch.words()[arguments.len()..]), map.row_bytes(contract));
        }
    }
}

#[test]
fn a_damaged_entry_is_passed_over_or_safe_to_launch() {
    phobos_testkit::mutations::check_all(&seeds(), 300, check);
}

#[test]
fn a_tensor_map_of_a_parameter_that_is_not_there_is_refused() {
    let body = String::from_utf8(seeds().remove(0)).unwrap();
    assert!(body.contains(r#""tensor":0"#));
    check(body.replace(r#""tensor":0"#, r#""tensor":7"#).as_bytes());
}
