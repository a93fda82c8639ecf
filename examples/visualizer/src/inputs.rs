//! Arguments for a kernel that is given none: sizes that make a small grid, and seeded values.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};
use phobos_ir::device::{Device, Function as _, Launch, Memory as _, Region};
use phobos_ir::sim::{Function, Memory, Simulator, Stream};
use phobos_ir::{Argument, Contract, Dim, Parameter, ParameterKind, Scalar};

/// Of a dimension that the grid does not depend on, unless a tensor then has over `MAX_ELEMENTS`.
const DEFAULT_SIZE: usize = 256;
const MAX_ELEMENTS: usize = 1 << 22;

/// No block is taken to cover more of a dimension than two to this power.
const MAX_TILE_BITS: u32 = 16;

/// Of each tensor in a table that states no shape.
const SHAPELESS_ELEMENTS: usize = 1 << 14;

/// Of each dimension, by name.
pub type Sizes = BTreeMap<String, usize>;

/// What is fixed about made-up arguments. The rest get small sizes and seeded values.
#[derive(Clone, Debug, Default)]
pub struct MadeUp {
    /// Dimensions by name, each with its size as text.
    pub sizes: Vec<(String, String)>,
    /// Parameters by name, each with the value, as text, of the scalar or of every element.
    pub values: Vec<(String, String)>,
}

impl MadeUp {
    /// Sizes that suit the kernel as it is compiled for each chip.
    pub(crate) fn choose_sizes(&self, functions: &[&Function]) -> Result<Sizes> {
        let contracts = || functions.iter().map(|function| function.contract());
        let extents = || contracts().flat_map(|contract| &contract.extents);
        check_names("--size", &self.sizes, extents().map(|extent| &extent.name))?;
        check_names("--arg", &self.values, contracts().flat_map(|it| &it.parameters).map(|it| &it.name))?;

        let mut fixed = Sizes::new();
        for function in functions {
            for (name, size) in sizes_for_two_blocks(function) {
                fixed.entry(name).and_modify(|known| *known = size.max(*known)).or_insert(size);
            }
        }
        for (name, text) in &self.sizes {
            let size = text.trim().parse::<u32>().with_context(|| format!("--size {name}={text}"))?;
            fixed.insert(name.clone(), size as usize);
        }
        let with_default = |size: usize| {
            let aligned =
                extents().map(|it| (it.name.clone(), size.next_multiple_of(it.multiple_of as usize)));
            Sizes::from_iter(aligned.chain(fixed.clone()))
        };
        let is_small = |sizes: &Sizes| {
            contracts().all(|contract| {
                contract.parameters.iter().all(|it| Form::new(it, contract, sizes).elements() <= MAX_ELEMENTS)
            })
        };
        let mut choices = (0..5).map(|halvings| with_default(DEFAULT_SIZE >> halvings));
        Ok(choices.find(is_small).unwrap_or_else(|| with_default(DEFAULT_SIZE)))
    }

    /// For the page's heading.
    pub(crate) fn describe(&self, contract: &Contract, sizes: &Sizes) -> String {
        let is_stride =
            |index| contract.parameters.iter().any(|it| stride_of(it) == Some(Dim::Extent(index)));
        let dims = contract.extents.iter().enumerate().filter(|&(index, _)| !is_stride(index));
        let dims = dims.map(|(_, it)| format!("{} = {}", it.name, sizes[&it.name]));
        let values =
            contract.parameters.iter().filter_map(|it| Some(format!("{} = {}", it.name, self.value(it)?)));
        Vec::from_iter(dims.chain(values).chain(["made-up inputs".to_owned()])).join(", ")
    }

    /// `None` for a tensor of random values.
    fn value(&self, parameter: &Parameter) -> Option<&str> {
        let given = self.values.iter().rfind(|(name, _)| *name == parameter.name);
        given.map(|(_, text)| text.trim()).or((parameter.kind == ParameterKind::Scalar).then_some("1"))
    }

