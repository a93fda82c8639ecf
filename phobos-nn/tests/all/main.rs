mod chat;
mod gpu;
mod loading;
mod sessions;
mod textbook;
mod tiny;
mod values;
mod walks;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use phobos_cuda::Cuda;
use phobos_nn::{Device, LoadOptions, Model};

/// A way to run a model. The tests of values and sessions go through every one.
struct Target {
    options: LoadOptions,
    /// Whether it can run a real model in a test's time.
    fast: bool,
}

/// The relative error allowed in logits. It comes from the f16 KV cache and tensor-core operands.
const TOLERANCE: f64 = 5e-3;

fn targets() -> Vec<Target> {
    let target = |options, fast| Target { options, fast };
    let mut targets = vec![target(cpu(), true), target(cpu().cpu_oracle(true).threads(1), false)];
    targets.extend(gpus().into_iter().map(|device| {
        let on_card = matches!(device, Device::Cuda(_));
        target(LoadOptions::new().device(device), on_card)
    }));
    targets
}

/// The card, if there is one. Otherwise the simulator, as one chip for each way of streaming weights.
fn gpus() -> Vec<Device> {
    static CARD: LazyLock<bool> = LazyLock::new(|| {
        Cuda::new(0).inspect_err(|why| eprintln!("skipped: the tests on a card, since {why}")).is_ok()
    });
    let simulated = |chip: &str| Device::Simulator { chip: chip.into() };
    if *CARD { vec![Device::Cuda(0)] } else { ["sm_75", "sm_86", "sm_90"].map(simulated).into() }
}

impl Target {
    fn load(&self, path: &Path) -> Model {
        Model::load_with(path, &self.options).unwrap_or_else(|error| panic!("{:?}: {error}", self.options))
    }
}

fn cpu() -> LoadOptions {
    LoadOptions::new().device(Device::Cpu).threads(2)
}

fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(name)
}

/// Byte tokens in no short pattern.
fn some_tokens(count: usize, seed: u32) -> Vec<u32> {
    (0..count as u32)
        .map(|index| (index + 1000 * seed).wrapping_pow(2).wrapping_mul(2_654_435_761) >> 24)
        .collect()
}

/// Holds the relative L2 error of every row of `width` logits to `tolerance`.
#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32], width: usize, tolerance: f64, case: &str) {
    assert_eq!(actual.len(), expected.len(), "{case}");
    for (row, (actual, expected)) in actual.chunks(width).zip(expected.chunks(width)).enumerate() {
        let error: f64 = actual.iter().zip(expected).map(|(a, e)| f64::from(a - e).powi(2)).sum();
        let size: f64 = expected.iter().map(|&e| f64::from(e).powi(2)).sum();
        let relative = (error / size).sqrt();
        assert!(relative <= tolerance, "{case}: row {row} is off by {relative:.2e}");
    }
}
