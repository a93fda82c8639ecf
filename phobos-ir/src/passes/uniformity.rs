//! Finds what is the same across a block or a warp, and refuses what must be and is not.
//!
//! Values, locals and points of control are the nodes of a graph, along whose edges a [`Dependence`] on
//! the thread's number spreads. Uniformity across the block is proved, since tiles and the barriers
//! between them rest on it. For a warp's collectives only a plain dependence on the lane is an error:
//! `thread / 32`, or a value that shuffles have mixed, gets the benefit of the doubt, and the simulator
//! catches the rest. A load from a uniform address counts as uniform.

use std::collections::{HashMap, HashSet};
use std::ptr;

use crate::Diagnostic;
use crate::ir::{
    Atomic, Base, Binary, Compare, Context, Handle, Inst, Kernel, LANES, Label, Op, Place, Shuffle, Unary,
    Value,
};

/// A set of the flags below. With none, a value is uniform across the block.
type Dependence = u8;

/// A flag for each bit of the lane's number on which the value may depend.
const LANE: Dependence = LANES as u8 - 1;
/// It may differ between warps.
const WARP: Dependence = 1 << 5;
/// It follows the lane's number, through nothing that could have evened it out.
const PLAIN: Dependence = 1 << 6;
const ALL: Dependence = LANE | WARP | PLAIN;

/// The instructions that only a part of the block may reach, by their addresses.
pub(super) struct Divergent(HashSet<*const Inst>);

impl Divergent {
    pub fn contains(&self, inst: &Inst) -> bool {
        self.0.contains(&ptr::from_ref(inst))
    }
}

pub(super) fn check(kernel: &Kernel) -> Result<Divergent, Diagnostic> {
    let mut graph = Graph::new(kernel);
    let entry = graph.node();
    graph.block(&kernel.body, entry);
    graph.spread();

    let used: HashSet<Value> = graph.controls.iter().flat_map(|(inst, _)| &inst.args).copied().collect();
    let (mut divergent, mut updates) = (HashSet::new(), Updates::default());
    for &(inst, control) in &graph.controls {
        let dependence = graph.nodes[control].dependence;
        let operands = inst.args.iter().fold(0, |all, arg| all | graph.nodes[arg.index()].dependence);
        let cause = fault(kernel, inst, dependence, operands)
            .or_else(|| repeated_atomic(inst, dependence | operands, &used))
            .or_else(|| updates.racing(kernel, inst, dependence | operands));
        if let Some(cause) = cause {
            return Err(Diagnostic::new(inst.span, cause));
        }
        if dependence != 0 {
            divergent.insert(ptr::from_ref(inst));
        }
    }
    Ok(Divergent(divergent))
}

fn fault(kernel: &Kernel, inst: &Inst, control: Dependence, operands: Dependence) -> Option<String> {
    use Op::*;
    let unit = |dependence: Dependence| if dependence & LANE == 0 { "warp" } else { "thread" };
    let partial = |what: &str, who: &str, unit: &str| {
        format!(
            "{what} needs {who}, but whether it is reached differs from {unit} to {unit}; move it out of \
             the `if` or loop, or ahead of the `return`, `break` or `continue`, that depends on the {unit}"
        )
    };
    match inst.op {
        _ if kernel.handles_tiles(inst) && control != 0 => {
            Some(partial("a tile operation", "the whole block", unit(control)))
        }
        _ if kernel.handles_tiles(inst) && operands != 0 => Some(format!(
            "a tile belongs to the whole block, so its position and the scalars it is combined with must \
             be the same in every thread, but one here differs from {0} to {0}",
            unit(operands)
        )),
        Barrier { id: 0, .. } if control & (WARP | PLAIN) != 0 => {
            Some(partial("this barrier", "the whole block", unit(control)))
        }
        Shuffle(_)
        | Ballot
        | Elect
        | SyncWarp
        | Barrier { .. }
        | LoadMatrix { .. }
        | Mma(_)
        | Wgmma { .. }
        | WgmmaFence { .. }
        | WgmmaCommit
        | WgmmaWait { .. }
        | StoreMatrix { .. }
        | SetRegisters { .. }
            if control & PLAIN != 0 =>
        {
            Some(partial("this operation", "all 32 lanes of the warp", "lane"))
        }
        _ => None,
    }
}

