//! The allocator of KV pages and of state slots. Forked sequences share both, so each counts its holders.

pub(super) struct Pool {
    holders: Vec<u32>,
    free: Vec<u32>,
}

impl Pool {
    pub fn new(size: usize) -> Pool {
        Pool { holders: vec![0; size], free: (0..size as u32).rev().collect() }
    }

    pub fn size(&self) -> usize {
        self.holders.len()
    }

    pub fn available(&self) -> usize {
        self.free.len()
    }

    /// Adds the next id.
    pub fn grow(&mut self) {
        self.free.push(self.holders.len() as u32);
        self.holders.push(0);
    }

    /// One must be available.
    pub fn allocate(&mut self) -> u32 {
        let id = self.free.pop().expect("room was checked");
        self.holders[id as usize] = 1;
        id
    }

    pub fn share(&mut self, id: u32) {
        self.holders[id as usize] += 1;
    }

    pub fn is_shared(&self, id: u32) -> bool {
        self.holders[id as usize] > 1
    }

    pub fn in_use(&self) -> impl Iterator<Item = u32> {
        (0..).zip(&self.holders).filter(|&(_, &holders)| holders > 0).map(|(id, _)| id)
    }

    pub fn release(&mut self, id: u32) {
        self.holders[id as usize] -= 1;
        if self.holders[id as usize] == 0 {
            self.free.push(id);
        }
    }
}
