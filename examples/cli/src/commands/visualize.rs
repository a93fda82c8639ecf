//! The flags of `phobos visualize`, and the files that it reads and writes for `phobos-visualizer`.

use std::path::PathBuf;

use anyhow::Result;
use bytesize::ByteSize;
use phobos_ir::sim::{Simulator, Stream};
use phobos_ir::{Chip, Contract};
use phobos_visualizer::{Inputs, MadeUp, Visualizer};

use crate::options::{KernelSource, parse_grid, parse_setting};
use crate::{files, tensors};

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
    /// The size of one of the tensors' dimensions; repeatable [default: enough for two blocks, or 256]
    #[arg(long, value_name = "DIM=N", value_parser = parse_setting)]
    size: Vec<(String, String)>,
    /// The value of a scalar parameter, or of every element of a tensor; repeatable [default: 1, and random]
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_setting)]
    arg: Vec<(String, String)>,
    /// Blocks along each axis [default: the grid that the kernel states, or else one block]
    #[arg(long, value_name = "X[,Y[,Z]]", value_parser = parse_grid)]
    grid: Option<[u32; 3]>,
    /// The page to write [default: the kernel's name, with .html]
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
}

impl Visualize {
    pub fn run(self) -> Result<()> {
        let visualizer = Visualizer::new(self.source.request(), &self.chip)?;
        let contract = visualizer.contract();
        let path = self.output.unwrap_or_else(|| format!("{}.html", contract.name).into());
        files::check_output(&path, self.source.files()?.iter().chain(&self.input))?;

        let states_grid = contract.grid.is_some() || contract.persistent;
        let grid = self.grid.or((!states_grid).then_some([1; 3]));
        if grid != self.grid {
            note!("`{}` states no @grid, so one block runs; --grid asks for more", contract.name);
        }
        let page = match &self.input {
            Some(input) => {
                let upload = |contract: &Contract, device: &Simulator, stream: &Stream| {
                    let (arguments, tensors) = tensors::upload(input, contract, device, stream)?;
                    Ok((arguments, Vec::from_iter(tensors.into_iter().map(|tensor| tensor.memory))))
                };
                visualizer.render(Inputs::File(input, &upload), grid)?
            }
            None => {
                visualizer.render(Inputs::MadeUp(&MadeUp { sizes: self.size, values: self.arg }), grid)?
            }
        };

        page.failures.iter().for_each(|(chip, cause)| note!("nothing runs on {chip}: {cause}"));
        if let Some((chip, message)) = page.faults.last() {
            note!("the page shows a fault on {chip}: {message}");
            if self.input.is_none() {
                note!("the inputs are made up; if the kernel needs others, give --arg, --size or --input");
            }
        }
        files::write(&path, page.html.as_bytes())?;
        let remark = if page.is_sampled { "; the run is large, so the page has a sample of it" } else { "" };
        note!("wrote {} ({}){remark}", path.display(), ByteSize(page.html.len() as u64).display().si());
        Ok(())
    }
}
