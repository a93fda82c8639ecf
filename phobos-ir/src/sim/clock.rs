//! Happens-before, by vector clocks.
//!
//! Every access is made by an *agent* of a block, at one of that agent's *epochs*. A warp is four
//! agents: its threads, whose epoch advances at each release; and its `cp.async` copies, `wgmma`s and
//! stores of boxes, each a group to an epoch. An mbarrier is the agent of the bulk copies that it
//! counts, a phase to an epoch. So an asynchronous operation stays unordered with everything, its
//! own thread included, until a wait makes its epoch known.
//!
//! Clocks have an entry for each warp rather than each thread, and tell lanes apart by masks. Where
//! a mask cannot say exactly what is known it says more, which may hide a race but never invents one.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::lanes::{ALL_LANES, LANES, Mask, lanes_of};

pub(super) type Agent = u16;

/// Blocks are numbered through a whole chain of dependent launches.
pub(super) type BlockSerial = u32;

/// How memory was reached.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Via {
    #[default]
    Plain,
    ReadOnly,
    /// An `Ordered` load or store, or the use of an mbarrier.
    Ordered,
    Atomic,
    AsyncCopy,
    BulkCopy,
    Wgmma,
}

impl Via {
    /// Whether this is what the PTX manual calls a strong access.
    #[inline]
    pub fn is_strong(self) -> bool {
        matches!(self, Via::Ordered | Via::Atomic)
    }

    /// Whether the PTX manual puts this access in the async proxy. The others are in the generic proxy.
    #[inline]
    pub fn is_async_proxy(self) -> bool {
        matches!(self, Via::BulkCopy | Via::Wgmma)
    }
}

/// One access, or the same access by several lanes. With no lanes it stands for none.
#[derive(Clone, Copy, Default)]
pub(super) struct Stamp {
    pub block: BlockSerial,
    pub epoch: u32,
    pub lanes: Mask,
    pub step: u32,
    pub agent: Agent,
    pub via: Via,
    pub wrote: bool,
}

impl Stamp {
    #[inline]
    pub fn same_moment(&self, other: &Stamp) -> bool {
        (self.block, self.epoch, self.agent, self.via, self.wrote)
            == (other.block, other.epoch, other.agent, other.via, other.wrote)
    }
}

/// What is known of one agent: every lane up to epoch `all`, and `lanes` up to epoch `some`.
#[derive(Clone, Copy, Default, PartialEq)]
struct Time {
    all: u32,
    some: u32,
    lanes: Mask,
}

impl Time {
    #[inline]
    fn merged(self, other: Time) -> Time {
        let all = self.all.max(other.all);
        let ahead = |time: Time| if time.some > all { time.lanes } else { 0 };
        Time { all, some: self.some.max(other.some), lanes: ahead(self) | ahead(other) }
    }
}

/// What is known of one block, by agent.
#[derive(Clone, Default)]
pub(super) struct Times(Vec<Time>);

impl Times {
    #[inline(always)]
    fn known_lanes(&self, stamp: &Stamp) -> Mask {
        match self.0.get(usize::from(stamp.agent)) {
            Some(time) if time.all >= stamp.epoch => ALL_LANES,
            Some(time) if time.some >= stamp.epoch => time.lanes,
            _ => 0,
        }
    }

    pub fn learn(&mut self, agent: Agent, epoch: u32, lanes: Mask) {
        self.grow(usize::from(agent) + 1);
        let time = &mut self.0[usize::from(agent)];
        *time = time.merged(Time { all: if lanes == ALL_LANES { epoch } else { 0 }, some: epoch, lanes });
    }

    fn grow(&mut self, agents: usize) {
        self.0.resize(agents.max(self.0.len()), Time::default());
    }

    fn merge(&mut self, other: &Times) {
        self.grow(other.0.len());
        self.0.iter_mut().zip(&other.0).for_each(|(time, &other)| *time = time.merged(other));
    }

    fn covers(&self, other: &Times) -> bool {
        self.0.len() >= other.0.len() && self.0.iter().zip(&other.0).all(|(&a, &b)| a.merged(b) == a)
    }
}

/// What is known of any number of blocks. It is empty in most kernels, and shared until it changes.
#[derive(Clone, Default)]
pub(super) struct GridTimes(Option<Rc<BTreeMap<BlockSerial, Rc<Times>>>>);

impl GridTimes {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    fn of(&self, block: BlockSerial) -> Option<&Rc<Times>> {
        self.0.as_ref()?.get(&block)
    }

    fn merge_block(&mut self, block: BlockSerial, times: &Rc<Times>) {
        if self.of(block).is_some_and(|known| Rc::ptr_eq(known, times) || known.covers(times)) {
            return;
        }
        let known =
            Rc::make_mut(self.0.get_or_insert_default()).entry(block).or_insert_with(|| times.clone());
        if times.covers(known) {
            *known = times.clone();
        } else {
            Rc::make_mut(known).merge(times);
        }
    }