/// An atomic that no lane does differently reads as one update, and would be one for each thread.
fn repeated_atomic(inst: &Inst, dependence: Dependence, used: &HashSet<Value>) -> Option<String> {
    let Op::Atomic(_, kind, _) = inst.op else { return None };
    let is_idempotent = matches!(kind, Atomic::Min | Atomic::Max | Atomic::And | Atomic::Or | Atomic::Swap);
    let (group, one) = if dependence == 0 { ("block", "thread") } else { ("warp", "lane") };
    (dependence & LANE == 0 && (!is_idempotent || used.contains(&inst.results[0]))).then(|| {
        format!(
            "every {one} of the {group} would repeat this atomic, on the same element with the same value; to do \
             it once, put it under `if ctx.{one} == 0`, and to do it in each {one}, write the value as `per_thread(x)`"
        )
    })
}

/// The values that arithmetic has made of a load with no barrier since, each with the load's address.
#[derive(Default)]
struct Updates(HashMap<Value, (Place, Value)>);

impl Updates {
    /// Refuses `y[0] += x` where all warps do it alike: each may or may not see the others' stores.
    fn racing(&mut self, kernel: &Kernel, inst: &Inst, dependence: Dependence) -> Option<String> {
        use Binary::*;
        match inst.op {
            Op::Load(place, _) => self.0.extend(inst.results.iter().map(|&it| (it, (place, inst.args[0])))),
            Op::Store(place, _) if dependence == 0 && kernel.contract.threads > LANES => {
                // The barrier pass orders lane code's uses of a tile variable.
                let is_tile =
                    || kernel.locals.iter().any(|(_, it)| it.home.map(Base::Shared) == Some(place.base));
                let updates =
                    inst.args[1..].iter().any(|value| self.0.get(value) == Some(&(place, inst.args[0])));
                let cause = "every thread of the block would update this same element, and their updates race; \
                             to do it once, put it under `if ctx.thread == 0`";
                return (updates && !is_tile()).then(|| cause.to_owned());
            }
            Op::Barrier { .. } => self.0 = HashMap::new(),
            _ if kernel.handles_tiles(inst) => self.0 = HashMap::new(),
            Op::Binary(Add | Sub | Mul | Div | Xor | Shl | Shr)
            | Op::Unary(Unary::Neg)
            | Op::Fma
            | Op::Convert => {
                let source = inst.args.iter().find_map(|arg| self.0.get(arg).copied());
                self.0.extend(source.map(|source| (inst.results[0], source)));
            }
            _ => {}
        }
        None
    }
}

/// Values come first, then locals, then points of control.
type NodeId = usize;

#[derive(Clone, Default)]
struct Node {
    dependence: Dependence,
    /// Where the dependence goes on to, and which of its flags do.
    edges: Vec<(NodeId, Dependence)>,
    /// Whether lanes have exchanged data on the way here, after which nothing is plain.
    mixed: bool,
}

/// The ways out of a block, other than its end, each with the control under which it is taken.
type Exits = HashMap<Exit, NodeId>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Exit {
    Break(Label),
    Continue(Label),
    Return,
}

struct Graph<'k> {
    kernel: &'k Kernel,
    nodes: Vec<Node>,
    definitions: Vec<Option<&'k Inst>>,
    /// Each instruction, with what decides whether a thread reaches it.
    controls: Vec<(&'k Inst, NodeId)>,
}

impl<'k> Graph<'k> {
    fn new(kernel: &'k Kernel) -> Self {
        let nodes = vec![Node::default(); kernel.values.len() + kernel.locals.len()];
        Graph { kernel, nodes, definitions: vec![None; kernel.values.len()], controls: Vec::new() }
    }

    fn node(&mut self) -> NodeId {
        self.nodes.push(Node::default());
        self.nodes.len() - 1
    }

    fn edge(&mut self, from: NodeId, to: NodeId, flags: Dependence) {
        self.nodes[from].edges.push((to, flags));
    }

    fn union(&mut self, parts: impl IntoIterator<Item = NodeId>) -> NodeId {
        let whole = self.node();
        parts.into_iter().for_each(|part| self.edge(part, whole, ALL));
        whole
    }

    fn spread(&mut self) {
        let mut changed: Vec<_> =
            (0..self.nodes.len()).filter(|&id| self.nodes[id].dependence != 0).collect();
        while let Some(from) = changed.pop() {
            for position in 0..self.nodes[from].edges.len() {
                let (to, flags) = self.nodes[from].edges[position];
                let flags = if self.nodes[to].mixed { flags & !PLAIN } else { flags };
                let new = self.nodes[from].dependence & flags & !self.nodes[to].dependence;
                if new != 0 {
                    self.nodes[to].dependence |= new;
                    changed.push(to);
                }
            }
        }
    }

