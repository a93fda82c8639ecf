use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use phobos_codegen::{Compiler, Error, Outcome, Tuner};
use phobos_ir::device::{Device, DeviceError};

use crate::files;
use crate::options::{
    self, KernelCommand, KernelSource, MODEL_HELP, Placement, Sizing, Store, With, parse_grid,
};
use crate::tensors::{self, Tensor};
use crate::terminal::{Progress, print};

#[derive(clap::Args)]
#[command(mut_arg("file", |file| file.required(false).required_unless_present("model")))]
pub struct Tune {
    #[command(flatten)]
    source: Option<KernelSource>,
    /// A safetensors file with a tensor named for each parameter; a scalar has one element
    #[arg(long, value_name = "IN", required_unless_present = "model")]
    input: Option<PathBuf>,
    /// Blocks along each axis [default: the grid that the kernel states]
    #[arg(long, value_name = "X[,Y[,Z]]", value_parser = parse_grid)]
    grid: Option<[u32; 3]>,
    /// A safetensors file with what tensors must hold after a run [default: the first configuration's results]
    #[arg(long, value_name = "OUT")]
    expect: Option<PathBuf>,
    /// How far a float may be off, as a share of its size plus that of a typical one [default: 0.01]
    #[arg(long, value_name = "SHARE", value_parser = parse_share)]
    tolerance: Option<f64>,
    #[arg(short, long, help = MODEL_HELP, conflicts_with_all = ["KernelSource", "input", "grid", "expect", "tolerance"])]
    model: Option<PathBuf>,
    #[command(flatten)]
    store: Store,
    #[command(flatten)]
    sizing: Sizing,
    #[command(flatten)]
    placement: Placement,
}

impl Tune {
    pub fn run(self) -> Result<()> {
        match &self.model {
            Some(model) => self.tune_model(model)?,
            None => self.placement.dispatch(&self)?,
        }
        if Compiler::new().cache_folder().is_none() {
            note!("caching is off, so the winner is not remembered");
        }
        Ok(())
    }

    fn tune_model(&self, model: &Path) -> Result<()> {
        let options = self.sizing.options().device(self.placement.device()?);
        let tuning = options::with_progress(options, |options| {
            phobos_nn::tune(self.store.locate(model)?, options).map_err(Into::into)
        })?;
        tuning.remember()?;
        let timed = |time: Duration, wins| {
            format!("{:>10.1} us{}", time.as_secs_f64() * 1e6, if wins { "  winner" } else { "" })
        };
        for trial in tuning.trials() {
            let (rows, wins) = (trial.rows, trial.persistent_wins());
            let persistent = match &trial.persistent {
                Ok(time) => timed(*time, wins),
                Err(why) => format!("ruled out: {}", first_line(why)),
            };
            print(format!(
                "rows={rows} graph       {}\nrows={rows} persistent  {persistent}\n",
                timed(trial.graph, !wins)
            ))?;
        }
        Ok(())
    }
}

impl KernelCommand for Tune {
    fn run_on(&self, device: &impl Device) -> Result<()> {
        let Tune { source: Some(source), input: Some(input), grid, .. } = self else {
            bail!("give a kernel's file and --input, or --model");
        };
        let (compiler, request, stream) = (Compiler::new(), source.request(), device.stream()?);
        let tuner = Tuner::new(&compiler, device, &request)
            .with(*grid, Tuner::grid)
            .with(self.tolerance, Tuner::tolerance);
        let (arguments, tensors) = tensors::upload(input, &tuner.contract()?, device, &stream)?;
        let expected = self.expect.as_deref().map(|path| read_expected(path, &tensors)).transpose()?;
        let tuner = expected.iter().flatten().fold(tuner, |tuner, (name, bytes)| tuner.expect(name, bytes));
        let tuning =
            tuner.tune(&stream, &arguments, Progress::counting("tuning")).map_err(|error| match error {
                Error::Device(DeviceError::Contract(_)) => {
                    anyhow::Error::from(error).context(input.display().to_string())
                }
                error => error.into(),
            })?;

        let width = tuning.trials.iter().map(|(each, _)| each.to_string().len()).max().unwrap_or(0);
        for (configuration, outcome) in &tuning.trials {
            let place = if *configuration == tuning.winner { "winner" } else { "finalist" };
            let verdict = match outcome {
                Outcome::Finalist(time) => format!("{:>10.1} us  {place}", time.as_secs_f64() * 1e6),
                Outcome::Slower(time) => format!("{:>10.1} us", time.as_secs_f64() * 1e6),
                Outcome::Wrong(how) => format!("wrong: {}", first_line(how)),
                Outcome::Unfit(why) => format!("does not fit: {}", first_line(why)),
                other => format!("{other:?}"),
            };
            print(format!("{configuration:<width$}  {verdict}\n"))?;
        }
        Ok(())
    }
}

fn first_line(text: &str) -> &str {
    text.lines().next().unwrap_or_default()
}

/// The contents of those of the kernel's tensors that the file has.
fn read_expected<'a, D: Device>(path: &Path, tensors: &'a [Tensor<D>]) -> Result<Vec<(&'a str, Vec<u8>)>> {
    files::read_tensors(path, |file| {
        let mut expected = Vec::new();
        for Tensor { name, dtype, shape, .. } in tensors {
            let Ok(view) = file.tensor(name) else { continue };
            ensure!(
                (view.dtype(), view.shape()) == (*dtype, shape),
                "`{name}` is {} {:?}, and the input's is {dtype} {shape:?}",
                view.dtype(),
                view.shape()
            );
            expected.push((name.as_str(), view.data().to_vec()));
        }
        ensure!(!expected.is_empty(), "it has none of the kernel's tensors");
        Ok(expected)
    })
}

fn parse_share(text: &str) -> Result<f64> {
    let share: f64 = text.parse()?;
    ensure!(share.is_finite() && share >= 0.0, "it must be 0 or more");
    Ok(share)
}
