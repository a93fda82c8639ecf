use std::path::PathBuf;

use anyhow::{Context, Result};
use phobos_codegen::{Compiler, Tuner};
use phobos_ir::device::{self, Device, Memory};
use safetensors::tensor::TensorView;

use crate::options::{KernelCommand, KernelRun, With};
use crate::{files, tensors};

#[derive(clap::Args)]
pub struct Launch {
    #[command(flatten)]
    kernel: KernelRun,
    /// The safetensors file to write every tensor parameter to
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
}

impl Launch {
    pub fn run(self) -> Result<()> {
        files::check_output(&self.output, self.kernel.source.files()?.iter().chain([&self.kernel.input]))?;
        self.kernel.placement.dispatch(&self)
    }
}

impl KernelCommand for Launch {
    fn run_on(&self, device: &impl Device) -> Result<()> {
        let KernelRun { source, input, grid, .. } = &self.kernel;
        let (compiler, request, stream) = (Compiler::new(), source.request(), device.stream()?);
        let tuner = Tuner::new(&compiler, device, &request).with(*grid, Tuner::grid);
        let (arguments, tensors) = tensors::upload(input, &tuner.contract()?, device, &stream)?;
        let tuned =
            tuner.recall(&arguments)?.inspect(|winner| note!("as tuned: {winner}")).unwrap_or_default();

        let function = device.load(&compiler.compile_for(&tuned.apply(&request), device.info())?)?;
        let launch =
            device::Launch::new(&function, &arguments, *grid).with_context(|| input.display().to_string())?;
        device.launch(&stream, &launch)?;
        let finished = device.synchronize(&stream);
        crate::terminal::print(device.take_printed())?;
        finished?;

        let mut contents = vec![Vec::new(); tensors.len()];
        let mut outputs = Vec::new();
        for (tensor, bytes) in tensors.iter().zip(&mut contents) {
            bytes.resize(tensor.memory.region().bytes(), 0);
            device.read(&stream, bytes, tensor.memory.region())?;
            outputs.push((tensor.name.as_str(), TensorView::new(tensor.dtype, tensor.shape.clone(), bytes)?));
        }
        files::write_tensors(&self.output, outputs)
    }
}
