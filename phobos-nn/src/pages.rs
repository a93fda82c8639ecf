//! The allocator of KV pages. Forked sequences share pages, so each page counts its holders.

use crate::backend::{PAGE, PageId};
use crate::{Error, Result};

pub(crate) struct PagePool {
    holders: Vec<u32>,
    free: Vec<PageId>,
}

impl PagePool {
    pub fn new(pages: usize) -> PagePool {
        PagePool { holders: vec![0; pages], free: (0..pages as PageId).rev().collect() }
    }

    pub fn allocate(&mut self) -> Result<PageId> {
        let page = self.free.pop().ok_or(Error::CacheFull { capacity: self.holders.len() * PAGE })?;
        self.holders[page as usize] = 1;
        Ok(page)
    }

    pub fn share(&mut self, page: PageId) {
        self.holders[page as usize] += 1;
    }

    pub fn is_shared(&self, page: PageId) -> bool {
        self.holders[page as usize] > 1
    }

    pub fn release(&mut self, page: PageId) {
        self.holders[page as usize] -= 1;
        if self.holders[page as usize] == 0 {
            self.free.push(page);
        }
    }
}
