//! Where each element of a tile is, in registers and in shared memory.
//!
//! Write an element's row and column in binary, and likewise the thread and register that hold it. In
//! every arrangement that the hardware favours, each bit of the one flips a fixed set of bits of the
//! other. Such a function is a linear map over GF(2), where adding is XOR, and it is known once the image
//! of each input bit is. This is the accumulator of `mma.sync`, 16 rows by 8 columns in one warp:
//!
//! ```text
//!              lane bit                    register bit
//!              0    1    2    3    4       0    1
//!     row      0    0    1    2    4       0    8
//!     column   2    4    0    0    0       1    0
//! ```
//!
//! Lane 5 has bits 0 and 2, and register 2 has bit 1, so there lies row 1 ^ 8 and column 2. An image of
//! zero makes copies: two threads that differ in that bit hold the same elements.
//!
//! Shared memory is a map in the other direction, from an element to its byte offset. A swizzle is
//! nothing more than a row bit whose image also has a bit of the column's. From there:
//!
//! - A thread's address is `memory.compose(threads)`, computed once, and a register adds a constant.
//! - The register that holds an element is found through `registers.invert()`.
//! - A load may be as wide as the lowest column bits belong to registers.
//! - A reduction combines registers, shuffles, or crosses warps, by which of them the axis's bits belong to.
//! - Changing layout costs nothing if the threads' maps are equal, and goes through shared memory if not.
//!
//! An extent that is no power of two takes the map of the next one. Its highest bits belong to registers
//! where they can, so a register that lies wholly past the edge is never computed, which leaves a plain
//! repeat count. Only a register that the edge cuts through is masked.

mod linear;
#[cfg(test)]
mod tests;

pub(crate) use linear::Linear;

use crate::ir::{LANES, Shape};

pub(crate) const ROWS: usize = 0;
pub(crate) const COLUMNS: usize = 1;

/// The lowest bits of a thread's number are its lane, and the rest its warp.
pub(crate) const LANE_BITS: usize = LANES.ilog2() as usize;

/// The widest access to memory, and the unit that a swizzle moves, in bytes.
pub(crate) const VECTOR_BYTES: u32 = 16;

/// One pass over all the banks of shared memory, in bytes.
pub(crate) const BANK_BYTES: u32 = 128;

/// The rows of one `wgmma`, which the four warps of a warpgroup share.
pub(crate) const WARPGROUP_ROWS: u32 = 64;

/// The lowest bits of a warp's number are its place in its warpgroup.
pub(crate) const WARPGROUP_BITS: usize = 2;

/// An element of a tile: its row in the high half, and its column in the low.
pub(crate) type Index = u64;

pub(crate) const fn index(row: u32, column: u32) -> Index {
    (row as u64) << 32 | column as u64
}

/// The element that lies `distance` along `axis`.
pub(crate) const fn along(axis: usize, distance: u32) -> Index {
    if axis == ROWS { index(distance, 0) } else { index(0, distance) }
}

pub(crate) const fn coordinate(index: Index, axis: usize) -> u32 {
    if axis == ROWS { (index >> 32) as u32 } else { index as u32 }
}

pub(crate) const fn transpose(index: Index) -> Index {
    index.rotate_left(32)
}

pub(crate) fn contains(shape: Shape, index: Index) -> bool {
    coordinate(index, ROWS) < shape[ROWS] && coordinate(index, COLUMNS) < shape[COLUMNS]
}

/// The lanes of every operand of `mma.sync`: four along a row, two elements apart, and eight rows.
const FRAGMENT_LANES: [Index; LANE_BITS] = [index(0, 2), index(0, 4), index(1, 0), index(2, 0), index(4, 0)];

/// How a tile is spread over the registers of a block's threads.
///
/// Each thread bit stands for one bit of the index, or for none. The index bits that are left belong
/// to registers, in rising order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layout {
    pub shape: Shape,
    pub threads: Linear,
    registers: Linear,
    register_of: Linear,
}

impl Layout {
    pub fn new(shape: Shape, threads: Linear) -> Layout {
        let bits = |axis| (0..bits_for(shape[axis])).map(move |bit| along(axis, 1 << bit));
        let taken = threads.reach();
        let registers: Linear = bits(COLUMNS).chain(bits(ROWS)).filter(|bit| bit & taken == 0).collect();
        Layout { shape, threads, register_of: registers.invert(), registers }
    }

    /// For coalesced loads and stores: a thread has `run` neighbours in a row, and lanes go along the row.
    /// Warps go along `warp_axis` as far as it reaches.
    pub fn blocked(shape: Shape, warp_bits: usize, run: u32, warp_axis: usize) -> Layout {
        let mut dealer = Dealer::with_run(shape, warp_bits, run);
        (0..LANE_BITS).for_each(|_| dealer.deal(COLUMNS));
        dealer.finish(warp_bits, Some(warp_axis))
    }

