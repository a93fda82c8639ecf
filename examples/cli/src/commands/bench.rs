//! Rates as `llama-bench` measures them: random tokens, one warm-up, and wall-clock time until the device has
//! finished.

use std::fmt::{self, Write};
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::{ValueEnum, value_parser};
use indicatif::HumanBytes;
use phobos_nn::{Model, Session};
use serde::Serialize;

use crate::options::{self, Loading};
use crate::terminal::print;

/// The prompt that each of several sequences has read, unless `-d` says otherwise.
const SHARED_PASS_DEPTH: u32 = 512;

#[derive(clap::Args)]
pub struct Bench {
    /// Prompt lengths to time; 0 for none
    #[arg(short = 'p', long, value_name = "N,..", value_delimiter = ',', default_value = "512")]
    n_prompt: Vec<u32>,
    /// Numbers of single-token passes to time; 0 for none
    #[arg(short = 'n', long, value_name = "N,..", value_delimiter = ',', default_value = "128")]
    n_gen: Vec<u32>,
    /// Tokens already in the context [default: 0, and 512 for several sequences]
    #[arg(short, long, value_name = "N,..", value_delimiter = ',')]
    depth: Vec<u32>,
    /// Sequences that decode together; the rate is their total
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "1", value_parser = value_parser!(u32).range(1..))]
    seqs: Vec<u32>,
    /// Timed runs of each test
    #[arg(short, long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    repetitions: u32,
    #[arg(short, long, value_name = "FORMAT", default_value = "md", ignore_case = true)]
    output: Output,
    #[command(flatten)]
    loading: Loading,
}

#[derive(Clone, Copy, ValueEnum)]
enum Output {
    Md,
    Csv,
    Json,
}

/// One of `n_prompt` and `n_gen` is 0.
#[derive(Clone, Copy, Serialize)]
struct Test {
    n_prompt: usize,
    n_gen: usize,
    n_depth: usize,
    n_seqs: usize,
}

/// Rates are in tokens a second.
#[derive(Serialize)]
struct Row<'a> {
    model: &'a str,
    device: &'a str,
    #[serde(flatten)]
    test: Test,
    median_ts: f64,
    avg_ts: f64,
    stddev_ts: f64,
    samples_ts: Vec<f64>,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let tests = self.tests();
        ensure!(!tests.is_empty(), "there is nothing to time: -p and -n are both 0");
        let longest = tests.iter().map(|test| test.n_depth + test.n_prompt + test.n_gen).fold(0, usize::max);
        let options = (self.loading.options()?)
            .context(self.loading.sizing.ctx.unwrap_or(longest))
            .sequences(tests.iter().map(|test| test.n_seqs).fold(1, usize::max));
        let path = self.loading.locate()?;

        let start = Instant::now();
        let model = options::load(&path, options)?;
        note!("loaded in {:.2} s on {}", start.elapsed().as_secs_f64(), model.device().description);
        for (name, value) in phobos_ir::env::set() {
            note!("{name}={value}");
        }
        let rows = tests.iter().map(|&test| self.measure(&model, test)).collect::<Result<Vec<_>>>()?;
        let memory = model.memory();
        let [total, weights, kv_cache, scratch] =
            [memory.total(), memory.weights, memory.kv_cache, memory.scratch].map(HumanBytes);
        note!("device memory: {total} (weights {weights}, KV cache {kv_cache}, scratch {scratch})");

        print(match self.output {
            Output::Md => markdown(&rows)?,
            Output::Csv => csv(&rows)?,
            Output::Json => serde_json::to_string_pretty(&rows)? + "\n",
        })
    }

    fn tests(&self) -> Vec<Test> {
        let prompts = self.n_prompt.iter().map(|&n_prompt| (n_prompt, 0, 1));
        let decodes =
            self.seqs.iter().flat_map(|&seqs| self.n_gen.iter().map(move |&n_gen| (0, n_gen, seqs)));
        let mut tests = Vec::new();
        for (n_prompt, n_gen, n_seqs) in prompts.chain(decodes).filter(|test| test.0 > 0 || test.1 > 0) {
            let default = [if n_seqs > 1 { SHARED_PASS_DEPTH } else { 0 }];
            for &depth in if self.depth.is_empty() { &default[..] } else { &self.depth } {
                let [n_prompt, n_gen, n_depth, n_seqs] = [n_prompt, n_gen, depth, n_seqs].map(|n| n as usize);
                tests.push(Test { n_prompt, n_gen, n_depth, n_seqs });
            }
        }
        tests
    }

    fn measure<'a>(&self, model: &'a Model, test: Test) -> Result<Row<'a>> {
        note!("timing {test}");
        let mut random = fastrand::Rng::with_seed(1);
        let mut draw =
            |count| (0..count).map(|_| random.u32(..model.info().vocab_size as u32)).collect::<Vec<_>>();
        let mut sessions: Vec<_> = (0..test.n_seqs).map(|_| model.session()).collect();
        if test.n_depth > 0 {
            sessions.iter_mut().try_for_each(|session| session.feed(&draw(test.n_depth)).map(drop))?;
        }

        let mut rate = || -> Result<f64> {
            sessions.iter_mut().for_each(|session| session.truncate(test.n_depth));
            let tokens = draw(test.n_prompt + test.n_gen * test.n_seqs);
            let start = Instant::now();
            if test.n_prompt > 0 {
                sessions[0].feed(&tokens)?;
            } else {
                for step in tokens.chunks(test.n_seqs) {
                    Session::feed_each(&mut sessions, step)?;
                }
            }
            Ok(tokens.len() as f64 / start.elapsed().as_secs_f64())
        };
        let _warm_up = rate()?;
        let samples_ts = (0..self.repetitions).map(|_| rate()).collect::<Result<Vec<_>>>()?;

        let mut sorted = samples_ts.clone();
        sorted.sort_by(f64::total_cmp);
        let count = sorted.len();
        let avg_ts = sorted.iter().sum::<f64>() / count as f64;
        let squares: f64 = sorted.iter().map(|rate| (rate - avg_ts).powi(2)).sum();
        Ok(Row {
            model: &model.info().name,
            device: &model.device().description,
            test,
            median_ts: sorted[(count - 1) / 2].midpoint(sorted[count / 2]),
            avg_ts,
            stddev_ts: (squares / (count - 1).max(1) as f64).sqrt(),
            samples_ts,
        })
    }
}

