//! Remembers who last touched each part of a memory, and decides what is a race.

use std::ops::Range;

use super::clock::{History, Stamp, Via, View};
use super::lanes::{Mask, lanes_of};

const PAGE_BYTES: usize = 256;

/// The widest access. Longer operations are checked in pieces of this size.
pub(super) const PIECE: usize = 16;

/// An access that is being checked.
#[derive(Clone, Copy)]
pub(super) struct Accessor<'a> {
    pub view: &'a View,
    pub history: &'a History,
    /// The lanes that issue it.
    pub lanes: Mask,
    /// What it leaves behind.
    pub stamp: Stamp,
}

/// Why an access conflicts with an earlier one.
#[derive(Clone, Copy)]
pub(super) enum Hazard {
    Race,
    /// A read-only load meets data that was written while its kernel may have been running.
    NotReadOnly,
    /// A bulk copy or `wgmma` meets an ordinary write, or a bulk copy overwrites what an ordinary access read,
    /// with no `FenceAsync` in between.
    Unfenced,
}

type Checked = Result<(), (Hazard, Stamp)>;

impl Accessor<'_> {
    #[inline(always)]
    fn unordered(&self, earlier: &Stamp) -> Mask {
        self.view.unordered(earlier, self.lanes, self.history)
    }

    /// Strong accesses may meet within a launch. Between launches that means a missing wait, unless one is
    /// an atomic: a counter may be shared on purpose.
    #[inline]
    fn may_meet(&self, earlier: &Stamp) -> bool {
        let vias = [self.stamp.via, earlier.via];
        vias.iter().all(|via| via.is_strong())
            && (vias.contains(&Via::Atomic) || self.history.is_running(earlier.block))
    }

    /// Whether each lane comes after one of the lanes that made a write.
    #[inline(always)]
    pub fn sees(&self, write: &Stamp) -> bool {
        let sees = |lane: usize| self.view.unordered(write, 1 << lane, self.history) != write.lanes;
        write.lanes == 0 || self.unordered(write) != write.lanes || lanes_of(self.lanes).all(sees)
    }

    #[inline(always)]
    fn check_proxy(&self, write: &Stamp, shared: bool) -> Checked {
        if self.crosses_proxies(write, shared) && !self.view.is_proxied(write, self.lanes) {
            return Err((Hazard::Unfenced, *write));
        }
        Ok(())
    }

    /// Whether this access is in the async proxy, and an earlier one to shared memory was in the generic proxy.
    #[inline(always)]
    fn crosses_proxies(&self, earlier: &Stamp, shared: bool) -> bool {
        self.stamp.via.is_async_proxy() && shared && earlier.lanes != 0 && !earlier.via.is_async_proxy()
    }

    /// Ranks earlier accesses by how much it takes to order them.
    fn distance(&self, earlier: &Stamp) -> u8 {
        match earlier.block == self.view.block {
            true => u8::from(earlier.agent != self.view.threads),
            false => 2 + u8::from(!self.history.is_running(earlier.block)),
        }
    }
}

#[derive(Clone, Copy, Default)]
struct LastWrite {
    stamp: Stamp,
    /// Several warps stored these same bits in no order, so a reader may rely on any of them.
    repeated: bool,
}

/// What the next write must come after, besides the last: the latest other access, and the most
/// distant one that the latest does not follow.
type Others = [Stamp; 2];

struct Cell<'a> {
    write: &'a mut LastWrite,
    others: &'a mut Others,
}

impl Cell<'_> {
    #[inline(always)]
    fn note(&mut self, stamp: Stamp, by: &Accessor) {
        let [latest, distant] = &mut *self.others;
        if latest.same_moment(&stamp) {
            latest.lanes |= stamp.lanes;
            return;
        }
        if by.unordered(latest) != 0
            && (by.distance(latest) >= by.distance(distant) || by.unordered(distant) == 0)
        {
            *distant = *latest;
        }
        *latest = stamp;
    }

    /// Whether the accessor follows a strong read that saw this cell's strong write.
    fn was_observed(&self, by: &Accessor) -> bool {
        let saw = |read: &Stamp| read.via.is_strong() && !read.wrote && by.sees(read);
        self.write.stamp.via.is_strong() && self.others.iter().any(saw)
    }

    #[inline(always)]
    fn read(&mut self, by: &Accessor, shared: bool) -> Checked {
        let write = &self.write.stamp;
        if write.lanes != 0 {
            let repeated = self.write.repeated && by.history.is_running(write.block);
            if !(by.sees(write) || by.may_meet(write) || repeated || self.was_observed(by)) {
                return Err((Hazard::Race, *write));
            }
            if by.stamp.via == Via::ReadOnly && !by.history.has_finished(write.block, false) {
                return Err((Hazard::NotReadOnly, *write));
            }
            by.check_proxy(write, shared)?;
        }
        self.note(by.stamp, by);
        Ok(())
    }

    #[inline]
    fn write(&mut self, by: &Accessor, shared: bool, same_bits: impl Fn() -> bool) -> Checked {
        let earlier = self.write.stamp;
        let unordered = if by.may_meet(&earlier) { 0 } else { by.unordered(&earlier) };
        if (unordered != 0 || self.write.repeated) && by.history.is_running(earlier.block) && same_bits() {
            if earlier.same_moment(&by.stamp) {
                self.write.stamp.lanes |= by.stamp.lanes;
            } else {
                self.write.repeated = true;
                self.note(by.stamp, by);
            }
            return Ok(());
        }
        if unordered != 0 && !self.was_observed(by) {
            return Err((Hazard::Race, Stamp { lanes: unordered, ..earlier }));
        }
        for other in &*self.others {
            let lanes = by.unordered(other);
            if lanes != 0 && !by.may_meet(other) {
                return Err((Hazard::Race, Stamp { lanes, ..*other }));
            }
        }
        by.check_proxy(&earlier, shared)?;
        // An mbarrier does not hold a bulk copy back until earlier loads have finished.
        for other in self.others.iter().filter(|other| by.crosses_proxies(other, shared)) {
            let lanes = by.view.unproxied(other, by.lanes);
            if lanes != 0 {
                return Err((Hazard::Unfenced, Stamp { lanes, ..*other }));
            }
        }
        // The next strong write need not follow this one, so it must meet the plain accesses itself.
        let strong = by.stamp.via.is_strong();
        for other in self.others.iter_mut().filter(|other| !strong || other.via.is_strong()) {
            *other = Stamp::default();
        }
        if strong && !earlier.via.is_strong() && earlier.lanes != 0 {
            self.others[1] = earlier;
        }
        *self.write = LastWrite { stamp: by.stamp, repeated: false };
        Ok(())
    }
}

