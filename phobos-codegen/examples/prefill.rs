//! Times `examples/kernels/prefill_q4k.ph` on the four matrices of a Llama-3.1-8B layer. It needs an sm_90 card.
//!
//! `cargo run -p phobos-codegen --example prefill -- examples/kernels/prefill_q4k.ph 512`

use std::error::Error;
use std::time::Duration;

use half::f16;
use phobos_codegen::Compiler;
use phobos_cuda::{Cuda, CudaFunction, CudaMemory, CudaStream};
use phobos_ir::Scalar::{F16, F32, U32};
use phobos_ir::device::{Device, Launch, Memory};
use phobos_ir::{Argument, Request};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Outputs and inputs.
const MATRICES: [[usize; 2]; 4] = [[6144, 4096], [4096, 4096], [28672, 4096], [4096, 14336]];
/// Each layer has weights of its own, so that none stay in L2.
const LAYERS: usize = 16;
const ROUNDS: usize = 5;
const PANEL_LINES: usize = 576;

struct Bench {
    card: Cuda,
    stream: CudaStream,
}

fn noise(index: usize) -> u32 {
    ((0..3).fold(index as u64, |x, _| (x ^ x >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15) + 1) >> 32) as u32
}

fn halves(pair: [f32; 2]) -> u32 {
    u32::from(f16::from_f32(pair[0]).to_bits()) | u32::from(f16::from_f32(pair[1]).to_bits()) << 16
}

impl Bench {
    /// Memory that repeats the first `period` words.
    fn memory(&self, words: usize, period: usize, word: impl Fn(usize) -> u32) -> Result<CudaMemory> {
        let memory = self.card.allocate(4 * words)?;
        let bytes: Vec<u8> = (0..period.min(words)).flat_map(|index| word(index).to_le_bytes()).collect();
        let part = |offset, length| memory.region().part(offset, length);
        self.card.write(&self.stream, memory.region(), &bytes)?;
        for offset in (0..4 * words).step_by(bytes.len()).skip(1) {
            let to = part(offset, bytes.len());
            self.card.copy(&self.stream, to, part(0, to.bytes()))?;
        }
        Ok(memory)
    }

    /// The median seconds of a pass. Each round rests, makes `passes` untimed ones, and times as many.
    fn time(&self, launches: &[Launch<CudaFunction>], rest_ms: u64, passes: u32) -> Result<f64> {
        let graph = self.card.record(launches)?;
        let run = || {
            (0..passes).try_for_each(|_| self.card.replay(&self.stream, &graph))?;
            self.card.mark(&self.stream)
        };
        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            std::thread::sleep(Duration::from_millis(rest_ms));
            let (start, stop) = (run()?, run()?);
            self.card.wait(&stop)?;
            times.push(self.card.elapsed(&start, &stop)? / passes);
        }
        Ok(times.select_nth_unstable(ROUNDS / 2).1.as_secs_f64())
    }
}

fn main() -> Result<()> {
    let [_, file, tokens] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: prefill KERNEL.ph TOKENS".into());
    };
    let (card, tokens) = (Cuda::new(0)?, tokens.parse::<usize>()?.max(1));
    let bench = Bench { stream: card.stream()?, card };
    let (info, sms) = (bench.card.info(), bench.card.info().multiprocessors as usize);
    let mut kernels = Vec::new();
    for width in [256, 128] {
        let code = Compiler::new().compile_for(&Request::file(file).set("TOKENS", width), info)?;
        kernels.push((width, bench.card.load(&code)?));
    }
    let unit = |index: usize| noise(index) as f32 / 2f32.powi(32);
    let x = bench.memory(tokens * 14336 / 2, 1 << 20, |i| halves([i, !i].map(|i| 2.0 * unit(i) - 1.0)))?;
    let [y, partials, flags, failed] =
        [tokens * 28672 / 2, sms * 128 * 256, sms * 8, 1].map(|words| bench.memory(words, 1 << 20, |_| 0));
    let (y, partials, flags, failed) = (y?, partials?, flags?, failed?);

    let (mut weights, mut chosen, mut layer_work) = (Vec::new(), Vec::new(), 0.0);
    for [outputs, inputs] in MATRICES {
        let (rows, depth, panel) = (outputs / 128, inputs / 256, 4 * PANEL_LINES);
        let words = rows * 2 * depth * panel;
        let w = bench.memory(LAYERS * words, 512 * panel, |i| match i % panel < 256 && i % 4 == 0 {
            true => halves([1e-4 * (1.0 + unit(i)), -7.5e-4 * (1.0 + unit(!i))]),
            false => noise(i),
        })?;
        let work = 2.0 * (LAYERS * tokens * outputs * inputs) as f64;
        let mut best = (f64::INFINITY, Vec::new());
        for &(width, ref kernel) in &kernels {
            let tiles = rows * tokens.div_ceil(width);
            let schedules = [
                ("whole", tiles.min(sms), tiles),
                ("stream-K", sms, (tiles / sms).saturating_sub(1) * sms),
                ("split-K", sms / tiles * tiles, 0),
            ];
            for (name, blocks, whole) in schedules.into_iter().filter(|schedule| schedule.1 > 0) {
                let launch = |layer: usize| {
                    let w = w.region().part(4 * words * layer, 4 * words);
                    let arguments = [
                        Argument::tensor(x.region(), F16, &[tokens, depth, 256]),
                        Argument::tensor(w, U32, &[rows, 2, depth, PANEL_LINES, 4]),
                        Argument::tensor(y.region(), F16, &[tokens, rows, 128]),
                        Argument::tensor(partials.region(), F32, &[blocks, width / 8, 256, 4]),
                        Argument::tensor(flags.region(), U32, &[blocks, 8]),
                        Argument::tensor(failed.region(), U32, &[1]),
                        (whole as i32).into(),
                    ];
                    Ok(Launch::new(kernel, &arguments, None)?)
                };
                let launches = (0..LAYERS).map(launch).collect::<Result<Vec<_>>>()?;
                let seconds = bench.time(&launches, 10, 1)?;
                println!(
                    "{outputs} x {inputs}, TOKENS={width}, {name}: {:.0} TFLOP/s",
                    work / seconds / 1e12
                );
                if seconds < best.0 {
                    best = (seconds, launches);
                }
            }
        }
        weights.push(w);
        chosen.push(best.1);
        layer_work += work;
    }

    let pass: Vec<_> =
        (0..LAYERS).flat_map(|layer| chosen.iter().map(move |all| all[layer].clone())).collect();
    let rested = bench.time(&pass, 100, 1)?;
    let sustained = bench.time(&pass, 0, 1 + (0.12 / rested) as u32)?;
    let mut word = [0; 4];
    bench.card.read(&bench.stream, &mut word, failed.region())?;
    if word != [0; 4] {
        return Err("a wait expired".into());
    }
    let [rested, sustained] = [rested, sustained].map(|seconds| layer_work / seconds / 1e12);
    println!("whole layer on {}: {rested:.0} TFLOP/s after a rest, {sustained:.0} sustained", info.name);
    Ok(())
}
