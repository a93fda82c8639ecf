//! Which kernel, with which settings, runs a stage for a given number of rows.

use phobos_ir::device::DeviceInfo;
use phobos_ir::{Chip, Feature};

use super::kernels::Variant;
use super::plan::{Output, Part, Plan, Projection, Stage};
use crate::graph::Heads;

/// Up to this many rows take the decode kernels: the columns of one tensor-core operand.
pub(super) const DECODE_ROWS: usize = 8;
/// The matrix rows in a tile of `gemm.ph`.
const BAND: usize = 128;
/// What filling and draining a tile costs, counted in rows of the batch.
const TILE_OVERHEAD: usize = 32;

/// The rows of the batch that a tile of `gemm.ph` may have.
pub(super) fn tile_sizes(chip: Chip) -> &'static [usize] {
    if chip.has(Feature::Wgmma) { &[128, 256] } else { &[64] }
}

/// The tile size that takes the least time in whole waves, and the number of tiles.
pub(super) fn tiling(
    plan: &Plan,
    projection: &Projection,
    rows: usize,
    device: &DeviceInfo,
) -> (usize, usize) {
    let bands: usize = projection.matrix.iter().map(|&part| plan.parts[part].rows().div_ceil(BAND)).sum();
    let tiles = |size: usize| bands * rows.div_ceil(size);
    let cost = |&size: &usize| tiles(size).div_ceil(device.multiprocessors as usize) * (size + TILE_OVERHEAD);
    let sizes = tile_sizes(device.chip);
    let size = sizes.iter().copied().min_by_key(cost).unwrap_or(sizes[0]);
    (size, tiles(size))
}

/// With no way to load ahead, a second block on each SM hides the first one's waits.
pub(super) fn matvec_blocks(device: &DeviceInfo) -> usize {
    device.multiprocessors as usize * if device.chip.has(Feature::AsyncCopy) { 1 } else { 2 }
}

/// Every kernel that the plan may need.
pub(super) fn variants(plan: &Plan, chip: Chip) -> Vec<Variant> {
    let mut all = Vec::new();
    for projection in plan.projections() {
        all.extend(tile_sizes(chip).iter().map(|&size| gemm(plan, projection, size)));
        all.extend([
            matvec(plan, projection, DECODE_ROWS),
            matvec(plan, projection, 1),
            narrow(plan, projection),
        ]);
    }
    for stage in &plan.body {
        match *stage {
            Stage::Embed(part) => all.push(embed(&plan.parts[part])),
            Stage::Attend { heads, .. } => all.extend([attend(heads, 1), attend(heads, DECODE_ROWS + 1)]),
            Stage::Project(_) => {}
        }
    }
    all.extend(plan.parts.iter().map(repack));
    all.extend([select(), greedy()]);
    all
}

pub(super) fn repack(part: &Part) -> Variant {
    Variant::of("repack").format("FORMAT", part.format())
}

pub(super) fn embed(table: &Part) -> Variant {
    Variant::of("embed").format("FORMAT", table.format()).set("WIDTH", table.columns())
}

pub(super) fn attend(heads: Heads, rows: usize) -> Variant {
    with_heads(Variant::of(if rows <= DECODE_ROWS { "attend_decode" } else { "attend_prompt" }), heads)
}

pub(super) fn matvec(plan: &Plan, projection: &Projection, rows: usize) -> Variant {
    let variant = with_matrix(with_input(Variant::of("matvec"), plan, projection), plan, projection);
    variant.set("MAX_ROWS", if rows == 1 { 1 } else { DECODE_ROWS })
}

pub(super) fn narrow(plan: &Plan, projection: &Projection) -> Variant {
    with_input(Variant::of("narrow"), plan, projection)
}

pub(super) fn gemm(plan: &Plan, projection: &Projection, tile_rows: usize) -> Variant {
    with_matrix(Variant::of("gemm").set("INPUTS", plan.inputs(projection)), plan, projection)
        .set("TILE_ROWS", tile_rows)
}

pub(super) fn select() -> Variant {
    Variant::of("select")
}

pub(super) fn greedy() -> Variant {
    Variant::of("greedy")
}

fn with_heads(variant: Variant, heads: Heads) -> Variant {
    variant.set("HEADS", heads.query).set("KV_HEADS", heads.kv).set("HEAD", heads.size)
}

fn with_input(variant: Variant, plan: &Plan, projection: &Projection) -> Variant {
    let input = projection.input;
    variant
        .set("INPUTS", plan.inputs(projection))
        .set("NORMED", input.norm.is_some())
        .set("GATED", input.gated)
}

fn with_matrix(mut variant: Variant, plan: &Plan, projection: &Projection) -> Variant {
    let names = [("FORMAT_A", "OUTPUTS_A"), ("FORMAT_B", "OUTPUTS_B"), ("FORMAT_C", "OUTPUTS_C")];
    for (&part, (format, outputs)) in projection.matrix.iter().zip(names) {
        variant = variant.format(format, plan.parts[part].format()).set(outputs, plan.parts[part].rows());
    }
    match projection.output {
        Output::Store(_) => variant.set("OUTPUT", "outputs/store.ph"),
        Output::AddToResidual => variant.set("OUTPUT", "outputs/add.ph"),
        Output::Gate => variant.set("OUTPUT", "outputs/gate.ph"),
        Output::Rotate { heads, .. } => with_heads(variant.set("OUTPUT", "outputs/rotate.ph"), heads),
    }
}
