//! What went wrong in a kernel, and how it is put into words.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::Function;
use super::block::Block;
use super::clock::{History, Stamp, Via};
use super::grid::block_index;
use super::lanes::{LANES, Mask};
use super::program::Program;
use super::shadow::Hazard;
use super::warp::State;
use crate::Diagnostic;
use crate::device::{DeviceError, Launch};
use crate::ir::Base;

/// A deadlock's report names this many blocks for each place where warps wait.
const BLOCKS_SHOWN: usize = 4;

/// A fault in the step that a warp is running.
pub(super) struct Fault {
    pub lane: usize,
    pub cause: String,
    /// The byte at fault, from the start of its tensor or buffer.
    pub byte: Option<(Base, isize)>,
    /// The access that this one conflicts with.
    pub earlier: Option<(Hazard, Stamp)>,
}

pub(super) type Outcome<T = ()> = Result<T, Box<Fault>>;

impl Fault {
    /// A fault of the first of `lanes`.
    #[cold]
    pub fn new(lanes: Mask, cause: impl Into<String>) -> Box<Fault> {
        Box::new(Fault {
            lane: lanes.trailing_zeros() as usize % LANES,
            cause: cause.into(),
            byte: None,
            earlier: None,
        })
    }
}

/// The warps of each block that wait at one step, for one thing.
type Waiters = BTreeMap<(u32, String), BTreeMap<[u32; 3], Vec<usize>>>;

/// Why a launch stopped.
pub(super) enum Failure {
    Thread { block: [u32; 3], thread: usize, step: u32, fault: Fault },
    Block { block: [u32; 3], step: Option<u32>, cause: &'static str },
    Deadlock { waiters: Waiters, unstarted: usize },
}

impl Failure {
    pub fn in_warp(block: &Block, warp: usize, fault: Fault) -> Self {
        let (thread, step) = (warp * LANES + fault.lane, block.warps[warp].counter as u32 - 1);
        Failure::Thread { block: block.state.index, thread, step, fault }
    }

    pub fn deadlock(resident: &[Block], unstarted: usize) -> Self {
        let mut waiters = Waiters::new();
        for (block, warp) in resident.iter().flat_map(|block| block.warps.iter().map(move |w| (block, w))) {
            let what = match warp.state {
                State::AtBarrier(id) => format!("waiting at barrier {id}"),
                State::AtMbarrier { index, .. } => {
                    format!("waiting on an mbarrier with {}", block.state.mbarriers[index].describe())
                }
                State::Polling(_) => "spinning on memory that nothing writes".to_owned(),
                State::Ready | State::Exited => continue,
            };
            let blocks = waiters.entry((warp.counter as u32 - 1, what)).or_default();
            blocks.entry(block.state.index).or_default().push(warp.index);
        }
        Failure::Deadlock { waiters, unstarted }
    }

    /// The error for the last launch that `history` has of `chain`.
    pub fn report(self, chain: &[Launch<Function>], history: &History) -> DeviceError {
        let program = &chain[history.first_blocks.len() - 1].function().program;
        let kernel = format!("kernel `{}`", program.kernel.contract.name);
        DeviceError::Failed(match self {
            Failure::Thread { block, thread, step, fault } => {
                let message = format!("{kernel}, block {block:?}, thread {thread}: {}", fault.cause);
                let earlier = fault.earlier.map(|(hazard, stamp)| earlier(hazard, stamp, chain, history));
                render(program, Some(step), message) + &earlier.unwrap_or_default()
            }
            Failure::Block { block, step, cause } => {
                render(program, step, format!("{kernel}, block {block:?}: {cause}"))
            }
            Failure::Deadlock { waiters, unstarted } => {
                let mut text = format!("{kernel}: deadlock");
                if unstarted != 0 {
                    _ = write!(text, ", with {unstarted} more blocks that do not fit the device");
                }
                for ((step, what), blocks) in waiters {
                    let name = |(block, warps)| format!("block {block:?}, warps {warps:?}");
                    let mut names: Vec<_> = blocks.iter().take(BLOCKS_SHOWN).map(name).collect();
                    if blocks.len() > BLOCKS_SHOWN {
                        names.push(format!("{} more blocks", blocks.len() - BLOCKS_SHOWN));
                    }
                    let message = format!("{what}: {}", names.join("; "));
                    _ = write!(text, "\n{}", render(program, Some(step), message));
                }
                text
            }
        })
    }
}

fn render(program: &Program, step: Option<u32>, message: String) -> String {
    let span = step.map_or(program.kernel.span, |step| program.spans[step as usize]);
    program.kernel.sources.render(&Diagnostic::new(span, message)).to_string()
}

/// The first thread of those that made an access, in a block of so many.
pub(super) fn thread_of(stamp: Stamp, threads: u32) -> usize {
    let warp = usize::from(stamp.agent) % (threads as usize).div_ceil(LANES);
    warp * LANES + stamp.lanes.trailing_zeros() as usize
}

/// The other half of a conflict, on lines of its own.
fn earlier(hazard: Hazard, stamp: Stamp, chain: &[Launch<Function>], history: &History) -> String {
    let launch = history.launch_of(stamp.block);
    let program = &chain[launch].function().program;
    let contract = &program.kernel.contract;
    let thread = thread_of(stamp, contract.threads);
    let warp = thread / LANES;
    let who = match stamp.via {
        Via::AsyncCopy => format!("an async copy of thread {thread}"),
        Via::BulkCopy => "a bulk copy".to_owned(),
        Via::Wgmma => format!("a wgmma of warp {warp}"),
        Via::Plain | Via::ReadOnly | Via::Ordered | Via::Atomic => format!("thread {thread}"),
    };
    let block = block_index(chain[launch].grid(), stamp.block - history.first_blocks[launch]);
    let why = match (hazard, stamp.via) {
        _ if !history.is_running(stamp.block) => {
            format!(" of the earlier launch `{}`, which may still be running", contract.name)
        }
        (Hazard::Race, Via::AsyncCopy | Via::BulkCopy | Via::Wgmma) => {
            ", which may still be in flight".into()
        }
        (Hazard::Race, _) => ", and nothing orders the two".into(),
        _ => String::new(),
    };
    let verb = if stamp.wrote { "written" } else { "read" };
    format!(
        "\n{}",
        render(program, Some(stamp.step), format!("it is {verb} by {who} in block {block:?}{why}"))
    )
}
