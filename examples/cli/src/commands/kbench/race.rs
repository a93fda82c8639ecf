//! One row on a device: its tensors, the check of an output, and the timing.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use half::f16;
use half::slice::HalfFloatSliceExt;
use phobos_codegen::Compiler;
use phobos_ir::device::{Device, Launch, Memory, Region};
use phobos_ir::{Argument, Contract, Dim, ParameterKind, Request, Scalar};

use super::cublas::Cublas;
use super::peaks::Limit;
use super::rows::{GAIN, Row, Work};

/// Short kernels are repeated for about this long between two marks, which then cost next to nothing.
const SAMPLE: Duration = Duration::from_millis(1);

/// Queues one run of a contender.
type Contender<'a> = &'a dyn Fn() -> Result<()>;

pub struct Race<'a, D: Device> {
    device: &'a D,
    stream: &'a D::Stream,
    row: &'a Row,
    cublas: Option<&'a Cublas<'a>>,
    inputs: Vec<D::Memory>,
    output: D::Memory,
    /// For f32 data on tensor cores: the launches that round the inputs for cuBLAS, with their results.
    copies: Vec<(Launch<D::Function>, D::Memory)>,
    samples: Vec<(usize, f32)>,
    /// The root mean square of the output.
    typical: f32,
    /// All of cuBLAS's output, or nothing.
    expected: Vec<f32>,
}

impl<'a, D: Device> Race<'a, D> {
    pub fn new(
        device: &'a D,
        stream: &'a D::Stream,
        row: &'a Row,
        cublas: Option<&'a Cublas<'a>>,
    ) -> Result<Self> {
        let (shapes, noise) = (row.shapes(), row.inputs());
        let allocate = |shape: &[usize], element: Scalar| {
            device.allocate(shape.iter().product::<usize>() * element.bytes() as usize)
        };
        let cublas = cublas.filter(|_| !matches!(row.work, Work::Read(_) | Work::Attention(_)));
        let (mut inputs, mut copies) = (Vec::new(), Vec::new());
        for (shape, noise) in shapes.iter().zip(&noise) {
            let (memory, period) = (allocate(shape, row.types.0)?, noise.bytes());
            for offset in (0..memory.region().bytes()).step_by(period.len()) {
                let part = memory.region().part(offset, period.len());
                device.write(stream, part, &period[..part.bytes()])?;
            }
            if cublas.is_some() && (row.limit, row.types.0) == (Limit::TensorCores, Scalar::F32) {
                let request = Request::text("narrow.ph", include_str!("narrow.ph"));
                let narrow = device.load(&Compiler::new().compile_for(&request, device.info())?)?;
                let (copy, flat) = (allocate(shape, Scalar::F16)?, [shape.iter().product()]);
                let arguments = [(&memory, Scalar::F32), (&copy, Scalar::F16)]
                    .map(|(memory, element)| Argument::tensor(memory.region(), element, &flat));
                copies.push((Launch::new(&narrow, &arguments, None)?, copy));
            }
            inputs.push(memory);
        }
        let output = allocate(&shapes[shapes.len() - 1], row.types.1)?;
        let samples = row.samples(&noise);
        let typical = (samples.iter().map(|(_, x)| x * x).sum::<f32>() / samples.len() as f32).sqrt();
        let mut race = Self {
            device,
            stream,
            row,
            cublas,
            inputs,
            output,
            copies,
            samples,
            typical,
            expected: Vec::new(),
        };
        if cublas.is_some() {
            race.expected = race.check(&|| race.run_cublas()).context("cuBLAS")?;
        }
        Ok(race)
    }

    /// The row's tensors go to the kernel's first tensors, in order. Any further one is zeroed workspace.
    pub fn bind(&self, contract: &Contract) -> Result<(Vec<Argument>, Vec<D::Memory>)> {
        let shapes = self.row.shapes();
        let inputs = self.inputs[..shapes.len() - 1].iter().map(|memory| (memory.region(), self.row.types.0));
        let mut given = inputs.chain([(self.output.region(), self.row.types.1)]).zip(&shapes);
        let scalar = if let Work::Saxpy(_) = self.row.work { GAIN } else { 1.0 };
        let (mut arguments, mut workspace) = (Vec::new(), Vec::new());
        let mut extents = vec![None; contract.extents.len()];
        for parameter in &contract.parameters {
            let ParameterKind::Tensor { dims, .. } = &parameter.kind else {
                arguments.push(scalar.into());
                continue;
            };
            if let Some(((region, element), shape)) = given.next() {
                for (dim, &size) in dims.iter().zip(shape) {
                    if let Dim::Extent(index) = *dim {
                        extents[index] = Some(size);
                    }
                }
                arguments.push(Argument::tensor(region, element, shape));
                continue;
            }
            let size = |dim: &Dim| match *dim {
                Dim::Fixed(size) => Some(size as usize),
                Dim::Extent(index) => extents[index],
                _ => None,
            };
            let shape: Vec<usize> = (dims.iter().map(size).collect::<Option<_>>()).with_context(|| {
                format!("the shape of `{}` does not follow from the other tensors", parameter.name)
            })?;
            let bytes =
                shape.iter().fold(parameter.element.bytes() as usize, |n, &size| n.saturating_mul(size));
            let memory = self.device.allocate(bytes)?;
            self.device.fill(self.stream, memory.region(), 0)?;
            arguments.push(Argument::tensor(memory.region(), parameter.element, &shape));
            workspace.push(memory);
        }
        Ok((arguments, workspace))
    }