/// Cells as wide as the narrowest access that the page has seen.
struct Page {
    number: usize,
    cell_shift: u32,
    writes: Vec<LastWrite>,
    /// Empty while no cell has been read or written twice, as with most of a kernel's output.
    others: Vec<Others>,
}

impl Page {
    #[inline(always)]
    fn cell(&mut self, index: usize) -> Cell<'_> {
        if self.others.is_empty() {
            self.others = vec![Others::default(); self.writes.len()];
        }
        Cell { write: &mut self.writes[index], others: &mut self.others[index] }
    }
}

/// Repeats each cell, to make it several narrower ones.
fn split<T: Copy>(cells: &[T], shift: u32) -> Vec<T> {
    (0..cells.len() << shift).map(|index| cells[index >> shift]).collect()
}

pub(super) struct Shadow {
    shared: bool,
    /// For each page of memory, its place in `pages` plus one, or 0 if it is untouched.
    places: Vec<u32>,
    pages: Vec<Page>,
}

impl Shadow {
    pub fn new(bytes: usize, shared: bool) -> Self {
        Self { shared, places: vec![0; bytes.div_ceil(PAGE_BYTES)], pages: Vec::new() }
    }

    /// Forgets every access, once all are ordered before whatever comes next.
    pub fn clear(&mut self) {
        self.pages.drain(..).for_each(|page| self.places[page.number] = 0);
    }

    /// The page and cells of an aligned access of up to [`PIECE`] bytes.
    #[inline(always)]
    fn cells(&mut self, at: usize, bytes: usize) -> (&mut Page, Range<usize>) {
        let (number, shift) = (at / PAGE_BYTES, bytes.trailing_zeros());
        let place = self.places[number] as usize;
        if place == 0 || self.pages[place - 1].cell_shift > shift {
            self.refine(number, shift);
        }
        let page = &mut self.pages[self.places[number] as usize - 1];
        let first = (at % PAGE_BYTES) >> page.cell_shift;
        let cells = first..first + (bytes >> page.cell_shift);
        (page, cells)
    }

    #[cold]
    fn refine(&mut self, number: usize, cell_shift: u32) {
        if let Some(place) = self.places[number].checked_sub(1) {
            let page = &mut self.pages[place as usize];
            let by = page.cell_shift - cell_shift;
            *page =
                Page { number, cell_shift, writes: split(&page.writes, by), others: split(&page.others, by) };
        } else {
            let writes = vec![LastWrite::default(); PAGE_BYTES >> cell_shift];
            self.pages.push(Page { number, cell_shift, writes, others: Vec::new() });
            self.places[number] = self.pages.len() as u32;
        }
    }

    #[inline(always)]
    pub fn read(&mut self, at: usize, bytes: usize, by: &Accessor) -> Checked {
        let shared = self.shared;
        let (page, cells) = self.cells(at, bytes);
        for index in cells {
            page.cell(index).read(by, shared)?;
        }
        Ok(())
    }

    /// `change` has the bytes before and after, for a write that may repeat another.
    #[inline(always)]
    pub fn write(&mut self, at: usize, bytes: usize, change: Option<[&[u8]; 2]>, by: &Accessor) -> Checked {
        let shared = self.shared;
        let (page, cells) = self.cells(at, bytes);
        let width = 1 << page.cell_shift;
        for (part, index) in cells.enumerate() {
            if page.others.is_empty() && page.writes[index].stamp.lanes == 0 {
                page.writes[index].stamp = by.stamp;
                continue;
            }
            let same = |[old, new]: [&[u8]; 2]| old[part * width..][..width] == new[part * width..][..width];
            page.cell(index).write(by, shared, || change.is_some_and(same))?;
        }
        Ok(())
    }
}
