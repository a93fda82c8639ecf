//! What a compiled kernel expects of its launch, and the check of a launch against that.
//!
//! The machine-level parameters are the declared ones in order (a tensor is one 64-bit address),
//! followed by each run-time extent once, as an `i32`, by each tensor map, as 128 bytes, and by the address of
//! the grid barrier's state if there is one.

use serde::{Deserialize, Serialize};

use crate::device::Region;
use crate::{Chip, Scalar, TensorMap};

/// Every tensor starts at a multiple of this many bytes, so that kernels may use the widest loads.
pub(crate) const TENSOR_ALIGNMENT: u64 = 16;

pub(crate) const GRID_STATE: &str = "grid_barrier_state";

const GRID_LIMITS: [u32; 3] = [i32::MAX as u32, 65535, 65535];

/// What a compiled kernel expects of its launch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Contract {
    /// The kernel's name in its source.
    pub name: String,
    /// What it was compiled for.
    pub chip: Chip,
    /// In the order of their declaration.
    pub parameters: Vec<Parameter>,
    /// The dimensions that are bound at launch, from the tensors' shapes.
    pub extents: Vec<Extent>,
    /// The descriptors for bulk copies of tiles, which a launch builds from its arguments.
    #[serde(default)]
    pub tensor_maps: Vec<TensorMap>,
    /// Threads in a block, all along x.
    pub threads: u32,
    /// Dynamic shared memory of a block.
    pub shared_bytes: u32,
    /// The kernel waits for its predecessor itself, so it may be started early.
    pub dependent: bool,
    /// Blocks may wait for each other, so all must be resident at once.
    #[serde(default)]
    pub cooperative: bool,
    /// Unless the launch gives a grid, there are as many blocks along x as are resident at once, or as `grid`
    /// says if that is fewer.
    #[serde(default)]
    pub persistent: bool,
    /// The device gives each launch [`Contract::GRID_STATE_BYTES`] of zeros, for `grid_barrier()`.
    #[serde(default)]
    pub grid_barrier: bool,
    /// The grid along x, y and z, if the kernel states one.
    pub grid: Option<[GridSize; 3]>,
}

/// A parameter that a kernel declares.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Parameter {
    /// Its name in the source.
    pub name: String,
    /// The scalar's type, or that of the tensor's elements.
    pub element: Scalar,
    /// What an argument for it must be.
    pub kind: ParameterKind,
}

/// The form of a [`Parameter`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ParameterKind {
    /// One number or bool, passed by value.
    Scalar,
    /// The address of a row-major tensor.
    #[non_exhaustive]
    Tensor {
        /// Its shape, the outermost dimension first.
        dims: Vec<Dim>,
        /// Whether the kernel writes to it.
        written: bool,
        /// The elements from one row to the next, if the rows need not be adjacent.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        row_stride: Option<Dim>,
    },
    /// The 64-bit addresses of `dims[0]` tensors, each of which has the other dimensions.
    #[non_exhaustive]
    Table {
        /// The number of tensors, and then the shape of each.
        dims: Vec<Dim>,
        /// Whether the kernel writes to the tensors. It never writes to the table.
        written: bool,
    },
}

/// One dimension of a row-major tensor.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Dim {
    /// A size that is known when compiling.
    Fixed(u32),
    /// An index into [`Contract::extents`].
    Extent(usize),
}

/// A dimension that a launch binds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Extent {
    /// Its name in the source.
    pub name: String,
    /// What `@aligned` promises, or 1.
    pub multiple_of: u32,
}

/// A number of blocks, as an expression over the extents.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum GridSize {
    /// A constant.
    Fixed(i64),
    /// An index into [`Contract::extents`].
    Extent(usize),
    /// The sum.
    Add(Box<[GridSize; 2]>),
    /// The first less the second.
    Sub(Box<[GridSize; 2]>),
    /// The product.
    Mul(Box<[GridSize; 2]>),
    /// The first over the second, rounded toward zero.
    Div(Box<[GridSize; 2]>),
    /// The smaller.
    Min(Box<[GridSize; 2]>),
    /// The larger.
    Max(Box<[GridSize; 2]>),
}

impl GridSize {
    fn evaluate(&self, extents: &[u64]) -> Option<i64> {
        let apply = |op: fn(i64, i64) -> Option<i64>, [a, b]: &[GridSize; 2]| {
            op(a.evaluate(extents)?, b.evaluate(extents)?)
        };
        match self {
            GridSize::Fixed(size) => Some(*size),
            GridSize::Extent(index) => extents.get(*index).map(|&size| size as i64),
            GridSize::Add(pair) => apply(i64::checked_add, pair),
            GridSize::Sub(pair) => apply(i64::checked_sub, pair),
            GridSize::Mul(pair) => apply(i64::checked_mul, pair),
            GridSize::Div(pair) => apply(i64::checked_div, pair),
            GridSize::Min(pair) => apply(|a, b| Some(a.min(b)), pair),
            GridSize::Max(pair) => apply(|a, b| Some(a.max(b)), pair),
        }
    }
}

