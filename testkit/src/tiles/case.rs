//! A kernel with its inputs and the outputs that plain Rust gives. It runs on any device.

use half::{bf16, f16};
use phobos_ir::device::{Code, Device, DeviceError, Launch, Memory};
use phobos_ir::{Argument, Request, Scalar};

/// A tensor's values, which are exact in its element type.
#[derive(Clone)]
pub struct Tensor {
    pub element: Scalar,
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

impl Tensor {
    /// Seeded whole numbers from -8 to 8, or eighths for floats, so that sums of products are exact.
    pub fn random(element: Scalar, shape: &[usize], seed: u64) -> Tensor {
        let unit = if element.is_float() { 0.125 } else { 1.0 };
        let mut state = seed;
        let next = || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (((state >> 33) % 17) as f64 - 8.0) * unit
        };
        let values = std::iter::repeat_with(next).take(shape.iter().product()).collect();
        Tensor { element, shape: shape.to_vec(), values }
    }

    pub fn matrix(element: Scalar, rows: usize, columns: usize, at: impl Fn(usize, usize) -> f64) -> Tensor {
        let values = (0..rows * columns).map(|index| at(index / columns, index % columns)).collect();
        Tensor { element, shape: vec![rows, columns], values }
    }

    pub fn reshaped(self, shape: &[usize]) -> Tensor {
        Tensor { shape: shape.to_vec(), ..self }
    }

    /// With all the axes but the last taken as rows.
    pub fn row(&self, row: usize) -> &[f64] {
        let columns = self.shape[self.shape.len() - 1];
        &self.values[row * columns..][..columns]
    }

    pub fn at(&self, row: usize, column: usize) -> f64 {
        self.row(row)[column]
    }

    fn bytes(&self) -> Vec<u8> {
        let bits = |value: f64| match self.element {
            Scalar::F16 => f16::from_f64(value).to_bits().into(),
            Scalar::BF16 => bf16::from_f64(value).to_bits().into(),
            Scalar::F32 => (value as f32).to_bits().into(),
            Scalar::F64 => value.to_bits(),
            _ => value as i64 as u64,
        };
        let size = self.element.bytes() as usize;
        self.values.iter().flat_map(|&value| bits(value).to_le_bytes().into_iter().take(size)).collect()
    }

    fn decode(&self, bytes: &[u8]) -> Vec<f64> {
        let value = |bytes: &[u8]| {
            let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
            let unused = 64 - 8 * bytes.len();
            match self.element {
                Scalar::F16 => f16::from_bits(bits as u16).to_f64(),
                Scalar::BF16 => bf16::from_bits(bits as u16).to_f64(),
                Scalar::F32 => f32::from_bits(bits as u32).into(),
                Scalar::F64 => f64::from_bits(bits),
                _ => ((bits << unused) as i64 >> unused) as f64,
            }
        };
        bytes.chunks(self.element.bytes() as usize).map(value).collect()
    }
}

#[derive(Clone)]
enum Parameter {
    Scalar(Argument),
    /// Before the launch, and after it.
    Tensor(Tensor, Tensor),
}

#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub request: Request,
    parameters: Vec<Parameter>,
    grid: Option<[u32; 3]>,
    tolerance: f64,
}

impl Case {
    pub fn new(name: &str, source: &str) -> Case {
        let request = Request::text(&format!("{name}.ph"), source);
        Case { name: name.to_owned(), request, parameters: Vec::new(), grid: None, tolerance: 0.0 }
    }

    pub fn set(mut self, name: &str, value: impl ToString) -> Case {
        self.name += &format!(" {name}={}", value.to_string());
        Case { request: self.request.set(name, value), ..self }
    }

    pub fn scalar(mut self, value: impl Into<Argument>) -> Case {
        self.parameters.push(Parameter::Scalar(value.into()));
        self
    }

    pub fn input(self, tensor: &Tensor) -> Case {
        self.updated(tensor, tensor.clone())
    }

    pub fn output(self, expected: Tensor) -> Case {
        self.updated(&Tensor { values: vec![99.0; expected.values.len()], ..expected.clone() }, expected)
    }

    pub fn updated(mut self, before: &Tensor, after: Tensor) -> Case {
        self.parameters.push(Parameter::Tensor(before.clone(), after));
        self
    }

    pub fn grid(self, x: usize, y: usize) -> Case {
        Case { grid: Some([x as u32, y as u32, 1]), ..self }
    }

    /// The absolute error that is allowed. Without it, results must be the nearest value of their type.
    pub fn within(self, tolerance: f64) -> Case {
        Case { tolerance, ..self }
    }

    pub fn check<D: Device>(&self, device: &D, code: &Code) {
        let ran = self.run(device, code);
        ran.unwrap_or_else(|fault| panic!("{} for {}: {fault}", self.name, code.contract().chip));
    }

    /// Gives the kernel's fault, if it has one, and panics on a wrong value.
    pub fn run<D: Device>(&self, device: &D, code: &Code) -> Result<(), DeviceError> {
        let name = format!("{} for {}", self.name, code.contract().chip);
        let stream = device.stream().unwrap();
        let (mut arguments, mut tensors) = (Vec::new(), Vec::new());
        for parameter in &self.parameters {
            match parameter {
                Parameter::Scalar(argument) => arguments.push(argument.clone()),
                Parameter::Tensor(before, after) => {
                    let bytes = before.bytes();
                    let memory = device.allocate(bytes.len().max(1)).unwrap();
                    device.write(&stream, memory.region(), &bytes).unwrap();
                    arguments.push(Argument::tensor(memory.region(), before.element, &before.shape));
                    tensors.push((memory, after));
                }
            }
        }
        let launch = Launch::new(&device.load(code).unwrap(), &arguments, self.grid).unwrap();
        device.launch(&stream, &launch).and_then(|()| device.synchronize(&stream))?;
        for (position, (memory, after)) in tensors.into_iter().enumerate() {
            let mut bytes = after.bytes();
            let expected = after.decode(&bytes);
            device.read(&stream, &mut bytes, memory.region()).unwrap();
            for (index, (got, expected)) in after.decode(&bytes).into_iter().zip(expected).enumerate() {
                assert!(
                    (got - expected).abs() <= self.tolerance,
                    "{name}: element {index} of tensor {position}, of {:?}, is {got} and not {expected}",
                    after.shape
                );
            }
        }
        Ok(())
    }
}