    pub fn merge(&mut self, other: &GridTimes) {
        match (&self.0, &other.0) {
            (None, _) => self.0.clone_from(&other.0),
            (Some(mine), Some(theirs)) if !Rc::ptr_eq(mine, theirs) => {
                theirs.iter().for_each(|(&block, times)| self.merge_block(block, times));
            }
            _ => {}
        }
    }
}

/// Everything that synchronisation within a block passes on.
#[derive(Clone, Default)]
pub(super) struct Clock {
    pub own_block: Times,
    other_blocks: GridTimes,
    /// What fences have put in order, for a later relaxed write to release.
    fenced: GridTimes,
    /// What relaxed reads have found released, for a later fence to acquire.
    observed: GridTimes,
    /// What `FenceAsync` has ordered before bulk copies and `wgmma`.
    proxied: Times,
    /// Whether this comes after a `WaitForPrevious`.
    pub waited: bool,
}

impl Clock {
    pub fn merge(&mut self, other: &Clock) {
        self.own_block.merge(&other.own_block);
        self.other_blocks.merge(&other.other_blocks);
        self.fenced.merge(&other.fenced);
        self.observed.merge(&other.observed);
        self.proxied.merge(&other.proxied);
        self.waited |= other.waited;
    }

    /// Becomes a copy of `other`, without allocating.
    pub fn assign(&mut self, other: &Clock) {
        self.own_block.0.clone_from(&other.own_block.0);
        self.other_blocks = other.other_blocks.clone();
        self.fenced = other.fenced.clone();
        self.observed = other.observed.clone();
        self.proxied.0.clone_from(&other.proxied.0);
        self.waited = other.waited;
    }
}

/// Where the running launch stands in its chain.
#[derive(Default)]
pub(super) struct History {
    /// The first block of each launch so far, the running one last.
    pub first_blocks: Vec<BlockSerial>,
    /// For each earlier launch, whether it is sure to have finished when the running one starts.
    pub done_at_start: Vec<bool>,
    /// The same, once a `WaitForPrevious` has returned.
    pub done_after_wait: Vec<bool>,
}

impl History {
    pub fn launch_of(&self, block: BlockSerial) -> usize {
        self.first_blocks.partition_point(|&first| first <= block).saturating_sub(1)
    }

    #[inline]
    pub fn is_running(&self, block: BlockSerial) -> bool {
        self.first_blocks.last().is_some_and(|&first| first <= block)
    }

    pub fn has_finished(&self, block: BlockSerial, waited: bool) -> bool {
        let done = if waited { &self.done_after_wait } else { &self.done_at_start };
        !self.is_running(block) && done[self.launch_of(block)]
    }
}

/// What one warp knows.
#[derive(Default)]
pub(super) struct View {
    pub block: BlockSerial,
    /// The agents of the warp's threads, `cp.async` copies, `wgmma`s and stores of boxes.
    pub threads: Agent,
    pub copies: Agent,
    pub wgmmas: Agent,
    pub stores: Agent,
    pub epoch: u32,
    /// For each lane, how many of its groups of copies it has waited for.
    pub groups_done: [u32; LANES],
    /// What every lane knows.
    all: Clock,
    /// What `some_lanes` have learnt besides, since the warp last synchronised.
    some: Clock,
    some_lanes: Mask,
}

impl View {
    pub const AGENTS_PER_WARP: Agent = 4;

    pub fn new(block: BlockSerial, warp: Agent, warps: Agent) -> Self {
        let [copies, wgmmas, stores] = [1, 2, 3].map(|kind| kind * warps + warp);
        Self { block, threads: warp, copies, wgmmas, stores, epoch: 1, ..Self::default() }
    }

    /// The lanes of `stamp` whose access is not ordered before what all of `lanes` do now.
    #[inline(always)]
    pub fn unordered(&self, stamp: &Stamp, lanes: Mask, history: &History) -> Mask {
        if stamp.lanes == 0 {
            return 0;
        }
        if stamp.block != self.block {
            return self.unordered_elsewhere(stamp, lanes, history);
        }
        let mut unknown = stamp.lanes & !self.all.own_block.known_lanes(stamp);
        if unknown == 0 {
            return 0;
        }
        if lanes & !self.some_lanes == 0 {
            unknown &= !self.some.own_block.known_lanes(stamp);
        }
        let copied = || self.groups_done[lanes.trailing_zeros() as usize % LANES] >= stamp.epoch;
        let own = stamp.agent == self.threads || (stamp.agent == self.copies && copied());
        if own && lanes & lanes.wrapping_sub(1) == 0 { unknown & !lanes } else { unknown }
    }

