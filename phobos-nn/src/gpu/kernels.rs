//! The engine's `.ph` files, compiled and loaded for one model, and launches of them by parameter name.

use std::collections::HashMap;

use phobos_codegen::Compiler;
use phobos_gguf::Format;
use phobos_ir::device::{Device, Function, Launch, Region};
use phobos_ir::{Argument, Contract, Dim, ParameterKind, Request};

use crate::{Error, Progress, Result, Stage};

/// Each file under `kernels/`, by its path there. The build script lists them.
const SOURCES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/kernel_sources.rs"));

/// A kernel's file with its settings.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub file: &'static str,
    settings: Vec<(&'static str, String)>,
}

impl Variant {
    pub fn of(file: &'static str) -> Self {
        Self { file, settings: Vec::new() }
    }

    pub fn set(mut self, name: &'static str, value: impl ToString) -> Self {
        self.settings.push((name, value.to_string()));
        self
    }

    pub fn format(self, name: &'static str, format: Format) -> Self {
        self.set(name, format!("formats/{}.ph", format.name().to_ascii_lowercase()))
    }

    pub fn request(&self) -> Request {
        let request = Request::file(format!("{}.ph", self.file));
        let request = SOURCES.iter().fold(request, |request, (name, text)| request.with_file(name, text));
        self.settings.iter().fold(request, |request, (name, value)| request.set(name, value))
    }
}

pub(super) struct Kernels<D: Device> {
    functions: HashMap<Variant, D::Function>,
}

impl<D: Device> Kernels<D> {
    pub fn load(
        device: &D,
        variants: impl IntoIterator<Item = Variant>,
        progress: &dyn Fn(Progress),
    ) -> Result<Self> {
        let mut distinct = Vec::new();
        for variant in variants {
            if !distinct.contains(&variant) {
                distinct.push(variant);
            }
        }
        // A kernel counts half when it is compiled and half when the driver, which compiles it further, has it.
        let total = distinct.len();
        let report = |halves: usize| {
            progress(Progress {
                stage: Stage::CompilingKernels,
                done: halves as u64 / 2,
                total: total as u64,
            })
        };
        let requests: Vec<Request> = distinct.iter().map(Variant::request).collect();
        let codes = Compiler::new().compile_all(&requests, device.info(), |done, _| report(done)).map_err(
            |error| match error {
                phobos_codegen::Error::NotCached { .. } => Error::DeviceUnavailable(error.to_string()),
                _ => Error::KernelCompile(error.to_string()),
            },
        )?;

        let mut functions = HashMap::new();
        for (variant, code) in distinct.into_iter().zip(&codes) {
            functions.insert(variant, device.load(code)?);
            report(total + functions.len());
        }
        Ok(Self { functions })
    }

    pub fn get(&self, variant: &Variant) -> Result<&D::Function> {
        self.functions.get(variant).ok_or_else(|| Error::Internal(format!("{variant:?} was not loaded")))
    }
}

/// A launch's arguments by name. Those that the kernel does not have are ignored.
#[derive(Default)]
pub(super) struct Arguments {
    tensors: Vec<(&'static str, Region)>,
    scalars: Vec<(&'static str, Argument)>,
    extents: Vec<(&'static str, usize)>,
}

impl Arguments {
    /// The tensor has the shape that the kernel declares. One dimension may be left to the region's size.
    pub fn tensor(mut self, name: &'static str, region: Region) -> Self {
        self.tensors.push((name, region));
        self
    }

    pub fn scalar(mut self, name: &'static str, value: impl Into<Argument>) -> Self {
        self.scalars.push((name, value.into()));
        self
    }

    pub fn extent(mut self, name: &'static str, size: usize) -> Self {
        self.extents.push((name, size));
        self
    }

    /// A tensor that is not given has no memory, which the contract allows only if it has no elements.
    pub fn launch<F: Function>(&self, function: &F, grid: Option<[u32; 3]>) -> Result<Launch<F>> {
        let contract = function.contract();
        let arguments = contract.parameters.iter().map(|parameter| match &parameter.kind {
            ParameterKind::Tensor { dims, .. } => {
                let region = named(&self.tensors, &parameter.name).copied().unwrap_or_default();
                let shape = self.shape(contract, dims, region.bytes() / parameter.element.bytes() as usize);
                Ok(Argument::tensor(region, parameter.element, &shape))
            }
            _ => named(&self.scalars, &parameter.name).cloned().ok_or_else(|| {
                Error::Internal(format!("kernel `{}` was given no `{}`", contract.name, parameter.name))
            }),
        });
        Ok(Launch::new(function, &arguments.collect::<Result<Vec<_>>>()?, grid)?)
    }

    fn shape(&self, contract: &Contract, dims: &[Dim], elements: usize) -> Vec<usize> {
        let known = |dim: &Dim| match *dim {
            Dim::Fixed(size) => Some(size as usize),
            Dim::Extent(index) => named(&self.extents, &contract.extents[index].name).copied(),
            _ => None,
        };
        let rest = elements / dims.iter().filter_map(known).product::<usize>().max(1);
        dims.iter().map(|dim| known(dim).unwrap_or(rest)).collect()
    }
}

fn named<'a, T>(list: &'a [(&str, T)], name: &str) -> Option<&'a T> {
    list.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
}
