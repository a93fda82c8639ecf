//! The kernels that are assembled for every chip, and run in the simulator and on a card.
//!
//! Their source is embedded, so that the test binary can be copied to a machine with a card.

use phobos_ir::ir::Kernel;
use phobos_ir::{Chip, Feature, Request};

const CONTROL: &str = include_str!("../kernels/control.ph");
const MEMORY: &str = include_str!("../kernels/memory.ph");
const MATRIX: &str = include_str!("../kernels/matrix.ph");

/// Tensor cores add in an order of their own and truncate, and a sum may then round to another `f16`.
const PRODUCT_TOLERANCE: f64 = 2e-3;

/// Each kernel's file and name, what it needs, and its tolerance.
const KERNELS: &[(&str, &str, Option<Feature>, f64)] = &[
    (CONTROL, "context", None, 0.0),
    (CONTROL, "parameters", None, 0.0),
    (CONTROL, "branches", None, 0.0),
    (CONTROL, "unrolled_collectives", None, 0.0),
    (CONTROL, "collectives", None, 0.0),
    (MEMORY, "widths", None, 0.0),
    (MEMORY, "atomics", None, 0.0),
    (MEMORY, "grid_rounds", None, 0.0),
    (MEMORY, "async_copies", Some(Feature::AsyncCopy), 0.0),
    (MEMORY, "bulk_ring", Some(Feature::BulkCopy), 0.0),
    (MATRIX, "matrix_loads", None, 0.0),
    (MATRIX, "matrix_stores", Some(Feature::BulkCopy), 0.0),
    (MATRIX, "boxes", Some(Feature::BulkCopy), 0.0),
    (MATRIX, "warpgroup_operands", Some(Feature::Wgmma), PRODUCT_TOLERANCE),
    (MATRIX, "products", None, PRODUCT_TOLERANCE),
    (MATRIX, "warpgroup_product", Some(Feature::Wgmma), PRODUCT_TOLERANCE),
    (MATRIX, "warpgroup_bf16", Some(Feature::Wgmma), PRODUCT_TOLERANCE),
];

pub struct Case {
    pub kernel: Kernel,
    /// How far a float may be from the simulator's, as a share of 1 plus its size.
    pub tolerance: f64,
    /// Whether float inputs include infinities, NaN and extremes.
    pub extremes: bool,
    /// What a row of an output holds, by parameter and row.
    pub rows: Vec<((usize, usize), String)>,
}

pub fn request(name: &str) -> Request {
    let (source, ..) = KERNELS.iter().find(|kernel| kernel.1 == name).unwrap();
    Request::text("test.ph", source).kernel(name)
}

pub fn all(chip: Chip) -> Vec<Case> {
    let mut cases = crate::arithmetic::cases(chip);
    for &(_, name, needs, tolerance) in KERNELS {
        if needs.is_none_or(|feature| chip.has(feature)) {
            let kernel = request(name).lower(chip).unwrap_or_else(|error| panic!("{error}"));
            cases.push(Case { kernel, tolerance, extremes: false, rows: Vec::new() });
        }
    }
    cases
}