    /// For the sums of a product by FMA. A warp is 4 by 8 threads, and without a `warp_axis` a thread's
    /// share is as square as can be, which makes for the fewest reads of the operands. It has `runs` of
    /// neighbours down and across, as far as that leaves rows for the warps that want them.
    pub fn outer_product(shape: Shape, warp_bits: usize, runs: Shape, warp_axis: Option<usize>) -> Layout {
        let mut dealer = Dealer::with_run(shape, warp_bits, runs[COLUMNS]);
        let spare_rows = shape[ROWS] >> (2 + if warp_axis == Some(ROWS) { warp_bits } else { 0 });
        let down = 1 << runs[ROWS].min(spare_rows).max(1).ilog2();
        (dealer.next[ROWS], dealer.kept[ROWS]) = (down, down);
        [COLUMNS, COLUMNS, COLUMNS, ROWS, ROWS].into_iter().for_each(|axis| dealer.deal(axis));
        dealer.finish(warp_bits, warp_axis)
    }

    /// For the sums of `mma.sync`. In a tile smaller than 16 by 8, some lanes lie past the edge.
    pub fn accumulator(shape: Shape, warp_bits: usize, warp_axis: Option<usize>) -> Layout {
        let dealer = Dealer { shape, next: [16, 8], kept: [16, 8], threads: FRAGMENT_LANES.to_vec() };
        dealer.finish(warp_bits, warp_axis)
    }

    /// For the sums of `wgmma`, if the shape allows. Warpgroups take 64 rows each, and those that find none
    /// left split the columns into whole panels.
    pub fn warpgroup_accumulator(shape: Shape, warp_bits: usize) -> Option<Layout> {
        let [rows, columns] = shape;
        let along_rows = rows.trailing_zeros().saturating_sub(4).min(warp_bits as u32);
        let along_columns = warp_bits as u32 - along_rows;
        let share = columns >> along_columns;
        let splits = along_columns == 0 || (columns.is_power_of_two() && share >= BANK_BYTES / 2);
        (along_rows >= WARPGROUP_BITS as u32 && columns.is_multiple_of(8) && splits).then(|| {
            let down = (0..along_rows).map(|bit| index(16 << bit, 0));
            let across = (0..along_columns).map(|bit| index(0, share << bit));
            Layout::new(shape, FRAGMENT_LANES.into_iter().chain(down).chain(across).collect())
        })
    }

    /// What `mma.sync` wants of the operand that shares `axis` with this accumulator, seen as that
    /// axis by `depth`.
    pub fn fragments(&self, axis: usize, depth: u32) -> Layout {
        let warps = self.threads.images()[LANE_BITS..].iter().map(|&bit| index(coordinate(bit, axis), 0));
        Layout::new([self.shape[axis], depth], FRAGMENT_LANES.into_iter().chain(warps).collect())
    }

    /// For fragments, whose rows come in short runs: a lane bit that can trade places with a register bit
    /// to make the runs twice as long, and the layout that results.
    pub fn with_longer_runs(&self) -> Option<(usize, Layout)> {
        let (next, mut threads) = (index(0, self.run()), self.threads.images().to_vec());
        let lane_bit = threads[..LANE_BITS].iter().position(|&image| image == next)?;
        threads[lane_bit] = *self.registers.images().iter().find(|&&image| image > next)?;
        let whole = coordinate(threads[lane_bit], COLUMNS).checked_mul(2).filter(|&span| span > 0)?;
        (threads[2..LANE_BITS] == FRAGMENT_LANES[2..] && self.shape[COLUMNS].is_multiple_of(whole))
            .then(|| (lane_bit, Layout::new(self.shape, threads.into_iter().collect())))
    }

    /// The tile with `axis` cut to length 1, held by every thread that had a part of it.
    pub fn slice(&self, axis: usize) -> Layout {
        let mut shape = self.shape;
        shape[axis] = 1;
        Layout::new(shape, self.threads.map(|bit| bit & !along(axis, u32::MAX)))
    }

    pub fn transposed(&self) -> Layout {
        Layout::new([self.shape[COLUMNS], self.shape[ROWS]], self.threads.map(transpose))
    }

    /// What each register adds to its thread's index. Some may lie past the tile's edge.
    pub fn registers(&self) -> impl ExactSizeIterator<Item = Index> + '_ {
        (0..1usize << self.registers.images().len()).map(|register| self.registers.apply(register as u64))
    }

    /// The register in which an element is held. Bits of `index` that belong to no register are ignored.
    pub fn register_of(&self, index: Index) -> usize {
        self.register_of.apply(index) as usize
    }

    /// How many neighbours in a row are in neighbouring registers, with the tile's edge never among them.
    pub fn run(&self) -> u32 {
        let low = self.registers.images().iter().zip(0..).take_while(|&(&image, bit)| image == 1 << bit);
        1 << (low.count() as u32).min(self.shape[COLUMNS].trailing_zeros())
    }

    /// The thread bits that tell apart different elements, and not copies.
    pub fn distinct_bits(&self) -> u32 {
        self.threads.invert().reach() as u32
    }
}

