//! `phobos visualize`: the compiler's and the simulator's traces of a kernel, for each chip, in one page.

mod inputs;
mod page;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use phobos_codegen::{Compiler, Emit};
use phobos_ir::device::{Device, Function as _, Launch};
use phobos_ir::sim::{Function, Simulator};
use phobos_ir::{Chip, Request};
use serde_json::{Value as Json, json};

use self::inputs::{Inputs, Sizes};
use crate::options::{KernelSource, parse_grid};
use crate::{files, tensors};

/// A traced step is slow, so a runaway loop is stopped sooner than by default.
const STEP_LIMIT: u64 = 1 << 26;

#[derive(clap::Args)]
pub struct Visualize {
    #[command(flatten)]
    source: KernelSource,
    /// The chips to switch between; the page opens on the last
    #[arg(long, value_name = "CHIP,..", value_delimiter = ',', default_value = "sm_75,sm_86,sm_90")]
    chip: Vec<Chip>,
    /// A safetensors file with a tensor named for each parameter [default: made-up values]
    #[arg(long, value_name = "IN", conflicts_with_all = ["size", "arg"])]
    input: Option<PathBuf>,
    #[command(flatten)]
    made_up: Inputs,
    /// Blocks along each axis [default: the grid that the kernel states, or else one block]
    #[arg(long, value_name = "X[,Y[,Z]]", value_parser = parse_grid)]
    grid: Option<[u32; 3]>,
    /// The page to write [default: the kernel's name, with .html]
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
}

/// The kernel on one chip.
struct Target {
    device: Simulator,
    function: Function,
    /// The compiler's trace.
    stages: Json,
}

impl Target {
    fn new(request: &Request, chip: Chip) -> Result<Self> {
        let (compiler, device) = (Compiler::new(), Simulator::new(chip).step_limit(STEP_LIMIT));
        let function = device.load(&compiler.compile_for(request, device.info())?)?;
        let stages = serde_json::from_str(&compiler.emit(request, chip, Emit::Trace)?)?;
        Ok(Self { device, function, stages })
    }
}

impl Visualize {
    pub fn run(self) -> Result<()> {
        let request = self.source.request().line_info(true);
        let mut chips = Vec::new();
        self.chip.iter().for_each(|chip| chips.extend((!chips.contains(chip)).then_some(*chip)));
        let mut targets = Vec::from_iter(chips.iter().map(|&chip| Target::new(&request, chip)));
        let functions = Vec::from_iter(targets.iter().flatten().map(|target| &target.function));
        let Some(contract) = functions.last().map(|function| function.contract().clone()) else {
            return targets.pop().context("no chip is named")?.map(drop);
        };

        let path = self.output.clone().unwrap_or_else(|| format!("{}.html", contract.name).into());
        files::check_output(&path, self.source.files()?.iter().chain(&self.input))?;

        let states_grid = contract.grid.is_some() || contract.persistent;
        let grid = self.grid.or((!states_grid).then_some([1; 3]));
        if grid != self.grid {
            note!("`{}` states no @grid, so one block runs; --grid asks for more", contract.name);
        }
        let sizes = self.made_up.sizes(&functions)?;

        let (mut views, mut failures, mut faults) = (Vec::new(), Vec::new(), Vec::new());
        for (chip, target) in chips.iter().zip(targets) {
            let view = target.and_then(|target| {
                let run = self.trace(&target, &sizes, grid)?;
                faults.extend(run["fault"]["message"].as_str().map(|message| (chip, message.to_owned())));
                Ok(json!({"compiler": target.stages, "run": run}))
            });
            let view = view.unwrap_or_else(|error| {
                failures.push((chip, format!("{error:#}")));
                json!({"error": format!("{error:#}")})
            });
            views.push((chip.to_string(), view));
        }
        if let Some((_, cause)) = failures.last() {
            ensure!(failures.len() < chips.len(), "{cause}");
        }
        failures.iter().for_each(|(chip, cause)| note!("nothing runs on {chip}: {cause}"));
        if let Some((chip, message)) = faults.last() {
            note!("the page shows a fault on {chip}: {message}");
            if self.input.is_none() {
                note!("the inputs are made up; if the kernel needs others, give --arg, --size or --input");
            }
        }

        let inputs = match &self.input {
            Some(path) => format!("inputs from {}", path.display()),
            None => self.made_up.describe(&contract, &sizes),
        };
        let html = page::render(&contract.name, &inputs, &views)?;
        files::write(&path, html.as_bytes())?;
        let sampled = views.iter().any(|(_, view)| view["run"]["sampled"] == true);
        let remark = if sampled { "; the run is large, so the page has a sample of it" } else { "" };
        note!("wrote {} ({}){remark}", path.display(), ByteSize(html.len() as u64).display().si());
        Ok(())
    }

    fn trace(&self, target: &Target, sizes: &Sizes, grid: Option<[u32; 3]>) -> Result<Json> {
        let Target { device, function, .. } = target;
        let stream = device.stream()?;
        let (arguments, _memory) = match &self.input {
            Some(path) => {
                let (arguments, tensors) = tensors::upload(path, function.contract(), device, &stream)?;
                (arguments, Vec::from_iter(tensors.into_iter().map(|tensor| tensor.memory)))
            }
            None => self.made_up.upload(function.contract(), sizes, device, &stream)?,
        };
        let launch = Launch::new(function, &arguments, grid);
        let launch = match &self.input {
            Some(path) => launch.with_context(|| path.display().to_string())?,
            None => launch.context("--size and --grid choose the launch")?,
        };
        Ok(serde_json::to_value(device.trace(&stream, &launch)?)?)
    }
}