    /// An argument for each parameter, and the memory that they point to.
    pub(crate) fn upload(
        &self,
        contract: &Contract,
        sizes: &Sizes,
        device: &Simulator,
        stream: &Stream,
    ) -> Result<(Vec<Argument>, Vec<Memory>)> {
        let (mut arguments, mut memories, mut random) = (Vec::new(), Vec::new(), fastrand::Rng::with_seed(1));
        for parameter @ Parameter { name, element, kind, .. } in &contract.parameters {
            let (form, bytes) = (Form::new(parameter, contract, sizes), element.bytes() as usize);
            let given = self.value(parameter).map(|text| {
                parse_bits(*element, text).with_context(|| format!("--arg {name}: `{text}` is no {element}"))
            });
            let given = given.transpose()?;
            if *kind == ParameterKind::Scalar {
                arguments.push(Argument::scalar(*element, given.unwrap_or_default()));
                continue;
            }
            let mut allocate = |bytes| {
                let memory = device.allocate(bytes).with_context(|| format!("`{name}`"))?;
                anyhow::Ok(memories.push_mut(memory).region())
            };
            let mut region = allocate(form.elements().saturating_mul(bytes))?;
            let values = (0..form.elements()).map(|_| given.unwrap_or_else(|| draw(*element, &mut random)));
            let data = Vec::from_iter(values.flat_map(|bits| bits.to_le_bytes().into_iter().take(bytes)));
            device.write(stream, region, &data)?;
            if form.is_table {
                let addresses =
                    (0..form.rows).map(|row| region.address() + (row * form.stride * bytes) as u64);
                let addresses = Vec::from_iter(addresses.flat_map(u64::to_le_bytes));
                region = allocate(addresses.len())?;
                device.write(stream, region, &addresses)?;
            }
            arguments.push(form.argument(region, *element));
        }
        Ok((arguments, memories))
    }
}

fn check_names<'a>(
    flag: &str,
    given: &[(String, String)],
    known: impl Iterator<Item = &'a String>,
) -> Result<()> {
    let mut known = Vec::from_iter(known.map(String::as_str));
    known.sort_unstable();
    known.dedup();
    for (name, _) in given {
        ensure!(
            known.contains(&name.as_str()),
            "{flag}: the kernel has no `{name}`, only [{}]",
            known.join(", ")
        );
    }
    Ok(())
}

fn stride_of(parameter: &Parameter) -> Option<Dim> {
    if let ParameterKind::Tensor { row_stride, .. } = parameter.kind { row_stride } else { None }
}

/// How a parameter's elements lie in memory. A table's tensors are its rows.
struct Form {
    shape: Vec<usize>,
    rows: usize,
    stride: usize,
    is_table: bool,
}

impl Form {
    fn new(parameter: &Parameter, contract: &Contract, sizes: &Sizes) -> Self {
        let size = |dim: &Dim| match *dim {
            Dim::Extent(index) => sizes[&contract.extents[index].name],
            Dim::Fixed(size) => size as usize,
            _ => DEFAULT_SIZE,
        };
        let product = |sizes: &[usize]| sizes.iter().copied().fold(1, usize::saturating_mul);
        match &parameter.kind {
            ParameterKind::Table { dims, .. } => {
                let shape = Vec::from_iter(dims.iter().map(size));
                let each = if shape.len() > 1 { product(&shape[1..]) } else { SHAPELESS_ELEMENTS };
                let stride = each.checked_next_multiple_of(16).unwrap_or(each);
                Self { rows: shape[0], stride, shape, is_table: true }
            }
            ParameterKind::Tensor { dims, row_stride, .. } => {
                let shape = Vec::from_iter(dims.iter().map(size));
                let (&columns, outer) = shape.split_last().unwrap_or((&1, &[]));
                let stride = match *row_stride {
                    // One stride may serve several tensors, and must suit the widest.
                    Some(dim @ Dim::Extent(index)) => {
                        let widths = contract.parameters.iter().filter_map(|it| match &it.kind {
                            ParameterKind::Tensor { dims, .. } if stride_of(it) == Some(dim) => dims.last(),
                            _ => None,
                        });
                        let least = widths.chain([&dim]).map(size).max().unwrap_or(columns);
                        least.next_multiple_of(contract.extents[index].multiple_of as usize)
                    }
                    stated => stated.as_ref().map_or(columns, size),
                };
                Self { rows: product(outer), stride, shape, is_table: false }
            }
            _ => Self { shape: Vec::new(), rows: 0, stride: 0, is_table: false },
        }
    }