/// What a launch gives one parameter.
#[derive(Clone, Debug, PartialEq)]
pub struct Argument {
    element: Scalar,
    payload: Payload,
    row_stride: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
enum Payload {
    Bits(u64),
    Tensor(Region, Vec<usize>),
    Table(Region, Vec<usize>),
}

/// The bytes from a tensor's first element to the end of its last.
pub(crate) fn tensor_bytes(element: Scalar, shape: &[usize], row_stride: Option<usize>) -> usize {
    let (&columns, outer) = shape.split_last().unwrap_or((&1, &[]));
    let elements = match outer.iter().copied().fold(1, usize::saturating_mul) {
        rows if rows == 0 || columns == 0 => 0,
        rows => (rows - 1).saturating_mul(row_stride.unwrap_or(columns)).saturating_add(columns),
    };
    elements.saturating_mul(element.bytes() as usize)
}

impl Argument {
    /// A row-major tensor at the start of `region`.
    pub fn tensor(region: Region, element: Scalar, shape: &[usize]) -> Self {
        Self { element, payload: Payload::Tensor(region, shape.to_vec()), row_stride: None }
    }

    /// Sets the elements from the start of a tensor's row to the start of the next, for a parameter that is
    /// declared with `stride`.
    #[must_use]
    pub fn row_stride(self, elements: usize) -> Self {
        Self { row_stride: Some(elements), ..self }
    }

    /// For a `table` parameter: `region` starts with the 64-bit addresses of `shape[0]` tensors, which have the
    /// rest of `shape`. Each must be a multiple of 16, which only the simulator can check.
    pub fn table(region: Region, element: Scalar, shape: &[usize]) -> Self {
        Self { element, payload: Payload::Table(region, shape.to_vec()), row_stride: None }
    }

    /// A scalar, from the low bits of `bits`.
    pub fn scalar(element: Scalar, bits: u64) -> Self {
        Self { element, payload: Payload::Bits(bits & element.mask()), row_stride: None }
    }

    /// The bytes that a tensor's shape covers, which may run past its region. `None` for a scalar.
    pub fn footprint(&self) -> Option<Region> {
        let (region, bytes) = match &self.payload {
            Payload::Bits(_) => return None,
            Payload::Tensor(region, shape) => (region, tensor_bytes(self.element, shape, self.row_stride)),
            Payload::Table(region, shape) => (region, tensor_bytes(Scalar::U64, shape.get(..1)?, None)),
        };
        Some(Region::new(region.address(), bytes))
    }

    /// A tensor's shape. A scalar's is empty.
    pub fn shape(&self) -> &[usize] {
        if let Payload::Tensor(_, shape) | Payload::Table(_, shape) = &self.payload { shape } else { &[] }
    }
}

/// The bytes of a tensor: `count` rows of `length`, which start `stride` apart. Adjacent rows count as one.
#[derive(Clone, Copy)]
struct Rows {
    footprint: Region,
    count: u64,
    length: u64,
    stride: u64,
}

impl Rows {
    /// `None` for an argument with no bytes. Its stride and size have been checked.
    fn of(argument: &Argument) -> Option<Rows> {
        let footprint = argument.footprint().filter(|region| region.bytes() > 0)?;
        let (bytes, size) = (footprint.bytes() as u64, u64::from(argument.element.bytes()));
        let (length, stride) = match (&argument.payload, argument.row_stride, argument.shape().last()) {
            (Payload::Tensor(..), Some(stride), Some(&columns)) if stride > columns => {
                (columns as u64 * size, stride as u64 * size)
            }
            _ => (bytes, bytes),
        };
        Some(Rows { footprint, count: bytes.div_ceil(stride), length, stride })
    }

