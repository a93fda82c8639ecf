//! Decides where every tile is held: in which layout, and whether in registers or staged for a `dot`.
//!
//! Tiles that meet in elementwise ops or in a variable form a class, which has one layout. A class with
//! the sums of a `dot` takes the layout that the product wants, and one that is a reduction or the
//! source of a broadcast takes a slice of the larger tile's. The others are laid out for coalesced
//! access. A tile that is made from scalars alone is in no class: it is made anew wherever it is used.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;

use super::scratch::MMA_EXTENT;
use crate::ir::{Base, Handle, Inst, Kernel, LANES, Local, Op, Scalar, Shape, TileView, Value, walk};
use crate::layout::{COLUMNS, Layout, ROWS, VECTOR_BYTES};
use crate::{Contract, Diagnostic, Feature};

/// Elements of one tile in one thread. A thread has 255 registers, so this is far past what runs well.
const MAX_ELEMENTS: u64 = 1024;

/// The most ops that are repeated at each use of a tile made from scalars.
const MAX_REPEATED: u32 = 32;

/// The instruction that multiplies.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Unit {
    Fma,
    Mma,
    Wgmma,
}

/// How a tile is copied to shared memory for a `dot`: converted to `through`, then to `element`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Staging {
    pub through: Scalar,
    pub element: Scalar,
    pub unit: Unit,
    /// For a [broad](Plan::is_broad) product, which wants a row for each step of its depth.
    pub by_rows: bool,
    /// Whether it is transposed on the way for that, and so passes through registers.
    pub turned: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Operand {
    /// Already in the layout that `mma.sync` wants.
    Registers(Value),
    Staged {
        source: Value,
        staging: Staging,
        /// The axis of the staged matrix that the product sums over.
        depth_axis: usize,
    },
}

pub(super) struct Product {
    pub unit: Unit,
    /// The type of the operands as they are multiplied.
    pub element: Scalar,
    pub depth: u32,
    pub operands: [Operand; 2],
}

pub(super) struct Plan<'k> {
    pub kernel: &'k Kernel,
    /// Warps past the largest power of two hold copies of what the first ones hold.
    pub warp_bits: usize,
    pub definitions: HashMap<Value, &'k Inst>,
    /// The tiles that are made from scalars, each with the number of ops that takes.
    remade: HashMap<Value, u32>,
    /// A union-find forest over values, then locals.
    parents: Vec<usize>,
    layouts: HashMap<usize, Rc<Layout>>,
    /// The classes whose products are by `wgmma`.
    by_warpgroups: HashSet<usize>,
    /// By the `dot`'s result.
    pub products: HashMap<Value, Product>,
    stagings: HashMap<Value, Vec<Staging>>,
    /// The tiles that something other than staging needs.
    in_registers: HashSet<Value>,
    outside_loops: HashSet<Value>,
}

/// What bears on the layout of a class.
#[derive(Default)]
struct Class {
    shape: Shape,
    mma: bool,
    /// One of its products has a depth or a type that `wgmma` is not used for.
    needs_mma_sync: bool,
    /// Set for the sums of a product by FMA, to the runs down and across that suit its operands.
    fma_run: Option<Shape>,
    /// The longest run that one of its loads or stores could use.
    access_run: Option<u32>,
    /// The axis along which warps should lie, so that they need not exchange anything.
    warp_axis: Option<usize>,
    /// Classes whose layout follows from this one's.
    followers: Vec<(usize, Relation)>,
}

#[derive(Clone, Copy)]
enum Relation {
    Slice([bool; 2]),
    Transposed,
}