    fn block(&mut self, block: &'k [Inst], mut control: NodeId) -> Exits {
        let mut exits = Exits::new();
        for inst in block {
            self.controls.push((inst, control));
            inst.results.iter().for_each(|result| self.definitions[result.index()] = Some(inst));
            let taken = match inst.op {
                Op::Break(label) => Exits::from([(Exit::Break(label), control)]),
                Op::Continue(label) => Exits::from([(Exit::Continue(label), control)]),
                Op::Return => Exits::from([(Exit::Return, control)]),
                _ if !inst.blocks.is_empty() => self.construct(inst, control),
                _ => {
                    self.data(inst, control);
                    continue;
                }
            };
            if !taken.is_empty() {
                control = self.union(taken.values().copied().chain([control]));
                self.merge(&mut exits, taken);
            }
        }
        exits
    }

    fn merge(&mut self, exits: &mut Exits, more: Exits) {
        for (exit, control) in more {
            let both = self.union(exits.get(&exit).copied().into_iter().chain([control]));
            exits.insert(exit, both);
        }
    }

    /// Returns the exits that lead past the construct's end, where its threads otherwise meet again.
    fn construct(&mut self, inst: &'k Inst, control: NodeId) -> Exits {
        let inside = self.union([control]);
        if let (Op::For { .. }, &[first, end, step]) = (&inst.op, &inst.args[..]) {
            [first, step].iter().for_each(|arg| self.edge(arg.index(), inst.results[0].index(), ALL));
            [end, step].iter().for_each(|arg| self.edge(arg.index(), inside, ALL));
            self.edge(first.index(), inside, self.trips_follow(first, end, step));
        } else {
            inst.args.iter().for_each(|condition| self.edge(condition.index(), inside, ALL));
        }
        let mut exits = Exits::new();
        for block in &inst.blocks {
            let taken = self.block(block, inside);
            self.merge(&mut exits, taken);
        }
        if let Op::Loop(label) | Op::For { label, .. } = inst.op {
            // A thread that has left is missing from the whole of the next round.
            exits.remove(&Exit::Continue(label));
            exits.values().for_each(|&left| self.edge(left, inside, ALL));
        }
        if let Op::Scope(label) | Op::Loop(label) | Op::For { label, .. } = inst.op {
            exits.remove(&Exit::Break(label));
        }
        exits
    }

    /// How far a loop's trip count follows its start. With threads that each take their part of a whole
    /// number of steps, it does not.
    fn trips_follow(&self, first: Value, end: Value, step: Value) -> Dependence {
        let Some(step) = self.known(step).filter(|&step| step > 0) else { return ALL & !PLAIN };
        let whole_steps = self.known(end).is_some_and(|end| end % step == 0)
            || (step.count_ones() == 1 && self.zero_bits(end) >= step.trailing_zeros());
        match self.largest(first) {
            Some(largest) if whole_steps && largest < step => 0,
            _ if self.known(end).is_some_and(|end| end % i128::from(LANES) != 0) => ALL,
            _ => ALL & !PLAIN,
        }
    }

    fn data(&mut self, inst: &Inst, control: NodeId) {
        let local_node = |local: usize| self.kernel.values.len() + local;
        // A tile is the block's, so nothing spreads through one, and a fault is reported once.
        if self.kernel.handles_tiles(inst) {
            return;
        }
        let (sources, targets): (Vec<_>, Vec<_>) = match inst.op {
            Op::Get(local) => (vec![local_node(local.index())], vec![inst.results[0].index()]),
            Op::Set(local) => (vec![inst.args[0].index(), control], vec![local_node(local.index())]),
            Op::Wgmma { ref accumulators, .. } => {
                (Vec::new(), accumulators.iter().map(|local| local_node(local.index())).collect())
            }
            _ => (
                inst.args.iter().map(|v| v.index()).collect(),
                inst.results.iter().map(|v| v.index()).collect(),
            ),
        };
        let mixed =
            matches!(inst.op, Op::Shuffle(_) | Op::Ballot) || sources.iter().any(|&it| self.nodes[it].mixed);
        let (own, flags) = (self.own_dependence(&inst.op), self.passed_on(inst));
        for target in targets {
            self.nodes[target].dependence |= own;
            self.nodes[target].mixed |= mixed;
            for (position, &source) in sources.iter().enumerate() {
                let broadcast = inst.op == Op::Shuffle(Shuffle::Index) && position == 0;
                self.edge(source, target, if broadcast { WARP } else { flags });
            }
        }
    }

