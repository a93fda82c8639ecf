//! Decides how much of a model goes on the device: all of it, all but its experts, or only its first layers.

use phobos_ir::device::Device;

use super::plan::Plan;
use super::{Gpu, memory};
use crate::backend::Backend;
use crate::error::require;
use crate::graph::Graph;
use crate::split::Split;
use crate::{Error, LoadOptions, Result};

fn is_too_large<T>(result: &Result<T>) -> bool {
    matches!(result, Err(Error::OutOfDeviceMemory { .. }))
}

pub(super) fn open<D: Device>(
    device: D,
    graph: &Graph,
    options: &LoadOptions,
    pages: usize,
) -> Result<Box<dyn Backend>> {
    let limit = options.vram_limit.map_or(usize::MAX, |limit| limit as usize);
    let layers = graph.layers();
    let asked = options.cpu_layers.unwrap_or(0);
    require(asked < layers.max(1), || {
        format!("at most {} of this model's layers can be on the CPU, not {asked}", layers - 1)
    })?;

    let open = |cpu_layers: usize, offloads_experts: bool| -> Result<Box<dyn Backend>> {
        let halves = (cpu_layers > 0).then(|| graph.cut(cpu_layers));
        let own = halves.as_ref().map_or(graph, |[first, _]| first);
        let plan = Plan::new(own, offloads_experts)?;
        memory::refuse_if_too_large(&device, limit, &plan, pages, options)?;
        let gpu = Box::new(Gpu::new(device.clone(), plan, limit, options, pages)?);
        let Some([_, rest]) = halves else { return Ok(gpu) };
        Ok(Box::new(Split::new(gpu, &rest, options, pages)?))
    };
    let mut backend = open(asked, options.expert_cache.is_some());
    if options.forbids_offload {
        return backend;
    }
    if is_too_large(&backend) && graph.has_experts() && options.expert_cache.is_none() {
        backend = open(asked, true);
    }
    if !is_too_large(&backend) || options.cpu_layers.is_some() {
        return backend;
    }

    let room = limit.min(device.free_bytes()?.saturating_sub(memory::RESERVE_BYTES));
    let needs = |cpu_layers| {
        Plan::new(&graph.cut(cpu_layers)[0], true).map(|plan| memory::estimate(&plan, device.info(), pages))
    };
    let choices = Vec::from_iter(1..layers);
    for &cpu_layers in
        &choices[choices.partition_point(|&choice| needs(choice).is_ok_and(|bytes| bytes > room))..]
    {
        let split = open(cpu_layers, true);
        if !is_too_large(&split) {
            return split.inspect(|_| {
                log::warn!("the model does not fit the card, so {cpu_layers} of its {layers} layers will run on the CPU");
            });
        }
    }
    backend
}
