use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use phobos_codegen::Compiler;
use phobos_cuda::Cuda;
use phobos_ir::device::{self, Device, Memory};
use phobos_ir::sim::Simulator;
use phobos_ir::{Argument, Chip, Parameter, ParameterKind, Scalar};
use phobos_nn::Device as Choice;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::files;
use crate::options::{KernelSource, Placement};

#[derive(clap::Args)]
pub struct Launch {
    #[command(flatten)]
    source: KernelSource,
    /// A safetensors file with a tensor named for each parameter; a scalar has one element
    #[arg(long, value_name = "IN")]
    input: PathBuf,
    /// The safetensors file to write every tensor parameter to
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// Blocks along each axis [default: the grid that the kernel states]
    #[arg(long, value_name = "X[,Y[,Z]]", value_parser = parse_grid)]
    grid: Option<[u32; 3]>,
    #[command(flatten)]
    placement: Placement,
}

/// A parameter's value on the host.
struct Input {
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Launch {
    pub fn run(self) -> Result<()> {
        match self.placement.device()? {
            Choice::Cuda(index) => self.run_on(&Cuda::new(index)?),
            Choice::Simulator { chip } => self.run_on(&Simulator::new(chip.parse()?)),
            Choice::Auto => match Cuda::new(0) {
                Ok(card) => self.run_on(&card),
                Err(reason) => {
                    note!("running in the simulator: {reason}");
                    self.run_on(&Simulator::new(Chip::SM_90))
                }
            },
            // The simulator is how a CPU runs a kernel.
            Choice::Cpu => self.run_on(&Simulator::new(Chip::SM_90)),
            other => bail!("kernels cannot run on {other}"),
        }
    }

    fn run_on(&self, device: &impl Device) -> Result<()> {
        let code = Compiler::new().compile_for(&self.source.request(), device.info())?;
        let parameters = &code.contract().parameters;
        let inputs: Vec<_> = files::read_tensors(&self.input, |file| {
            parameters.iter().map(|each| read_input(file, each)).collect()
        })?;

        let stream = device.stream()?;
        let (mut arguments, mut tensors) = (Vec::new(), Vec::new());
        for (parameter, input) in parameters.iter().zip(inputs) {
            if parameter.kind == ParameterKind::Scalar {
                let bits = input.bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
                arguments.push(Argument::scalar(parameter.element, bits));
            } else {
                let memory = device.allocate(input.bytes.len())?;
                device.write(&stream, memory.region(), &input.bytes)?;
                arguments.push(Argument::tensor(memory.region(), parameter.element, &input.shape));
                tensors.push((parameter.name.as_str(), memory, input));
            }
        }
        let launch = device::Launch::new(&device.load(&code)?, &arguments, self.grid)
            .with_context(|| self.input.display().to_string())?;
        device.launch(&stream, &launch)?;
        device.synchronize(&stream)?;

        let mut outputs = Vec::new();
        for (name, memory, Input { dtype, shape, bytes }) in &mut tensors {
            device.read(&stream, bytes, memory.region())?;
            outputs.push((*name, TensorView::new(*dtype, shape.clone(), bytes)?));
        }
        files::write_tensors(&self.output, outputs)
    }
}

fn read_input(file: &SafeTensors<'_>, Parameter { name, element, kind, .. }: &Parameter) -> Result<Input> {
    let tensor =
        file.tensor(name).ok().with_context(|| format!("there is no tensor for the parameter `{name}`"))?;
    let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
    ensure!(is_same_type(dtype, *element), "`{name}` must be of {element}, not {dtype}");
    let is_single = shape.iter().all(|&size| size == 1);
    ensure!(is_single || *kind != ParameterKind::Scalar, "`{name}` is a scalar, but has the shape {shape:?}");
    Ok(Input { dtype, shape, bytes: tensor.data().to_vec() })
}

/// Safetensors and the language name every element type alike, but for letter case.
fn is_same_type(dtype: Dtype, element: Scalar) -> bool {
    dtype.to_string().eq_ignore_ascii_case(element.name())
}

fn parse_grid(text: &str) -> Result<[u32; 3]> {
    let mut grid = [1; 3];
    for (axis, size) in text.split(',').enumerate() {
        *grid.get_mut(axis).context("a grid has at most three sizes")? = size.trim().parse()?;
    }
    Ok(grid)
}