    /// How an op's results differ between threads, even given the same args.
    fn own_dependence(&self, op: &Op) -> Dependence {
        let warp = if self.kernel.contract.threads > LANES { WARP } else { 0 };
        match op {
            Op::Context(Context::Warp) => warp,
            Op::Context(Context::Lane) | Op::Elect => LANE | PLAIN,
            Op::Context(Context::Thread) | Op::Atomic(..) => LANE | PLAIN | warp,
            Op::Shuffle(Shuffle::Up | Shuffle::Down) | Op::LoadMatrix { .. } | Op::Mma(_) => LANE,
            Op::Wgmma { .. } => LANE | warp,
            _ => 0,
        }
    }

    /// The flags that an instruction's results take from its args.
    fn passed_on(&self, inst: &Inst) -> Dependence {
        use Binary::*;
        let doubtful = |is: bool| if is { ALL & !PLAIN } else { ALL };
        let &[a, b] = &inst.args[..] else { return if inst.op == Op::Ballot { WARP } else { ALL } };
        let is_lane = self.op(a) == Some(&Op::Context(Context::Lane));
        let numbers_lanes = is_lane || self.op(a) == Some(&Op::Context(Context::Thread));
        let below = |limit: i128| numbers_lanes && self.known(b).is_some_and(|by| by < limit);
        let at_a_warp = |limit: Value, past: i128| match self.known(limit) {
            Some(limit) => limit + past != 0 && (limit + past) % i128::from(LANES) == 0,
            None => past == 0 && self.zero_bits(limit) >= LANES.ilog2(),
        };
        match (&inst.op, self.known(b)) {
            (Op::Binary(Add | Mul | Min | Max | And | Or | Xor), _)
                if let Some(bit) = self.butterfly(a, b).or(self.butterfly(b, a)) =>
            {
                ALL & !bit
            }
            (Op::Binary(And), Some(mask)) if is_lane && mask as u8 & LANE != 0 => mask as u8 & LANE | PLAIN,
            (Op::Binary(Rem), Some(by @ (2 | 4 | 8 | 16))) if is_lane => (by as u8 - 1) | PLAIN,
            (Op::Binary(Div), _) => doubtful(!below(LANES.into())),
            (Op::Binary(Shr), _) => doubtful(!below(LANES.ilog2().into())),
            (Op::Binary(And), _) => doubtful(self.zero_bits(a).max(self.zero_bits(b)) >= LANES.ilog2()),
            (Op::Binary(Sub | Xor), None) => doubtful(true),
            (Op::Compare(Compare::Lt | Compare::Ge), _) => doubtful(at_a_warp(b, 0) || at_a_warp(a, 1)),
            (Op::Compare(Compare::Le | Compare::Gt), _) => doubtful(at_a_warp(b, 1) || at_a_warp(a, 0)),
            _ => ALL,
        }
    }

    /// The lane bit across which `partner` is `value` of another lane.
    fn butterfly(&self, value: Value, partner: Value) -> Option<Dependence> {
        let Inst { op, args, .. } = self.definitions[partner.index()]?;
        let distance =
            (*op == Op::Shuffle(Shuffle::Xor) && args[0] == value).then(|| self.known(args[1]))??;
        (distance.count_ones() == 1).then_some(distance as u8 & LANE)
    }

    /// The largest value of a thread's or lane's number, or of a positive multiple of one.
    fn largest(&self, value: Value) -> Option<i128> {
        let number = |value: Value| match self.op(value)? {
            Op::Context(Context::Thread) => Some(i128::from(self.kernel.contract.threads) - 1),
            Op::Context(Context::Lane) => Some(i128::from(LANES) - 1),
            _ => None,
        };
        let scaled = |a: Value, b: Value| Some(number(a)? * self.known(b).filter(|&factor| factor > 0)?);
        match self.definitions[value.index()]? {
            Inst { op: Op::Binary(Binary::Mul), args, .. } => {
                scaled(args[0], args[1]).or(scaled(args[1], args[0]))
            }
            _ => number(value),
        }
    }

    fn op(&self, value: Value) -> Option<&'k Op> {
        self.definitions[value.index()].map(|inst| &inst.op)
    }

    fn known(&self, value: Value) -> Option<i128> {
        self.kernel.known(value)
    }

    fn zero_bits(&self, value: Value) -> u32 {
        self.kernel.values[value].zero_bits.into()
    }
}