/// From an element to its byte offset in a matrix in shared memory, whose extents are powers of two.
///
/// Rows follow one another, but their 16-byte pieces are permuted so that the same piece of eight
/// neighbouring rows, which is what `ldmatrix` reads at once, is in eight different groups of banks.
pub(crate) fn swizzled(shape: Shape, element_bytes: u32) -> Linear {
    let row_bytes = u64::from(shape[COLUMNS] * element_bytes);
    let mut images = vec![0; Index::BITS as usize];
    let position = |axis, bit: u32| along(axis, 1 << bit).ilog2() as usize;
    for bit in 0..bits_for(shape[COLUMNS]) {
        images[position(COLUMNS, bit)] = u64::from(element_bytes) << bit;
    }
    let mut piece = u64::from(VECTOR_BYTES);
    for bit in 0..bits_for(shape[ROWS]) {
        let image = &mut images[position(ROWS, bit)];
        *image = row_bytes << bit;
        if 1 << bit < BANK_BYTES / VECTOR_BYTES && *image >= BANK_BYTES.into() {
            *image |= piece;
            piece <<= 1;
        }
    }
    images.into_iter().collect()
}

/// The arrangement that TMA writes and `wgmma` reads: panels of at most 128 bytes a row, one after another,
/// each of them [`swizzled`].
pub(crate) fn panelled(shape: Shape, element_bytes: u32) -> Linear {
    let width = panel_columns(shape, element_bytes);
    let mut images = swizzled([shape[ROWS], width], element_bytes).images().to_vec();
    for bit in bits_for(width)..bits_for(shape[COLUMNS]) {
        images[bit as usize] = u64::from(shape[ROWS] * element_bytes) << bit;
    }
    images.into_iter().collect()
}

pub(crate) fn panel_columns(shape: Shape, element_bytes: u32) -> u32 {
    shape[COLUMNS].min(BANK_BYTES / element_bytes)
}

/// The arrangement of an operand that a product by FMA reads a row at a time, which needs no swizzle. One that
/// is `turned` on its way in is written by lanes that lie four rows apart, and those get banks of their own.
pub(crate) fn by_rows(shape: Shape, element_bytes: u32, turned: bool) -> Linear {
    let row_bytes = u64::from(shape[COLUMNS] * element_bytes);
    let mut images = swizzled([1, shape[COLUMNS]], element_bytes).images().to_vec();
    for bit in 0..bits_for(shape[ROWS]) {
        let piece = if turned && (2..5).contains(&bit) { u64::from(BANK_BYTES) >> (bit - 1) } else { 0 };
        images[along(ROWS, 1 << bit).ilog2() as usize] = (row_bytes << bit) | (piece % row_bytes);
    }
    images.into_iter().collect()
}

/// From a thread to the first of the eight elements whose address it gives to `ldmatrix`, so that the
/// warp receives `fragments`. `matrices` leads from the first 8 x 8 matrix to the others. If `transposed`,
/// memory has the fragments' columns as its rows, and so has the result.
pub(crate) fn matrix_rows(fragments: &Layout, matrices: &[Index], transposed: bool) -> Linear {
    let rows = [1, 2, 4].map(|distance| along(if transposed { COLUMNS } else { ROWS }, distance));
    let matrices = (0..2).map(|bit| matrices.get(bit).copied().unwrap_or(0));
    let warps = fragments.threads.images()[LANE_BITS..].iter().copied();
    rows.into_iter()
        .chain(matrices)
        .chain(warps)
        .map(|bit| if transposed { transpose(bit) } else { bit })
        .collect()
}

fn bits_for(extent: u32) -> u32 {
    extent.next_power_of_two().ilog2()
}

/// Hands out a tile's index bits to thread bits, from the lowest up.
struct Dealer {
    shape: Shape,
    /// The lowest bit of each axis that is still free.
    next: [u32; 2],
    /// The extents of the piece that a thread or warp was given before any dealing.
    kept: [u32; 2],
    threads: Vec<Index>,
}

impl Dealer {
    /// Leaves a run of columns to registers, but no longer a one than lets every thread have a share.
    fn with_run(shape: Shape, warp_bits: usize, run: u32) -> Dealer {
        let spare =
            (bits_for(shape[ROWS]) + bits_for(shape[COLUMNS])).saturating_sub((LANE_BITS + warp_bits) as u32);
        let kept = [1, 1 << run.ilog2().min(spare).min(shape[COLUMNS].trailing_zeros())];
        Dealer { shape, next: kept, kept, threads: Vec::new() }
    }

    /// Gives the next thread bit to `axis`, or to the other if that is used up, or else to copies.
    fn deal(&mut self, axis: usize) {
        let axis = [axis, 1 - axis].into_iter().find(|&axis| self.next[axis] < self.shape[axis]);
        self.threads.push(axis.map_or(0, |axis| along(axis, self.next[axis])));
        axis.inspect(|&axis| self.next[axis] *= 2);
    }

    fn finish(mut self, warp_bits: usize, warp_axis: Option<usize>) -> Layout {
        for _ in 0..warp_bits {
            let share = |axis: usize| self.shape[axis].div_ceil(self.next[axis]) * self.kept[axis];
            self.deal(warp_axis.unwrap_or(if share(ROWS) >= share(COLUMNS) { ROWS } else { COLUMNS }));
        }
        Layout::new(self.shape, self.threads.into_iter().collect())
    }
}