    fn elements(&self) -> usize {
        self.rows.saturating_mul(self.stride)
    }

    fn argument(&self, region: Region, element: Scalar) -> Argument {
        match self.is_table {
            true => Argument::table(region, element, &self.shape),
            false => Argument::tensor(region, element, &self.shape).row_stride(self.stride),
        }
    }
}

/// For each dimension that the kernel's `@grid` depends on, the first doubling that adds blocks.
fn sizes_for_two_blocks(function: &Function) -> Sizes {
    let contract = function.contract();
    let aligned =
        |it: &phobos_ir::Extent| (it.name.clone(), DEFAULT_SIZE.next_multiple_of(it.multiple_of as usize));
    let blocks = |name: &String, size: usize| {
        let sizes = Sizes::from_iter(contract.extents.iter().map(aligned).chain([(name.clone(), size)]));
        // Nothing runs, so any addresses will do that keep the tensors apart.
        let argument = |(index, it): (u64, &Parameter)| match it.kind {
            ParameterKind::Scalar => Argument::scalar(it.element, 0),
            _ => Form::new(it, contract, &sizes).argument(Region::new(index << 54, 1 << 54), it.element),
        };
        let launch =
            Launch::new(function, &Vec::from_iter((0..).zip(&contract.parameters).map(argument)), None);
        Some((size, launch.ok()?.grid().map(u64::from).iter().product::<u64>())).filter(|it| it.1 > 0)
    };
    let first_doubling = |extent: &phobos_ir::Extent| {
        let sizes = (0..=MAX_TILE_BITS).map(|bits| (extent.multiple_of as usize) << bits);
        let mut grids = sizes.filter_map(|size| blocks(&extent.name, size));
        let (_, fewest) = grids.next()?;
        grids.find(|&(_, blocks)| blocks > fewest).map(|(size, _)| (extent.name.clone(), size))
    };
    contract.extents.iter().filter_map(first_doubling).collect()
}

/// Floats are sixteenths from -1 to 1, which are easy to read. Integers are small enough to serve as indices.
fn draw(element: Scalar, random: &mut fastrand::Rng) -> u64 {
    match element {
        Scalar::Bool => random.u64(0..2),
        _ if element.is_float() => float_bits(element, f64::from(random.i32(-16..=16)) / 16.0),
        _ => random.u64(0..16),
    }
}

fn float_bits(element: Scalar, value: f64) -> u64 {
    match element {
        Scalar::F16 => f16::from_f64(value).to_bits().into(),
        Scalar::BF16 => bf16::from_f64(value).to_bits().into(),
        Scalar::F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

fn parse_bits(element: Scalar, text: &str) -> Result<u64> {
    match (element, text) {
        (Scalar::Bool, "true" | "1") => Ok(1),
        (Scalar::Bool, "false" | "0") => Ok(0),
        (Scalar::Bool, _) => bail!("write true or false"),
        _ if element.is_float() => Ok(float_bits(element, text.parse()?)),
        _ => {
            let (value, values) = (text.parse::<i128>()?, 1i128 << (8 * element.bytes()));
            let least = if element.is_signed() { -values / 2 } else { 0 };
            ensure!((least..least + values).contains(&value), "it is out of range");
            Ok(value as u64)
        }
    }
}