    fn unordered_elsewhere(&self, stamp: &Stamp, lanes: Mask, history: &History) -> Mask {
        self.clocks(lanes & !self.some_lanes == 0).fold(stamp.lanes, |unknown, clock| {
            if unknown == 0 || history.has_finished(stamp.block, clock.waited) {
                return 0;
            }
            unknown & !clock.other_blocks.of(stamp.block).map_or(0, |times| times.known_lanes(stamp))
        })
    }

    fn clocks(&self, with_some: bool) -> impl Iterator<Item = &Clock> {
        std::iter::once(&self.all).chain(with_some.then_some(&self.some))
    }

    /// What any of `lanes` knows.
    fn clocks_of(&self, lanes: Mask) -> impl Iterator<Item = &Clock> {
        self.clocks(lanes & self.some_lanes != 0)
    }

    /// The lanes of `stamp` with no `FenceAsync` between their access to shared memory and `lanes`.
    pub fn unproxied(&self, stamp: &Stamp, lanes: Mask) -> Mask {
        self.clocks_of(lanes).fold(stamp.lanes, |left, clock| left & !clock.proxied.known_lanes(stamp))
    }

    /// Whether a `FenceAsync` lies between `lanes` and any of the lanes that made a write, which all stored the same.
    pub fn is_proxied(&self, write: &Stamp, lanes: Mask) -> bool {
        self.unproxied(write, lanes) != write.lanes
    }

    pub fn has_waited(&self, lanes: Mask) -> bool {
        self.clocks_of(lanes).any(|clock| clock.waited)
    }

    /// The clock that takes whatever `lanes` learn.
    pub fn clock_mut(&mut self, lanes: Mask) -> &mut Clock {
        if lanes == ALL_LANES {
            return &mut self.all;
        }
        self.some_lanes |= lanes;
        &mut self.some
    }

    /// Adds the accesses of `lanes` to `times`, and ends the epoch.
    fn close_epoch(&mut self, lanes: Mask, times: &mut Times) {
        times.learn(self.threads, self.epoch, lanes);
        if let Some(groups @ 1..) = lanes_of(lanes).map(|lane| self.groups_done[lane]).max() {
            times.learn(self.copies, groups, lanes);
        }
        self.epoch += 1;
    }

    /// Adds all that `lanes` know and have done to `into`.
    pub fn release(&mut self, lanes: Mask, into: &mut Clock) {
        self.clocks_of(lanes).for_each(|clock| into.merge(clock));
        self.close_epoch(lanes, &mut into.own_block);
    }

    /// Takes the clock of a barrier that the whole warp has released into.
    pub fn leave_barrier(&mut self, clock: &Clock) {
        self.all.assign(clock);
        self.forget_some();
    }

    pub fn sync_warp(&mut self) {
        if self.some_lanes != 0 {
            self.all.merge(&self.some);
            self.forget_some();
        }
        let mut times = std::mem::take(&mut self.all.own_block);
        self.close_epoch(ALL_LANES, &mut times);
        self.all.own_block = times;
    }

    fn forget_some(&mut self) {
        if std::mem::take(&mut self.some_lanes) != 0 {
            self.some.assign(&Clock::default());
        }
    }

    fn block_times(&mut self, lanes: Mask) -> Times {
        let mut times = Times::default();
        self.clocks_of(lanes).for_each(|clock| times.merge(&clock.own_block));
        self.close_epoch(lanes, &mut times);
        times
    }

    fn gather(&self, lanes: Mask, part: impl Fn(&Clock) -> &GridTimes) -> GridTimes {
        let mut gathered = GridTimes::default();
        self.clocks_of(lanes).for_each(|clock| gathered.merge(part(clock)));
        gathered
    }

    /// What a strong write by `lanes` leaves at its address: all they know if it releases, and
    /// otherwise what came before a fence.
    pub fn publish(&mut self, lanes: Mask, releases: bool) -> GridTimes {
        if !releases {
            return self.gather(lanes, |clock| &clock.fenced);
        }
        let mut known = self.gather(lanes, |clock| &clock.other_blocks);
        known.merge_block(self.block, &Rc::new(self.block_times(lanes)));
        known
    }

    /// A strong read by `lanes` finds what was published at its address.
    pub fn observe(&mut self, lanes: Mask, published: &GridTimes, acquires: bool) {
        let block = self.block;
        let clock = self.clock_mut(lanes);
        if !acquires {
            return clock.observed.merge(published);
        }
        clock.other_blocks.merge(published);
        if let Some(times) = published.of(block) {
            clock.own_block.merge(times);
        }
    }

    pub fn fence(&mut self, lanes: Mask) {
        let observed = self.gather(lanes, |clock| &clock.observed);
        self.observe(lanes, &observed, true);
        let known = self.publish(lanes, true);
        self.clock_mut(lanes).fenced.merge(&known);
    }

    pub fn fence_async(&mut self, lanes: Mask) {
        let times = self.block_times(lanes);
        self.clock_mut(lanes).proxied.merge(&times);
    }
}