impl<'k> Plan<'k> {
    /// With `warpgroups`, products are by `wgmma` where the chip, the block and their shapes allow.
    pub fn new(kernel: &'k Kernel, warpgroups: bool) -> Result<Self, Diagnostic> {
        let mut insts = Vec::new();
        let mut definitions = HashMap::new();
        walk(&kernel.body, &mut |inst| {
            definitions.extend(inst.results.iter().map(|&result| (result, inst)));
            if kernel.handles_tiles(inst) {
                insts.push(inst);
            }
        });
        let mut plan = Plan {
            kernel,
            warp_bits: (kernel.contract.threads / LANES).max(1).ilog2() as usize,
            definitions,
            remade: HashMap::new(),
            parents: (0..kernel.values.len() + kernel.locals.len()).collect(),
            layouts: HashMap::new(),
            by_warpgroups: HashSet::new(),
            products: HashMap::new(),
            stagings: HashMap::new(),
            in_registers: HashSet::new(),
            outside_loops: HashSet::new(),
        };
        plan.note_outside_loops(&kernel.body);
        insts.iter().try_for_each(|inst| plan.check_size(inst))?;
        insts.iter().for_each(|inst| plan.join_classes(inst));
        for node in 0..plan.parents.len() {
            plan.parents[node] = plan.root(node);
        }
        let Contract { chip, threads, .. } = kernel.contract;
        let warpgroups = warpgroups && chip.has(Feature::Wgmma) && threads.is_power_of_two();
        plan.assign_layouts(plan.describe_classes(&insts), warpgroups);
        insts.iter().rev().for_each(|inst| plan.note_needs(inst));
        Ok(plan)
    }

    pub fn layout(&self, tile: Value) -> Rc<Layout> {
        let blocked =
            || Layout::blocked(self.shape(tile), self.warp_bits, self.longest_run(tile), ROWS).into();
        self.layouts.get(&self.class(tile)).cloned().unwrap_or_else(blocked)
    }

    pub fn uses_warpgroups(&self) -> bool {
        !self.by_warpgroups.is_empty()
    }

