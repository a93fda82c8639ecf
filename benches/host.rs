//! Work on the host: `cargo bench -p phobos-benches`. For a model's rates, use `phobos bench`.

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use phobos_codegen::Compiler;
use phobos_gguf::Format;
use phobos_ir::{Chip, Request};

fn decode_blocks(criterion: &mut Criterion) {
    let mut weights = vec![0.0; 1 << 16];
    let mut group = criterion.benchmark_group("scalar decoder");
    group.throughput(Throughput::Elements(weights.len() as u64));
    for &format in Format::ALL {
        let blocks = format.random_blocks(weights.len() / format.block_weights(), 1.0, 1);
        group.bench_function(format.name(), |bencher| {
            bencher.iter(|| format.decode(&blocks, black_box(&mut weights)))
        });
    }
}

/// From source to PTX, with no cache.
fn compile(criterion: &mut Criterion) {
    let compiler = Compiler::new().cache_dir("");
    let mut group = criterion.benchmark_group("compile");
    group.sample_size(10);
    for name in ["saxpy", "gemm_f16", "attention_f16"] {
        let request = Request::file(format!("{}/../examples/kernels/{name}.ph", env!("CARGO_MANIFEST_DIR")));
        for chip in [Chip::SM_75, Chip::SM_90] {
            group.bench_function(format!("{name} for {chip}"), |bencher| {
                bencher.iter(|| compiler.compile(&request, chip).unwrap())
            });
        }
    }
}

criterion_group!(benches, decode_blocks, compile);
criterion_main!(benches);