impl fmt::Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.n_prompt {
            0 => write!(f, "tg{}", self.n_gen)?,
            n_prompt => write!(f, "pp{n_prompt}")?,
        }
        if self.n_seqs > 1 {
            write!(f, " x{}", self.n_seqs)?;
        }
        if self.n_depth > 0 {
            write!(f, " @ d{}", self.n_depth)?;
        }
        Ok(())
    }
}

fn markdown(rows: &[Row<'_>]) -> Result<String> {
    let cell = |text: &str| text.escape_debug().to_string().replace('|', "\\|").replace('<', "&lt;");
    let mut out =
        String::from("| Model | Device | Test | Median tok/s | Mean tok/s |\n|---|---|---|--:|--:|\n");
    for Row { model, device, test, median_ts, avg_ts, stddev_ts, .. } in rows {
        let (model, device) = (cell(model), cell(device));
        writeln!(out, "| {model} | {device} | {test} | {median_ts:.1} | {avg_ts:.1} ± {stddev_ts:.1} |")?;
    }
    Ok(out)
}

fn csv(rows: &[Row<'_>]) -> Result<String> {
    // A model's name comes from its file, and a spreadsheet would run one that starts like a formula.
    let cell = |text: &str| {
        let guard = if text.starts_with(['=', '+', '-', '@', '\t', '\r']) { "'" } else { "" };
        format!("\"{guard}{}\"", text.replace('"', "\"\""))
    };
    let mut out = String::from("model,device,n_prompt,n_gen,n_depth,n_seqs,median_ts,avg_ts,stddev_ts\n");
    for Row { model, device, test, median_ts, avg_ts, stddev_ts, .. } in rows {
        let Test { n_prompt, n_gen, n_depth, n_seqs } = test;
        write!(out, "{},{},{n_prompt},{n_gen},{n_depth},{n_seqs},", cell(model), cell(device))?;
        writeln!(out, "{median_ts:.3},{avg_ts:.3},{stddev_ts:.3}")?;
    }
    Ok(out)
}