    /// Whether they share a byte. Different columns of one matrix do not.
    fn overlap(self, other: Rows) -> bool {
        if !self.footprint.overlaps(other.footprint) {
            return false;
        }
        let (few, many) = if self.count <= other.count { (self, other) } else { (other, self) };
        let [length, stride] = [many.length, many.stride].map(i128::from);
        let distance = i128::from(few.footprint.address()) - i128::from(many.footprint.address());
        let column = distance.rem_euclid(stride);
        if few.stride == many.stride && column >= length && column + i128::from(few.length) <= stride {
            return false;
        }
        (0..few.count).any(|row| {
            let start = distance + i128::from(row * few.stride);
            // The first of the other's rows that ends after this one starts.
            let next = ((start - length).div_euclid(stride) + 1).max(0);
            next < many.count.into() && next * stride < start + i128::from(few.length)
        })
    }
}

impl From<i32> for Argument {
    fn from(value: i32) -> Self {
        Self::scalar(Scalar::I32, value as u64)
    }
}

impl From<u32> for Argument {
    fn from(value: u32) -> Self {
        Self::scalar(Scalar::U32, value.into())
    }
}

impl From<f32> for Argument {
    fn from(value: f32) -> Self {
        Self::scalar(Scalar::F32, value.to_bits().into())
    }
}

/// A launch that breaks its kernel's contract.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot launch kernel `{kernel}`: {cause}")]
pub struct ContractError {
    kernel: String,
    cause: String,
}

impl Contract {
    #[doc(hidden)]
    pub const GRID_STATE_BYTES: usize = 8;

    /// The name of a tensor that IR uses. The one after the last parameter is the grid barrier's state.
    pub(crate) fn tensor_name(&self, index: usize) -> &str {
        self.parameters.get(index).map_or(GRID_STATE, |parameter| &parameter.name)
    }

    /// Checks a launch, and returns its grid and one word for each parameter and extent.
    pub(crate) fn bind(
        &self,
        arguments: &[Argument],
        grid: Option<[u32; 3]>,
        resident_blocks: u32,
    ) -> Result<([u32; 3], Vec<u64>), ContractError> {
        let bound = || {
            // A contract may have been read from a file.
            if self.tensor_maps.iter().any(|map| map.flaw(self).is_some()) {
                return Err("its contract is damaged".to_owned());
            }
            let words = self.pack(arguments)?;
            let extents = &words[arguments.len()..];
            let grid = self.choose_grid(grid, extents, resident_blocks)?;
            if grid.contains(&0) {
                return Ok((grid, words));
            }
            self.check_overlap(arguments)?;
            let mut needed = self.tensor_maps.iter().filter(|map| !map.optional);
            match needed.find_map(|map| map.obstacle(self, extents)) {
                Some(cause) => Err(cause),
                None => Ok((grid, words)),
            }
        };
        bound().map_err(|cause| ContractError { kernel: self.name.clone(), cause })
    }

    fn pack(&self, arguments: &[Argument]) -> Result<Vec<u64>, String> {
        if arguments.len() != self.parameters.len() {
            return Err(format!("it takes {} arguments, not {}", self.parameters.len(), arguments.len()));
        }
        let mut words = Vec::with_capacity(arguments.len() + self.extents.len());
        let mut extents = vec![None; self.extents.len()];
        for (Parameter { name, element, kind }, argument) in self.parameters.iter().zip(arguments) {
            if argument.element != *element {
                return Err(format!("`{name}` must be of {element}, not {}", argument.element));
            }
            words.push(match (kind, &argument.payload) {
                (ParameterKind::Scalar, Payload::Bits(bits)) => *bits,
                (ParameterKind::Scalar, _) => return Err(format!("`{name}` must be a scalar")),
                (ParameterKind::Tensor { dims, .. }, Payload::Tensor(region, shape))
                | (ParameterKind::Table { dims, .. }, Payload::Table(region, shape)) => {
                    self.match_shape(name, dims, shape, &mut extents)?;
                    self.match_stride(name, kind, shape, argument.row_stride, &mut extents)?;
                    let needed = argument.footprint().map_or(0, Region::bytes);
                    if needed > region.bytes() {
                        return Err(format!("`{name}` needs {needed} bytes and has {}", region.bytes()));
                    }
                    if !region.address().is_multiple_of(TENSOR_ALIGNMENT) {
                        return Err(format!("`{name}` must start at a multiple of {TENSOR_ALIGNMENT} bytes"));
                    }
                    region.address()
                }
                (ParameterKind::Tensor { .. }, _) => return Err(format!("`{name}` must be a tensor")),
                (ParameterKind::Table { .. }, _) => {
                    return Err(format!("`{name}` must be a table of addresses"));
                }
            });
        }
        words.extend(extents.iter().map(|extent| extent.map_or(0, |(size, _)| size as u64)));
        Ok(words)
    }

