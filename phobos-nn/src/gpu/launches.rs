//! Turns calls into launches, by the names of the kernels' parameters.

use phobos_ir::device::{Device, Function, Launch, Region};
use phobos_ir::{Argument, Contract, Dim, ParameterKind};

use super::calls::{Arguments, Call, Calls, Grid, SyncPoint};
use super::kernels::Kernels;
use super::memory::Resident;
use super::metadata::Metadata;
use crate::{Error, Result};

/// Launches in order, with the stage that each belongs to.
pub(super) struct Launches<F> {
    pub all: Vec<Launch<F>>,
    pub stages: Vec<&'static str>,
    pub sync_points: Vec<SyncPoint>,
    /// The word that an expired wait sets.
    pub failed: Region,
}

impl<F: Function> Launches<F> {
    pub fn new<D: Device<Function = F>>(
        calls: &Calls,
        kernels: &Kernels<D>,
        resident: &Resident<D>,
    ) -> Result<Self> {
        let launch = |call: &Call| {
            let function = kernels.get(&call.variant)?;
            let grid = match call.grid {
                Grid::Declared => None,
                Grid::Blocks([x, y]) => Some([x as u32, y as u32, 1]),
                Grid::Resident(most) => {
                    let held = calls.multiprocessors * function.resources().blocks_per_sm.max(1) as usize;
                    Some([most.min(held) as u32, 1, 1])
                }
            };
            let region = |name: &str| match named(&call.arguments.tensors, name) {
                Some(place) => resident.region(place, call.rows),
                None => {
                    Ok(Metadata::region(resident.metadata, calls.metadata.section(name).unwrap_or_default()))
                }
            };
            bind(function, &call.arguments, region, call.rows, grid)
        };
        Ok(Launches {
            all: calls.made.iter().map(launch).collect::<Result<_>>()?,
            stages: calls.made.iter().map(|call| call.stage).collect(),
            sync_points: calls.sync_points.clone(),
            failed: Metadata::region(resident.metadata, calls.metadata.failed.clone()),
        })
    }
}

impl Arguments<Region> {
    /// A launch outside any pass, on the kernel's own grid.
    pub fn launch<F: Function>(&self, function: &F) -> Result<Launch<F>> {
        self.launch_on(function, None)
    }

    pub fn launch_on<F: Function>(&self, function: &F, blocks: Option<usize>) -> Result<Launch<F>> {
        let region = |name: &str| Ok(named(&self.tensors, name).copied().unwrap_or_default());
        bind(function, self, region, 0, blocks.map(|blocks| [blocks as u32, 1, 1]))
    }
}

/// A tensor that is not given has no memory, which the contract allows only if it has no elements.
fn bind<F: Function, T>(
    function: &F,
    arguments: &Arguments<T>,
    region: impl Fn(&str) -> Result<Region>,
    rows: usize,
    grid: Option<[u32; 3]>,
) -> Result<Launch<F>> {
    let contract = function.contract();
    let extent = |name: &str| named(&arguments.extents, name).copied().or((name == "ROWS").then_some(rows));
    let bound = contract.parameters.iter().map(|parameter| match &parameter.kind {
        ParameterKind::Tensor { dims, .. } => {
            let region = region(&parameter.name)?;
            let shape = shape(contract, dims, extent, region.bytes() / parameter.element.bytes() as usize);
            Ok(Argument::tensor(region, parameter.element, &shape))
        }
        ParameterKind::Table { dims, .. } => Ok(Argument::table(
            region(&parameter.name)?,
            parameter.element,
            &shape(contract, dims, extent, 0),
        )),
        _ => named(&arguments.scalars, &parameter.name).cloned().ok_or_else(|| {
            Error::Internal(format!("kernel `{}` was given no `{}`", contract.name, parameter.name))
        }),
    });
    Ok(Launch::new(function, &bound.collect::<Result<Vec<_>>>()?, grid)?)
}

fn shape(
    contract: &Contract,
    dims: &[Dim],
    extent: impl Fn(&str) -> Option<usize>,
    elements: usize,
) -> Vec<usize> {
    let known = |dim: &Dim| match *dim {
        Dim::Fixed(size) => Some(size as usize),
        Dim::Extent(index) => extent(&contract.extents[index].name),
        _ => None,
    };
    let rest = elements / dims.iter().filter_map(known).product::<usize>().max(1);
    dims.iter().map(|dim| known(dim).unwrap_or(rest)).collect()
}

fn named<'a, T>(list: &'a [(&str, T)], name: &str) -> Option<&'a T> {
    list.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
}
