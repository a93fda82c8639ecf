//! Lowers tiles to the scalars that each thread holds.
//!
//! [`plan`] settles every layout before anything is emitted, so a tile changes layout only where two
//! needs really differ. The other modules each lower one kind of op.

mod boxes;
mod dot;
mod emit;
mod lower;
mod ping_pong;
mod pipeline;
mod plan;
mod reduce;
mod ring;
mod scratch;
mod warpgroup;
mod window;

use std::collections::HashMap;
use std::rc::Rc;

use super::{shared_memory, size};
use crate::Diagnostic;
use crate::ir::{Builder, Holder, Kernel, Local, Value, Variable, walk};
use crate::layout::{Index, Layout, transpose};
use plan::{Plan, Staging};
use scratch::Scratch;

/// Buffers for each operand of a pipelined loop, unless the kernel asks otherwise.
const DEFAULT_BUFFERS: u32 = 3;

/// The same with `wgmma`, which goes on reading a buffer during the next round.
const WARPGROUP_BUFFERS: u32 = 4;

/// More buffers than this hide no more latency.
const MAX_BUFFERS: u32 = 8;

pub(super) fn run(kernel: &mut Kernel) -> Result<(), Diagnostic> {
    let mut has_tiles = false;
    walk(&kernel.body, &mut |inst| has_tiles |= kernel.handles_tiles(inst));
    if !has_tiles {
        return Ok(());
    }
    let mut plan = Plan::new(kernel, true)?;
    let mut attempt = fit(kernel, &plan)?;
    // What `wgmma` reads shares its bytes with nothing, so `mma.sync` may fit where that does not.
    if !attempt.fits && plan.uses_warpgroups() {
        plan = Plan::new(kernel, false)?;
        attempt = fit(kernel, &plan)?;
    }
    let Attempt { lowered, buffers, used, .. } = attempt;
    let asked = kernel.attributes.pipeline_depth;
    if let Some(asked) = asked.filter(|&asked| asked > used.max(1)) {
        let (name, chip) = (&kernel.contract.name, kernel.contract.chip);
        let cause = match used {
            _ if buffers < asked.min(MAX_BUFFERS) => "no more fit in shared memory",
            0 => "no `for` loop has a load that feeds only a `dot` and can be issued early",
            MAX_BUFFERS => "that is the limit",
            _ => "its loads pass through registers, which more buffers do not help",
        };
        log::warn!("`{name}` has {} of the {asked} buffers of its @pipeline on {chip}: {cause}", used.max(1));
    }
    *kernel = lowered;
    kernel.tally.pipeline_buffers = used;
    Ok(())
}

struct Attempt {
    lowered: Kernel,
    /// The buffers that a loop could have for an operand, and the most that one took.
    buffers: u32,
    used: u32,
    fits: bool,
}

/// Each try has fewer buffers. If even the last does not fit, placement will say so.
fn fit(kernel: &Kernel, plan: &Plan) -> Result<Attempt, Diagnostic> {
    let mut buffers = match kernel.attributes.pipeline_depth {
        Some(1) => 0,
        Some(asked) => asked.min(MAX_BUFFERS),
        None if plan.uses_warpgroups() => WARPGROUP_BUFFERS,
        None => DEFAULT_BUFFERS,
    };
    loop {
        let (mut lowered, used) = lower(kernel, plan, buffers);
        size::check_values(&lowered)?;
        let fits = shared_memory::run(&mut lowered).is_ok();
        if fits || used == 0 {
            return Ok(Attempt { lowered, buffers, used, fits });
        }
        buffers = used - 1;
    }
}

/// Returns the thread IR, and the most buffers that one of its loops has for an operand.
fn lower(kernel: &Kernel, plan: &Plan, buffers: u32) -> (Kernel, u32) {
    let mut lowered = kernel.clone();
    let mut lowering = Lowering {
        b: Builder::new(&mut lowered),
        plan,
        buffers_allowed: buffers,
        buffers_used: 0,
        scalars: HashMap::new(),
        tiles: HashMap::new(),
        locals: HashMap::new(),
        staged: HashMap::new(),
        patterns: HashMap::new(),
        rings: Vec::new(),
    };
    lowering.b.open();
    lowering.block(&kernel.body);
    let body = lowering.b.close();
    lowering.set_up_rings();
    body.into_iter().for_each(|inst| lowering.b.push(inst));
    let used = lowering.buffers_used;
    lowering.b.kernel.variables =
        kernel.variables.iter().filter_map(|it| lowering.in_registers(it)).collect();
    lowering.b.finish();
    (lowered, used)
}

/// One thread's share of a tile, by register. Those past the tile's edge hold anything.
#[derive(Clone)]
struct Tile {
    layout: Rc<Layout>,
    values: Vec<Value>,
}

impl Tile {
    fn from_fn(layout: Rc<Layout>, element: impl FnMut(Index) -> Value) -> Tile {
        Tile { values: layout.registers().map(element).collect(), layout }
    }

    fn at(&self, index: Index) -> Value {
        self.values[self.layout.register_of(index)]
    }

    fn map(&self, change: impl FnMut(Value) -> Value) -> Tile {
        Tile { layout: self.layout.clone(), values: self.values.iter().copied().map(change).collect() }
    }

    fn transposed(&self) -> Tile {
        Tile::from_fn(self.layout.transposed().into(), |index| self.at(transpose(index)))
    }
}

struct Lowering<'k> {
    b: Builder<'k>,
    plan: &'k Plan<'k>,
    /// With none, no loop is pipelined.
    buffers_allowed: u32,
    buffers_used: u32,
    /// What stands for the results of `TileScalar`. Other scalars keep their values.
    scalars: HashMap<Value, Value>,
    tiles: HashMap<Value, Tile>,
    locals: HashMap<Local, Vec<Local>>,
    staged: HashMap<(Value, Staging), Scratch>,
    patterns: HashMap<window::PatternKey, u32>,
    rings: Vec<ring::Ring>,
}

impl Lowering<'_> {
    /// The variable in thread IR. `None` for a tile that is never in registers as a whole.
    fn in_registers(&self, variable: &Variable) -> Option<Variable> {
        let is_tile = |&holder: &Holder| self.b.kernel.type_held(holder).shape.is_some();
        let (holders, layout) = match variable.holders[..] {
            _ if !variable.holders.iter().any(is_tile) => {
                let scalar = |&holder: &Holder| match holder {
                    Holder::Value(value) => Holder::Value(self.scalar(value)),
                    local => local,
                };
                (variable.holders.iter().map(scalar).collect(), None)
            }
            [Holder::Value(value)] => {
                let Tile { layout, values } = self.tiles.get(&value)?;
                (values.iter().copied().map(Holder::Value).collect(), Some(layout.clone()))
            }
            [Holder::Local(local)] => {
                let registers = self.locals.get(&local)?.iter().copied().map(Holder::Local);
                (registers.collect(), Some(self.plan.local_layout(local)))
            }
            _ => return None,
        };
        Some(Variable { holders, layout: layout.as_deref().cloned(), ..variable.clone() })
    }
}
