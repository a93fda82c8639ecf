//! Runs configurations on the caller's tensors, each from the same contents.

use std::time::Duration;

use phobos_ir::device::{Device, Launch, Memory, Region, Result};

pub(super) struct Rig<'a, D: Device> {
    device: &'a D,
    stream: &'a D::Stream,
    /// Each tensor that may be written, with a copy of what it held.
    saved: Vec<(Region, D::Memory)>,
}

impl<'a, D: Device> Rig<'a, D> {
    pub fn new(device: &'a D, stream: &'a D::Stream, written: impl Iterator<Item = Region>) -> Result<Self> {
        let saved = written.map(|region| Ok((region, device.allocate(region.bytes())?)));
        let saved: Vec<(Region, D::Memory)> = saved.collect::<Result<_>>()?;
        saved.iter().try_for_each(|(region, copy)| device.copy(stream, copy.region(), *region))?;
        device.synchronize(stream)?;
        Ok(Self { device, stream, saved })
    }

    fn queue_restore(&self) -> Result<()> {
        self.saved.iter().try_for_each(|(region, copy)| self.device.copy(self.stream, *region, copy.region()))
    }

    pub fn restore(&self) -> Result<()> {
        self.queue_restore()?;
        self.device.synchronize(self.stream)
    }

    pub fn run(&self, launch: &Launch<D::Function>) -> Result<()> {
        self.queue_restore()?;
        self.device.launch(self.stream, launch)?;
        self.device.synchronize(self.stream)
    }

    pub fn read(&self, region: Region, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.resize(region.bytes(), 0);
        self.device.read(self.stream, bytes, region)
    }

    /// The median time of each launch. They take turns, so that a drifting clock favours none.
    pub fn race(&self, launches: &[&Launch<D::Function>], rounds: usize) -> Result<Vec<Duration>> {
        let mut marks = Vec::new();
        for launch in launches.iter().cycle().take(rounds * launches.len()) {
            self.queue_restore()?;
            let start = self.device.mark(self.stream)?;
            self.device.launch(self.stream, launch)?;
            marks.push((start, self.device.mark(self.stream)?));
        }
        self.device.synchronize(self.stream)?;
        let mut times = vec![Vec::new(); launches.len()];
        for (index, (start, end)) in marks.iter().enumerate() {
            times[index % launches.len()].push(self.device.elapsed(start, end)?);
        }
        Ok(times.iter_mut().map(|times| *times.select_nth_unstable(rounds / 2).1).collect())
    }
}