    /// The instruction to repeat, for a tile that is made from scalars.
    pub fn recipe(&self, tile: Value) -> Option<&'k Inst> {
        self.remade.contains_key(&tile).then(|| self.definitions[&tile])
    }

    pub fn stagings(&self, tile: Value) -> &[Staging] {
        self.stagings.get(&tile).map_or(&[], Vec::as_slice)
    }

    pub fn is_only_staged(&self, tile: Value) -> bool {
        !self.in_registers.contains(&tile)
    }

    /// False for a transpose or conversion that staging sees to.
    pub fn is_needed(&self, inst: &Inst) -> bool {
        let needed =
            |result: &Value| self.in_registers.contains(result) || self.stagings.contains_key(result);
        inst.results.is_empty() || inst.op == Op::TileScalar || inst.results.iter().any(needed)
    }

    pub fn is_outside_loops(&self, value: Value) -> bool {
        self.outside_loops.contains(&value)
    }

    fn note_outside_loops(&mut self, block: &[Inst]) {
        for inst in block.iter().filter(|inst| !matches!(inst.op, Op::Loop(_) | Op::For { .. })) {
            self.outside_loops.extend(&inst.results);
            inst.blocks.iter().for_each(|inner| self.note_outside_loops(inner));
        }
    }

    pub fn shape(&self, tile: Value) -> Shape {
        self.kernel.values[tile].ty.shape.unwrap_or([1, 1])
    }

    pub fn element(&self, value: Value) -> Scalar {
        self.kernel.values[value].ty.element
    }

    fn longest_run(&self, tile: Value) -> u32 {
        VECTOR_BYTES / self.element(tile).bytes()
    }

    fn check_size(&self, inst: &Inst) -> Result<(), Diagnostic> {
        let threads = self.kernel.contract.threads;
        if !threads.is_multiple_of(LANES) {
            let message = format!(
                "tiles need whole warps, and @launch gives {threads} threads; use a multiple of {LANES}"
            );
            return Err(Diagnostic::new(inst.span, message));
        }
        let Some(&result) = inst.results.first() else { return Ok(()) };
        let [rows, columns] = self.shape(result);
        let padded =
            u64::from(rows).next_power_of_two().saturating_mul(u64::from(columns).next_power_of_two());
        let each = padded / u64::from(LANES << self.warp_bits);
        if each > MAX_ELEMENTS {
            let message = format!(
                "a tile of {rows} x {columns} gives each of {threads} threads {each} elements, past the limit \
                 of {MAX_ELEMENTS}; loop over smaller tiles, or ask @launch for more threads"
            );
            return Err(Diagnostic::new(inst.span, message));
        }
        Ok(())
    }

    fn class(&self, tile: Value) -> usize {
        self.parents[tile.index()]
    }

    fn root(&mut self, mut node: usize) -> usize {
        while self.parents[node] != node {
            self.parents[node] = self.parents[self.parents[node]];
            node = self.parents[node];
        }
        node
    }

    fn is_classed(&self, value: Value) -> bool {
        self.kernel.values[value].ty.shape.is_some() && !self.remade.contains_key(&value)
    }

    fn local_node(&self, local: Local) -> usize {
        self.kernel.values.len() + local.index()
    }

    /// The layout of a variable that lives in registers.
    pub fn local_layout(&self, local: Local) -> Rc<Layout> {
        self.layouts[&self.parents[self.local_node(local)]].clone()
    }

    fn join_classes(&mut self, inst: &Inst) {
        if (inst.op.is_elementwise() || matches!(inst.op, Op::Broadcast | Op::Iota(_) | Op::Transpose))
            && let [result] = inst.results[..]
            && !inst.args.iter().any(|&arg| self.is_classed(arg))
        {
            let ops = 1 + inst.args.iter().filter_map(|arg| self.remade.get(arg)).sum::<u32>();
            if ops <= MAX_REPEATED {
                self.remade.insert(result, ops);
                return;
            }
        }
        let (args, local) = match inst.op {
            Op::Get(local) | Op::Set(local) if self.kernel.locals[local].home.is_none() => {
                (&inst.args[..], Some(self.local_node(local)))
            }
            Op::Dot { .. } => (&inst.args[2..], None),
            _ if inst.op.is_elementwise() => (&inst.args[..], None),
            _ => return,
        };
        let tiles = args.iter().chain(&inst.results).filter(|&&value| self.is_classed(value));
        let members: Vec<_> = tiles.map(|value| value.index()).chain(local).collect();
        for pair in members.windows(2) {
            let (a, b) = (self.root(pair[0]), self.root(pair[1]));
            self.parents[a.max(b)] = a.min(b);
        }
    }

    fn describe_classes(&self, insts: &[&Inst]) -> BTreeMap<usize, Class> {
        let mut classes = BTreeMap::<usize, Class>::new();
        let locals = self.kernel.locals.iter().map(|(local, info)| (self.local_node(local), info.ty.shape));
        let tiles = self.definitions.keys().filter(|&&value| self.is_classed(value));
        for (node, shape) in locals.chain(tiles.map(|&tile| (tile.index(), Some(self.shape(tile))))) {
            classes.extend(shape.map(|shape| (self.parents[node], Class { shape, ..Class::default() })));
        }
        for Inst { op, args, results, .. } in insts {
            let mut update = |tile: Value, change: &dyn Fn(&mut Class)| {
                classes.get_mut(&self.class(tile)).map(change);
            };
            let follow = |tile: Value, relation| {
                move |class: &mut Class| class.followers.push((self.class(tile), relation))
            };
            match *op {
                Op::TileLoad(view) | Op::TileStore(view) => {
                    let tile = *results.first().unwrap_or(&args[args.len() - 1]);
                    let run = self.access_run(view, args, tile);
                    update(tile, &|class| class.access_run = class.access_run.max(run));
                }
                Op::Reduce(_, axis) => {
                    update(args[0], &|class| class.warp_axis = class.warp_axis.or(Some(1 - axis)));
                    update(args[0], &follow(results[0], Relation::Slice([axis == ROWS, axis == COLUMNS])));
                }
                Op::Broadcast => {
                    let (from, to) = (self.shape(args[0]), self.shape(results[0]));
                    update(
                        results[0],
                        &follow(args[0], Relation::Slice([0, 1].map(|axis| from[axis] != to[axis]))),
                    );
                }
                Op::Transpose => {
                    update(args[0], &follow(results[0], Relation::Transposed));
                    update(results[0], &follow(args[0], Relation::Transposed));
                }
                Op::Dot { transposed } => match self.mma_element(args[0]) {
                    Some(element) => update(results[0], &|class| {
                        class.mma = true;
                        class.needs_mma_sync |=
                            element.bytes() != 2 || !self.shape(args[0])[COLUMNS].is_multiple_of(MMA_EXTENT);
                    }),
                    None => {
                        let longest = self.longest_run(results[0]);
                        let run = match self.is_broad(results[0]) {
                            true => [longest; 2],
                            false => [1, if transposed { 1 } else { longest }],
                        };
                        update(results[0], &|class| class.fma_run = class.fma_run.or(Some(run)));
                    }
                },
                _ => {}
            }
        }
        // Sums that are the next product's first operand stay in their warp if both have whole rows.
        for dot in insts.iter().filter(|inst| matches!(inst.op, Op::Dot { .. })) {
            let pair = [dot.args[0], dot.results[0]].map(|tile| self.class(tile));
            if classes.get(&pair[0]).is_some_and(|first| first.mma || first.fma_run.is_some()) {
                for id in pair {
                    classes.entry(id).and_modify(|class| class.warp_axis = Some(ROWS));
                }
            }
        }
        classes
    }

    /// The longest run that an access to a tensor may turn out to have. Shared memory has no say.
    fn access_run(&self, view: TileView, args: &[Value], tile: Value) -> Option<u32> {
        let (bytes, longest) = (self.element(tile).bytes(), self.longest_run(tile));
        let run = match (self.kernel.known(args[1]), self.kernel.known(args[2])) {
            (_, column) if column != Some(bytes.into()) => 1,
            (Some(row), _) if self.shape(tile)[ROWS] > 1 => {
                1 << (row / i128::from(bytes)).trailing_zeros().min(4)
            }
            _ => longest,
        };
        (!matches!(view.place.base, Base::Shared(_))).then_some(longest.min(run))
    }

    fn assign_layouts(&mut self, classes: BTreeMap<usize, Class>, warpgroups: bool) {
        let mut order: Vec<_> = classes.iter().collect();
        order.sort_by_key(|(_, it)| {
            Reverse((it.mma, it.fma_run.is_some(), it.shape[0] * it.shape[1], it.access_run))
        });
        for (&id, &Class { shape, mma, needs_mma_sync, fma_run, access_run, warp_axis, .. }) in order {
            let layout = match fma_run {
                _ if mma => Layout::warpgroup_accumulator(shape, self.warp_bits)
                    .filter(|_| warpgroups && !needs_mma_sync)
                    .inspect(|_| self.by_warpgroups.extend([id]))
                    .unwrap_or_else(|| Layout::accumulator(shape, self.warp_bits, warp_axis)),
                Some(run) => Layout::outer_product(shape, self.warp_bits, run, warp_axis),
                None => {
                    Layout::blocked(shape, self.warp_bits, access_run.unwrap_or(4), warp_axis.unwrap_or(ROWS))
                }
            };
            let mut settled = vec![(id, layout)];
            while let Some((id, layout)) = settled.pop() {
                if self.layouts.contains_key(&id) {
                    continue;
                }
                for &(follower, relation) in &classes[&id].followers {
                    let Some(class) = classes.get(&follower).filter(|it| !it.mma && it.fma_run.is_none())
                    else {
                        continue;
                    };
                    match relation {
                        Relation::Slice(cut) => settled.push((follower, sliced(&layout, cut))),
                        // A trip through shared memory costs less than loads that are not coalesced.
                        Relation::Transposed if class.access_run.is_some() => {}
                        Relation::Transposed => settled.push((follower, layout.transposed())),
                    }
                }
                self.layouts.insert(id, layout.into());
            }
        }
    }

    /// Whether each thread has 4 x 4 or more of a product's sums, even if four warps lie along the rows. By FMA, a
    /// load then brings four factors of one step. Loaded along the depth, they would all be in one register bank.
    fn is_broad(&self, sums: Value) -> bool {
        let [rows, columns] = self.shape(sums);
        self.element(sums) == Scalar::F32
            && rows >= 64
            && rows.is_multiple_of(16)
            && columns.is_multiple_of(32)
            && rows * columns >= (16 * LANES) << self.warp_bits
    }

    /// Whether a tile may be the very registers that a broad product by FMA sums into.
    pub fn holds_broad_sums(&self, tile: Value) -> bool {
        let sums_into = |(&sums, product): (&Value, &Product)| {
            product.unit == Unit::Fma && self.class(sums) == self.class(tile) && self.is_broad(sums)
        };
        matches!(self.definitions[&tile].op, Op::Get(_) | Op::Dot { .. })
            && self.products.iter().any(sums_into)
    }

    /// The type in which tensor cores take an operand, unless its product is by FMA.
    fn mma_element(&self, operand: Value) -> Option<Scalar> {
        let (for_f32, chip) = (self.kernel.attributes.tensor_cores?, self.kernel.contract.chip);
        let element = if self.element(operand) == Scalar::F32 { for_f32 } else { self.element(operand) };
        match element {
            Scalar::F16 => Some(element),
            Scalar::BF16 => chip.has(Feature::Bf16).then_some(element),
            Scalar::F32 => chip.has(Feature::Tf32).then_some(element),
            _ => None,
        }
    }

    /// Called for users before what they use.
    fn note_needs(&mut self, inst: &Inst) {
        let (Op::Dot { transposed }, &[a, b, sums]) = (&inst.op, &inst.args[..]) else {
            if self.is_needed(inst) {
                self.in_registers.extend(&inst.args);
            }
            return;
        };
        let mma = self.mma_element(a);
        let (element, depth) = (mma.unwrap_or(self.element(a)), self.shape(a)[COLUMNS]);
        let unit = match mma {
            None => Unit::Fma,
            Some(_) if self.by_warpgroups.contains(&self.class(inst.results[0])) => Unit::Wgmma,
            Some(_) => Unit::Mma,
        };
        let in_place = mma.is_some()
            && self.is_classed(a)
            && *self.layout(a) == self.layout(inst.results[0]).fragments(ROWS, depth);
        let by_rows = unit == Unit::Fma && element == Scalar::F32 && self.is_broad(inst.results[0]);
        let first =
            if in_place { Operand::Registers(a) } else { self.stage(a, COLUMNS, unit, element, by_rows) };
        let second = self.stage(b, if *transposed { COLUMNS } else { ROWS }, unit, element, by_rows);
        self.in_registers.extend(in_place.then_some(a).into_iter().chain([sums]));
        self.products.insert(inst.results[0], Product { unit, element, depth, operands: [first, second] });
    }

    /// Looks through transposes and a conversion, which staging does at no cost, for the tile to stage.
    fn stage(
        &mut self,
        operand: Value,
        mut depth_axis: usize,
        unit: Unit,
        element: Scalar,
        by_rows: bool,
    ) -> Operand {
        let mut through = self.element(operand);
        let mut source = operand;
        loop {
            let Inst { op, args, .. } = self.definitions[&source];
            match op {
                Op::Transpose => depth_axis = 1 - depth_axis,
                Op::Convert if self.element(source) == through => {}
                _ => break,
            }
            source = args[0];
        }
        if self.element(source) == element && through == Scalar::F32 {
            // Widening to f32 and rounding back changes nothing.
            through = element;
        }
        let staging = Staging { through, element, unit, by_rows, turned: by_rows && depth_axis == COLUMNS };
        let stagings = self.stagings.entry(source).or_default();
        if !stagings.contains(&staging) {
            stagings.push(staging);
        }
        Operand::Staged { source, staging, depth_axis: if by_rows { ROWS } else { depth_axis } }
    }
}

/// `layout` with each axis that is marked cut to length 1.
pub(super) fn sliced(layout: &Layout, cut: [bool; 2]) -> Layout {
    [ROWS, COLUMNS]
        .into_iter()
        .filter(|&axis| cut[axis])
        .fold(layout.clone(), |layout, axis| layout.slice(axis))
}
