//! The tensors and buffers that a trace speaks of.

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::device::Launch;
use crate::ir::{self, Base, Handle};
use crate::sim::Function;
use crate::sim::chain::shape;
use crate::trace::Lines;
use crate::{Contract, Parameter, ParameterKind, Scalar};

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(super) enum Memory {
    /// The shape is empty if nothing states it.
    Tensor {
        name: String,
        element: Scalar,
        element_bytes: u32,
        shape: Vec<usize>,
        row_stride: Option<usize>,
    },
    Shared {
        name: String,
        line: u32,
        offset: u32,
        bytes: u32,
    },
}

/// The memories that the kernel's code names, tensors first, and the place of each in that list.
pub(super) fn list(launch: &Launch<Function>) -> (Vec<Memory>, FxHashMap<Base, usize>) {
    let kernel = &launch.function().program.kernel;
    let mut bases = Vec::new();
    ir::walk(&kernel.body, &mut |inst| bases.extend(inst.op.bases()));
    bases.sort_by_key(|base| match *base {
        Base::Tensor(index) => (0, index),
        Base::Entry(index) => (1, index),
        Base::Constant(index) => (2, index),
        Base::Anywhere => (3, 0),
        Base::Shared(buffer) => (4, buffer.index()),
    });
    bases.dedup();
    let lines = Lines::new(&kernel.sources);
    let memories = bases.iter().map(|&base| describe(base, launch, &lines)).collect();
    (memories, bases.into_iter().zip(0..).collect())
}

fn describe(base: Base, launch: &Launch<Function>, lines: &Lines) -> Memory {
    let kernel = &launch.function().program.kernel;
    let tensor = |name: &str, element: Scalar, shape, row_stride| Memory::Tensor {
        name: name.to_owned(),
        element,
        element_bytes: element.bytes(),
        shape,
        row_stride,
    };
    match base {
        Base::Tensor(index) | Base::Entry(index) => match kernel.contract.parameters.get(index) {
            Some(Parameter { name, element, kind: ParameterKind::Tensor { dims, row_stride, .. } }) => {
                tensor(name, *element, shape(launch, dims), shape(launch, row_stride.as_slice()).pop())
            }
            Some(Parameter { name, element, kind: ParameterKind::Table { dims, .. } }) => match base {
                // A table's tensors are laid over each other.
                Base::Entry(_) => tensor(&format!("{name}[..]"), *element, shape(launch, &dims[1..]), None),
                _ => tensor(name, Scalar::U64, shape(launch, &dims[..1]), None),
            },
            _ => tensor("grid barrier", Scalar::U8, vec![Contract::GRID_STATE_BYTES], None),
        },
        Base::Constant(index) => {
            let constant = &kernel.constants[index];
            tensor(&format!("constant {index}"), constant.element, constant.shape.clone(), None)
        }
        Base::Anywhere => tensor("any allocation", Scalar::U8, Vec::new(), None),
        Base::Shared(buffer) => {
            let &ir::SharedInfo { ref name, bytes, offset, span, .. } = &kernel.shared[buffer];
            Memory::Shared { name: name.clone(), line: lines.of(span), offset, bytes }
        }
    }
}