    /// Checks a launch, and gives its median time and that of cuBLAS.
    pub fn measure(
        &self,
        launch: &Launch<D::Function>,
        rounds: usize,
    ) -> Result<(Duration, Option<Duration>)> {
        let ours = || {
            if let Work::SplitProduct(_) = self.row.work {
                self.device.fill(self.stream, self.output.region(), 0)?;
            }
            Ok(self.device.launch(self.stream, launch)?)
        };
        self.check(&ours)?;
        let theirs = || self.run_cublas();
        let contenders: &[Contender] = if self.cublas.is_some() { &[&ours, &theirs] } else { &[&ours] };
        let once = self.alternate(&[&ours], 1, 1)?[0];
        let repeats = (SAMPLE.div_duration_f64(once) as u32).clamp(1, 32);
        let medians = self.alternate(contenders, rounds, repeats)?;
        Ok((medians[0], medians.get(1).copied()))
    }

    /// Gives the output the contents that a run starts from.
    pub fn reset(&self) -> Result<()> {
        let output = self.output.region();
        Ok(match self.row.work {
            Work::Saxpy(_) => self.device.copy(self.stream, output, self.inputs[1].region()),
            Work::SplitProduct(_) => self.device.fill(self.stream, output, 0),
            // NaN in every float type, which shows what is left unwritten.
            _ => self.device.fill(self.stream, output, 0xFF),
        }?)
    }

    /// What cuBLAS leaves in the output, if it runs this row.
    pub fn cublas_output(&self) -> Result<Option<Vec<u8>>> {
        let Some(_) = self.cublas else { return Ok(None) };
        let mut bytes = vec![0; self.output.region().bytes()];
        self.reset()?;
        self.run_cublas()?;
        self.device.read(self.stream, &mut bytes, self.output.region())?;
        Ok(Some(bytes))
    }

    fn run_cublas(&self) -> Result<()> {
        let Some(cublas) = self.cublas else { return Ok(()) };
        let operand = |index: usize| -> Result<(Region, Scalar)> {
            let Some((narrow, copy)) = self.copies.get(index) else {
                return Ok((self.inputs[index].region(), self.row.types.0));
            };
            self.device.launch(self.stream, narrow)?;
            Ok((copy.region(), Scalar::F16))
        };
        match self.row.work {
            Work::Saxpy(_) => cublas.saxpy(GAIN, self.inputs[0].region(), self.output.region()),
            Work::Product(sizes) | Work::SplitProduct(sizes) => {
                cublas.gemm(sizes, [operand(0)?, operand(1)?, (self.output.region(), self.row.types.1)])
            }
            Work::Read(_) | Work::Attention(_) => Ok(()),
        }
    }

    /// Runs once, and returns the output if it is finite and agrees with the samples and with cuBLAS.
    fn check(&self, run: Contender) -> Result<Vec<f32>> {
        self.reset()?;
        run()?;
        let region = self.output.region();
        let mut values = vec![0f32; region.bytes() / self.row.types.1.bytes() as usize];
        if self.row.types.1 == Scalar::F16 {
            let mut halves: Vec<f16> = bytemuck::zeroed_vec(values.len());
            self.device.read(self.stream, bytemuck::cast_slice_mut(&mut halves), region)?;
            halves.convert_to_f32_slice(&mut values);
        } else {
            self.device.read(self.stream, bytemuck::cast_slice_mut(&mut values), region)?;
        }
        if let Some(at) = values.iter().position(|value| !value.is_finite()) {
            bail!("wrong values: element {at} is {}, or was never written", values[at]);
        }
        let tolerance = self.row.tolerance();
        for (at, right) in self.samples.iter().copied().chain(self.expected.iter().copied().enumerate()) {
            let is_close = (values[at] - right).abs() <= tolerance * (self.typical + right.abs());
            ensure!(is_close, "wrong values: element {at} is {}, not {right}", values[at]);
        }
        Ok(values)
    }

    /// The median time of each contender. All the work is queued before any is waited for.
    fn alternate(&self, contenders: &[Contender], rounds: usize, repeats: u32) -> Result<Vec<Duration>> {
        // This run keeps the device busy while the host gets ahead of it.
        contenders[0]()?;
        let mut marks = vec![self.device.mark(self.stream)?];
        for run in contenders.iter().cycle().take(rounds * contenders.len()) {
            (0..repeats).try_for_each(|_| run())?;
            marks.push(self.device.mark(self.stream)?);
        }
        self.device.synchronize(self.stream)?;
        let mut times = vec![Vec::new(); contenders.len()];
        for (index, pair) in marks.windows(2).enumerate() {
            times[index % contenders.len()].push(self.device.elapsed(&pair[0], &pair[1])? / repeats);
        }
        Ok(times.iter_mut().map(|times| *times.select_nth_unstable(rounds / 2).1).collect())
    }
}
