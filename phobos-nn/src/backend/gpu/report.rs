//! The tally of `PHOBOS_PASS_REPORT`: where a pass's device time goes, kernel by kernel.
//!
//! An event between two launches would stop them overlapping, and cost more than a small stage does. So
//! each kernel's launches, one for each layer, are recorded as a graph of their own and timed together.

use std::fmt::Write;
use std::time::Duration;

use phobos_ir::device::{Device, Function, Launch};

use super::launches::Launches;
use crate::Result;

/// Runs the launches out of order, which spoils the activations but nothing that outlasts the pass.
pub(super) fn tally<D: Device>(
    device: &D,
    stream: &D::Stream,
    rows: usize,
    pass: &[&Launches<D::Function>],
) -> Result<()> {
    let mut groups: Vec<(&str, Vec<Launch<D::Function>>)> = Vec::new();
    for (&stage, launch) in pass.iter().flat_map(|launches| launches.stages.iter().zip(&launches.all)) {
        let contract = launch.function().contract();
        match groups
            .iter_mut()
            .find(|(known, group)| *known == stage && group[0].function().contract() == contract)
        {
            Some((_, group)) => group.push(launch.clone()),
            None => groups.push((stage, vec![launch.clone()])),
        }
    }

    let time = |launches: &[Launch<D::Function>]| -> Result<Duration> {
        let graph = device.record(launches)?;
        device.replay(stream, &graph)?;
        let start = device.mark(stream)?;
        device.replay(stream, &graph)?;
        let end = device.mark(stream)?;
        device.wait(&end)?;
        Ok(device.elapsed(&start, &end)?)
    };
    let micros = |time: Duration| time.as_secs_f64() * 1e6;
    let mut table = format!("pass of {rows} rows\n");
    table +=
        "stage    kernel            launches blocks threads regs spill  shared occupancy  us each  us in all";
    for (stage, group) in &groups {
        let (function, total) = (group[0].function(), micros(time(group)?));
        let (contract, resources) = (function.contract(), function.resources());
        let resident_threads = resources.blocks_per_sm * contract.threads;
        _ = write!(
            table,
            "\n{stage:8} {:17} {:8} {:6} {:7} {:4} {:5} {:7} {:8}% {:8.2} {total:10.1}",
            contract.name,
            group.len(),
            group[0].grid().iter().product::<u32>(),
            contract.threads,
            resources.registers,
            resources.local_bytes,
            contract.shared_bytes,
            100 * resident_threads / contract.chip.sm_threads(),
            total / group.len() as f64,
        );
    }
    let whole: Vec<_> = pass.iter().flat_map(|launches| launches.all.iter().cloned()).collect();
    log::info!("{table}\nthe whole pass, in order: {:.1} us", micros(time(&whole)?));
    Ok(())
}
