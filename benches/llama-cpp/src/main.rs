//! The part of `llama-bench` that `benches/compare.py --cpu` uses, on a llama.cpp built for this CPU.
//!
//! Run `cargo build --release` in this folder, where its `.cargo/config.toml` applies.

use std::collections::HashMap;
use std::error::Error;
use std::num::NonZero;
use std::time::Instant;

use llama_cpp_2::context::LlamaContext;
use llama_cpp_2::context::params::LlamaContextParams;
use llama_cpp_2::llama_backend::LlamaBackend;
use llama_cpp_2::llama_batch::LlamaBatch;
use llama_cpp_2::model::LlamaModel;
use llama_cpp_2::model::params::LlamaModelParams;
use llama_cpp_2::token::LlamaToken;
use llama_cpp_sys_2::{LLAMA_FLASH_ATTN_TYPE_DISABLED, LLAMA_FLASH_ATTN_TYPE_ENABLED};
use serde_json::json;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const USAGE: &str = "usage: native-llama-bench -m FILE [-p N,..] [-n N,..] [-d N] [-t N] [-r N] [-fa 0|1]";
const WARM_UP_STEPS: u32 = 32;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let flags: HashMap<&str, &str> =
        arguments.as_chunks().0.iter().map(|[flag, value]| (flag.as_str(), value.as_str())).collect();
    let numbers = |flag: &str, default: &str| -> Result<Vec<u32>> {
        Ok(flags
            .get(flag)
            .unwrap_or(&default)
            .split(',')
            .map(str::parse)
            .collect::<std::result::Result<_, _>>()?)
    };
    let threads = numbers("-t", &std::thread::available_parallelism()?.to_string())?[0] as i32;
    let (depth, repetitions) = (numbers("-d", "0")?[0], numbers("-r", "5")?[0]);
    let attention = if numbers("-fa", "1")?[0] == 0 {
        LLAMA_FLASH_ATTN_TYPE_DISABLED
    } else {
        LLAMA_FLASH_ATTN_TYPE_ENABLED
    };
    let prompts = numbers("-p", "128")?.into_iter().map(|length| (length, 0));
    let decodes = numbers("-n", "128")?.into_iter().map(|steps| (0, steps));

    let mut backend = LlamaBackend::init()?;
    backend.void_logs();
    let model =
        LlamaModel::load_from_file(&backend, flags.get("-m").ok_or(USAGE)?, &LlamaModelParams::default())?;
    let mut rows = Vec::new();
    for (prompt, steps) in prompts.chain(decodes).filter(|&test| test != (0, 0)) {
        let settings = LlamaContextParams::default()
            .with_n_ctx(NonZero::new(depth + prompt + steps))
            .with_n_batch(depth.max(prompt).max(512))
            .with_n_threads(threads)
            .with_n_threads_batch(threads)
            .with_flash_attention_policy(attention);
        let mut context = model.new_context(&backend, settings)?;
        let mut rate = |steps: u32| -> Result<f64> {
            context.clear_kv_cache();
            feed(&mut context, &model, 0, depth)?;
            let start = Instant::now();
            feed(&mut context, &model, depth, prompt)?;
            (0..steps).try_for_each(|step| feed(&mut context, &model, depth + step, 1))?;
            Ok(f64::from(prompt + steps) / start.elapsed().as_secs_f64())
        };
        rate(steps.min(WARM_UP_STEPS))?;
        let samples = (0..repetitions).map(|_| rate(steps)).collect::<Result<Vec<_>>>()?;
        rows.push(json!({
            "build_commit": "llama-cpp-2", "build_number": "0.1.161", "backends": "CPU, native",
            "n_prompt": prompt, "n_gen": steps, "n_depth": depth, "samples_ts": samples,
        }));
    }
    println!("{}", json!(rows));
    Ok(())
}

/// One pass over `count` random tokens from position `start`, with logits for the last.
fn feed(context: &mut LlamaContext, model: &LlamaModel, start: u32, count: u32) -> Result<()> {
    if count == 0 {
        return Ok(());
    }
    let mut batch = LlamaBatch::new(count as usize, 1);
    for index in 0..count {
        let token = LlamaToken(fastrand::i32(0..model.n_vocab()));
        batch.add(token, (start + index) as i32, &[0], index + 1 == count)?;
    }
    Ok(context.decode(&mut batch)?)
}
