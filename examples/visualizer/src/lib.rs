//! The compiler's and the simulator's traces of a kernel, for each chip, in one page. `phobos visualize` makes a
//! [`Visualizer`] from its flags, and writes the [`Page`] that it renders.

#![warn(missing_docs)]

mod inputs;
mod page;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use phobos_codegen::{Compiler, Emit};
use phobos_ir::device::{Device, Function as _, Launch};
use phobos_ir::sim::{Function, Memory, Simulator, Stream};
use phobos_ir::{Argument, Chip, Contract, Request};
use serde_json::{Value as Json, json};

pub use self::inputs::MadeUp;
use self::inputs::Sizes;

/// A traced step is slow, so a runaway loop is stopped sooner than by default.
const STEP_LIMIT: u64 = 1 << 26;

/// Gives an argument for each of a kernel's parameters, and the memory that they point to.
pub type Upload<'a> = dyn Fn(&Contract, &Simulator, &Stream) -> Result<(Vec<Argument>, Vec<Memory>)> + 'a;

/// Where a kernel's arguments come from.
#[derive(Clone, Copy)]
pub enum Inputs<'a> {
    /// They are made up.
    MadeUp(&'a MadeUp),
    /// From a file, with what reads it for each chip.
    File(&'a Path, &'a Upload<'a>),
}

/// A page, with what its maker should be told of it.
#[non_exhaustive]
pub struct Page {
    /// One file, which needs no other.
    pub html: String,
    /// The chips on which the kernel does not compile or launch, with the causes.
    pub failures: Vec<(Chip, String)>,
    /// The chips on which its run ends in a fault, with the messages.
    pub faults: Vec<(Chip, String)>,
    /// Whether a run is so large that the page has only a sample of it.
    pub is_sampled: bool,
}

/// A kernel, compiled for several chips.
pub struct Visualizer {
    targets: Vec<(Chip, Result<Target>)>,
    contract: Contract,
}

impl Visualizer {
    /// Fails only if the kernel compiles for none of `chips`. The page opens on the last.
    pub fn new(request: Request, chips: &[Chip]) -> Result<Self> {
        let (request, mut targets) = (request.line_info(true), Vec::<(Chip, Result<Target>)>::new());
        for &chip in chips {
            if targets.iter().all(|(known, _)| *known != chip) {
                targets.push((chip, Target::new(&request, chip)));
            }
        }
        match functions(&targets).last().map(|function| function.contract().clone()) {
            Some(contract) => Ok(Self { targets, contract }),
            None => Err(targets.pop().and_then(|(_, target)| target.err()).context("no chip is named")?),
        }
    }

    /// The kernel's contract on the last chip that it compiles for.
    pub fn contract(&self) -> &Contract {
        &self.contract
    }

    /// Runs the kernel on each chip, with `grid` or else the grid that it states. Fails only if it runs on none.
    pub fn render(self, inputs: Inputs<'_>, grid: Option<[u32; 3]>) -> Result<Page> {
        let Self { targets, contract } = self;
        let (sizes, heading) = match inputs {
            Inputs::MadeUp(made_up) => {
                let sizes = made_up.choose_sizes(&functions(&targets))?;
                let heading = made_up.describe(&contract, &sizes);
                (sizes, heading)
            }
            Inputs::File(path, _) => (Sizes::new(), format!("inputs from {}", path.display())),
        };

        let (mut views, mut failures, mut faults) = (Vec::new(), Vec::new(), Vec::new());
        for (chip, target) in targets {
            let view = target.and_then(|target| {
                let run = target.trace(inputs, &sizes, grid)?;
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
            ensure!(failures.len() < views.len(), "{cause}");
        }
        let is_sampled = views.iter().any(|(_, view)| view["run"]["sampled"] == true);
        Ok(Page { html: page::render(&contract.name, &heading, &views)?, failures, faults, is_sampled })
    }
}

fn functions(targets: &[(Chip, Result<Target>)]) -> Vec<&Function> {
    targets.iter().flat_map(|(_, target)| target).map(|target| &target.function).collect()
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

    fn trace(&self, inputs: Inputs<'_>, sizes: &Sizes, grid: Option<[u32; 3]>) -> Result<Json> {
        let Self { device, function, .. } = self;
        let stream = device.stream()?;
        let (arguments, _memory) = match inputs {
            Inputs::File(_, upload) => upload(function.contract(), device, &stream)?,
            Inputs::MadeUp(made_up) => made_up.upload(function.contract(), sizes, device, &stream)?,
        };
        let launch = Launch::new(function, &arguments, grid).with_context(|| match inputs {
            Inputs::File(path, _) => path.display().to_string(),
            Inputs::MadeUp(_) => "--size and --grid choose the launch".into(),
        })?;
        Ok(serde_json::to_value(device.trace(&stream, &launch)?)?)
    }
}