    /// `extents` holds each size that is bound so far, with the parameter that bound it.
    fn match_shape<'a>(
        &self,
        name: &'a str,
        dims: &[Dim],
        shape: &[usize],
        extents: &mut [Option<(usize, &'a str)>],
    ) -> Result<(), String> {
        if dims.len() != shape.len() {
            return Err(format!("`{name}` must have {} dimensions, not the shape {shape:?}", dims.len()));
        }
        for (axis, (&dim, &size)) in dims.iter().zip(shape).enumerate() {
            let index = match dim {
                Dim::Fixed(fixed) if fixed as usize == size => continue,
                Dim::Fixed(fixed) => {
                    return Err(format!("axis {axis} of `{name}` must be {fixed}, not {size}"));
                }
                Dim::Extent(index) => index,
            };
            let Some(Extent { name: extent, multiple_of }) = self.extents.get(index) else {
                return Err("its contract is damaged".to_owned());
            };
            let (bound, by) = *extents[index].get_or_insert((size, name));
            if bound != size {
                return Err(format!("{extent} is {bound} in `{by}` but {size} in `{name}`"));
            }
            if size > i32::MAX as usize {
                return Err(format!("{extent} is {size}, past the limit of {}", i32::MAX));
            }
            if !size.is_multiple_of(*multiple_of as usize) {
                return Err(format!("{extent} is {size}, and @aligned asks for a multiple of {multiple_of}"));
            }
        }
        Ok(())
    }

    fn match_stride<'a>(
        &self,
        name: &'a str,
        kind: &ParameterKind,
        shape: &[usize],
        given: Option<usize>,
        extents: &mut [Option<(usize, &'a str)>],
    ) -> Result<(), String> {
        let columns = shape.last().copied().unwrap_or(1);
        let stride = given.unwrap_or(columns);
        match *kind {
            _ if stride < columns => {
                Err(format!("the rows of `{name}` are {columns} long but {stride} apart"))
            }
            ParameterKind::Tensor { row_stride: Some(Dim::Fixed(fixed)), .. } if fixed as usize != stride => {
                Err(format!("the rows of `{name}` must be {fixed} apart, not {stride}"))
            }
            ParameterKind::Tensor { row_stride: Some(dim), .. } => {
                self.match_shape(name, &[dim], &[stride], extents)
            }
            _ if stride != columns => {
                Err(format!("`{name}` is declared without `stride`, so its rows must be adjacent"))
            }
            _ => Ok(()),
        }
    }

    /// The compiler orders and prefetches accesses tensor by tensor, so a written one must share no byte with another.
    fn check_overlap(&self, arguments: &[Argument]) -> Result<(), String> {
        let rows: Vec<Option<Rows>> = arguments.iter().map(Rows::of).collect();
        let tensors =
            || self.parameters.iter().zip(&rows).filter_map(|(parameter, rows)| Some((parameter, (*rows)?)));
        for (target, written) in
            tensors().filter(|(it, _)| matches!(it.kind, ParameterKind::Tensor { written: true, .. }))
        {
            if let Some((other, _)) =
                tensors().find(|&(it, rows)| !std::ptr::eq(it, target) && rows.overlap(written))
            {
                return Err(format!(
                    "it writes `{}`, which overlaps `{}`; to work in place, read and write one parameter",
                    target.name, other.name
                ));
            }
        }
        Ok(())
    }

    fn choose_grid(
        &self,
        given: Option<[u32; 3]>,
        extents: &[u64],
        resident: u32,
    ) -> Result<[u32; 3], String> {
        let mut sizes = match (given, &self.grid) {
            (Some(grid), _) => grid.map(|size| Some(size.into())),
            (None, Some(stated)) => stated.each_ref().map(|size| size.evaluate(extents)),
            (None, None) if self.persistent => [resident, 1, 1].map(|size| Some(size.into())),
            (None, None) => return Err("it states no @grid, so the launch must give one".to_owned()),
        };
        if let (true, None, [Some(x), Some(y), Some(z)]) = (self.persistent, given, &mut sizes) {
            *x = (i64::from(resident) / y.saturating_mul(*z).max(1)).max(1).min(*x);
        }
        let mut grid = [0; 3];
        for (axis, name) in ["x", "y", "z"].into_iter().enumerate() {
            let size = sizes[axis].ok_or("its @grid overflows or divides by zero")?;
            // The compiler trusts such a block index as a subscript.
            if let Some(&GridSize::Extent(index)) = self.grid.as_ref().map(|stated| &stated[axis])
                && let Some(&most) = extents.get(index).filter(|&&most| size > most as i64)
            {
                return Err(format!("its @grid allows {most} blocks along {name}, not {size}"));
            }
            grid[axis] =
                u32::try_from(size).ok().filter(|&size| size <= GRID_LIMITS[axis]).ok_or_else(|| {
                    format!("its grid has {size} blocks along {name}, outside 0 to {}", GRID_LIMITS[axis])
                })?;
        }
        let blocks: u64 = grid.iter().map(|&size| u64::from(size)).product();
        if self.cooperative && blocks > resident.into() {
            return Err(format!(
                "its {blocks} blocks wait for each other, and the device holds {resident} at once"
            ));
        }
        Ok(grid)
    }
}
