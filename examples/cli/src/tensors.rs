//! A kernel's arguments, bound by name from a safetensors file.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use phobos_ir::device::{Device, Memory};
use phobos_ir::{Argument, Contract, Parameter, ParameterKind};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::files;

/// A tensor parameter on the device.
pub struct Tensor<D: Device> {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub memory: D::Memory,
}

/// An argument for each parameter, and the tensors that they point to.
pub fn upload<D: Device>(
    path: &Path,
    contract: &Contract,
    device: &D,
    stream: &D::Stream,
) -> Result<(Vec<Argument>, Vec<Tensor<D>>)> {
    files::read_tensors(path, |file| {
        let (mut arguments, mut tensors) = (Vec::new(), Vec::new());
        for parameter in &contract.parameters {
            let view = find(file, parameter)?;
            if parameter.kind == ParameterKind::Scalar {
                let bits = view.data().iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
                arguments.push(Argument::scalar(parameter.element, bits));
            } else {
                let memory = device.allocate(view.data().len())?;
                device.write(stream, memory.region(), view.data())?;
                arguments.push(Argument::tensor(memory.region(), parameter.element, view.shape()));
                let (name, dtype, shape) = (parameter.name.clone(), view.dtype(), view.shape().to_vec());
                tensors.push(Tensor { name, dtype, shape, memory });
            }
        }
        Ok((arguments, tensors))
    })
}

fn find<'a>(
    file: &SafeTensors<'a>,
    Parameter { name, element, kind, .. }: &Parameter,
) -> Result<TensorView<'a>> {
    let tensor =
        file.tensor(name).ok().with_context(|| format!("there is no tensor for the parameter `{name}`"))?;
    let (dtype, shape) = (tensor.dtype(), tensor.shape());
    // Safetensors and the language name every element type alike, but for letter case.
    ensure!(
        dtype.to_string().eq_ignore_ascii_case(element.name()),
        "`{name}` must be of {element}, not {dtype}"
    );
    let is_single = shape.iter().all(|&size| size == 1);
    ensure!(is_single || *kind != ParameterKind::Scalar, "`{name}` is a scalar, but has the shape {shape:?}");
    Ok(tensor)
}
