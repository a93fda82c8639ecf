//! Fails a chosen launch, for tests of what the host does next.

use super::queue::Work;
use super::{Simulator, Stream};
use crate::device::{DeviceError, Region, Result};

#[derive(Clone, Copy)]
pub(super) struct Sabotage {
    /// How many launches run before it.
    after: usize,
    /// Whether the host hears of it at its next wait, and not from the call that launches.
    is_late: bool,
}

impl Simulator {
    /// Fails one launch after so many others, those of graphs included. Returns whether the last such failure
    /// was still to come.
    #[doc(hidden)]
    pub fn fail_launch(&self, after: Option<usize>, is_late: bool) -> bool {
        let next = after.map(|after| Sabotage { after, is_late });
        std::mem::replace(&mut self.machine().sabotage, next).is_some()
    }
}

impl super::Machine {
    /// Queues `work` as far as the launch that is to fail.
    pub(super) fn submit_or_fail(&mut self, Stream(stream): &Stream, work: Work) -> Result<()> {
        let launches = work.launches();
        let Some(Sabotage { after, is_late }) = self.sabotage.take_if(|it| it.after < launches.len()) else {
            self.sabotage.iter_mut().for_each(|it| it.after -= launches.len());
            self.submit(stream, work);
            return Ok(());
        };
        self.submit(stream, Work::Graph(launches[..after].into()));
        if !is_late {
            return Err(DeviceError::Failed("a launch was made to fail".into()));
        }
        // Nothing is allocated there, so the stream fails and drops what follows.
        self.submit(stream, Work::Fill { to: Region::new(0, 1), byte: 0 });
        Ok(())
    }
}
