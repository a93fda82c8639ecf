//! Watches one launch, and tells what each of its blocks did, step by step.
//!
//! The kernel is flattened anew with `probes` between its instructions, so other launches never meet one. The warps
//! of a block run in `lockstep`, and the `recorder` gathers the turns that they take on one source line into a
//! `moment`, with the `footprint` that they leave in each memory. Each block has a `log` of moments, which
//! keeps within a budget by folding many into one.

mod footprint;
mod lockstep;
mod log;
mod memories;
mod moment;
mod probes;
mod recorder;

use std::sync::Arc;

use serde::Serialize;

pub(super) use self::probes::Probes;
pub(super) use self::recorder::Recorder;
use super::program::Program;
use super::queue::lock;
use super::{Function, Simulator, Stream, has_blocks};
use crate::device::{Device, DeviceError, Launch, Result};

/// Of what the kernel prints, a trace keeps this many lines.
const PRINTED_LINES: usize = 256;

#[derive(Serialize)]
struct Trace {
    version: u32,
    grid: [u32; 3],
    threads: u32,
    shared_bytes: u32,
    memories: Vec<memories::Memory>,
    variables: Vec<probes::Shown>,
    /// In order of starting, but for the block at fault, which is last.
    blocks: Vec<log::Record>,
    /// Whether any block, step or byte is not told exactly.
    sampled: bool,
    fault: Option<recorder::Fault>,
    printed: Vec<String>,
}

impl Simulator {
    /// Waits for `stream`, runs `launch`, and returns what its blocks did, as `phobos visualize` shows it. The
    /// form of the result may change, and its `version` then does.
    ///
    /// A kernel at fault gives a trace that ends with the fault, and no error. Variables are named only if the
    /// kernel was compiled with [`Request::line_info`](crate::Request::line_info).
    pub fn trace(&self, stream: &Stream, launch: &Launch<Function>) -> Result<impl Serialize + use<>> {
        self.synchronize(stream)?;
        let kernel = &launch.function().program.kernel;
        let mut probes = Probes::new(kernel);
        let program = Program::new(kernel, Some(&mut probes))
            .map_err(|error| DeviceError::Failed(kernel.sources.render(&error).to_string()))?;
        let printed = program.printed.clone();
        let launch = launch.with_function(Function { program: Arc::new(program), ..*launch.function() });

        let (memories, numbers) = memories::list(&launch);
        let mut recorder = Recorder::new(&launch, probes, numbers);
        let mut machine = self.machine();
        machine.run_until(|| false);
        let launches = if has_blocks(&launch) { std::slice::from_ref(&launch) } else { &[] };
        if let Err(error) = machine.run(launches, Some(&mut recorder)) {
            // With no fault, the launch was refused.
            recorder.fault.as_mut().ok_or_else(|| error.clone())?.message = error.to_string();
        }
        let (blocks, sampled) = recorder.take_records();
        let printed = lock(&printed).lines().take(PRINTED_LINES).map(str::to_owned).collect();
        Ok(Trace {
            version: crate::trace::VERSION,
            grid: launch.grid(),
            threads: kernel.contract.threads,
            shared_bytes: kernel.contract.shared_bytes,
            memories,
            variables: recorder.probes.variables,
            blocks,
            sampled,
            fault: recorder.fault,
            printed,
        })
    }
}
