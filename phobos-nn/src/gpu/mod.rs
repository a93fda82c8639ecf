//! The backend that runs a graph as Phobos kernels, on a card or in the simulator.
//!
//! `plan` fuses the graph into stages, `routes` names the kernels that run them, `memory` and `weights`
//! set the device up, and `launches` makes a pass's launches. A pass of a few rows is recorded once and
//! replayed, with only its `brief` changing.

mod brief;
mod kernels;
mod launches;
mod memory;
mod plan;
mod report;
mod requests;
mod routes;
#[cfg(all(test, feature = "jit"))]
mod tests;
mod weights;

use std::collections::HashMap;

use phobos_cuda::{Arena, Cuda};
use phobos_ir::device::{Device, DeviceError, Memory as _, Region};
use phobos_ir::env;
use phobos_ir::sim::Simulator;

use self::brief::Brief;
use self::kernels::Kernels;
use self::launches::{Launcher, Launches};
use self::memory::{HEAD_ROWS, Resident, page_bytes};
use self::plan::{Buffer, Plan};
pub use self::requests::kernel_requests;
use self::routes::DECODE_ROWS;
use self::weights::{Geometry, Uploader};
use crate::backend::{Backend, Batch, Output, PageId, Want};
use crate::graph::Graph;
use crate::{Error, LoadOptions, Memory, Progress, Result};

/// Readies `graph`, with `pages` KV pages, on `options.device`: a card or the simulator, never `Auto`.
///
/// [`Error::DeviceUnavailable`] is the one error after which `Auto` goes on to the CPU.
pub(crate) fn open(
    graph: &Graph,
    options: &LoadOptions,
    pages: usize,
    progress: &dyn Fn(Progress),
) -> Result<Box<dyn Backend>> {
    Ok(match &options.device {
        crate::Device::Simulator { chip } => {
            let chip = chip.parse().map_err(|error| Error::InvalidArgument(format!("{error}")))?;
            Box::new(Gpu::new(Simulator::new(chip), graph, options, pages, progress)?)
        }
        crate::Device::Cuda(index) => {
            Box::new(Gpu::new(Cuda::new(*index)?, graph, options, pages, progress)?)
        }
        other => return Err(Error::Internal(format!("`{other}` is not a GPU"))),
    })
}

impl From<DeviceError> for Error {
    fn from(error: DeviceError) -> Error {
        match error {
            DeviceError::Unavailable(cause) => Error::DeviceUnavailable(cause),
            DeviceError::OutOfMemory { requested, free } => {
                Error::OutOfDeviceMemory { needed: requested as u64, available: free as u64 }
            }
            _ => Error::Device(error.to_string()),
        }
    }
}

struct Gpu<D: Device> {
    /// Passes of a few rows, by their number and what they want.
    recorded: HashMap<(usize, Want), D::Graph>,
    plan: Plan,
    kernels: Kernels<D>,
    resident: Resident<D>,
    host_brief: D::Pinned,
    host_logits: D::Pinned,
    stream: D::Stream,
    device: D,
    reports_passes: bool,
    reports_memory: bool,
}

impl<D: Device> Gpu<D> {
    fn new(
        device: D,
        graph: &Graph,
        options: &LoadOptions,
        pages: usize,
        progress: &dyn Fn(Progress),
    ) -> Result<Self> {
        let plan = Plan::new(graph)?;
        let limit = options.vram_limit.map_or(usize::MAX, |limit| limit as usize);
        // Saves compiling for a model that plainly does not fit.
        let needed = graph.weight_bytes().saturating_add(graph.kv_bytes(pages * crate::backend::PAGE));
        let available = limit.min(device.free_bytes()?) as u64;
        if needed > available {
            return Err(Error::OutOfDeviceMemory { needed, available });
        }

        let kernels = Kernels::load(&device, routes::variants(&plan, device.info().chip), progress)?;
        let geometries =
            plan.parts.iter().map(|part| Geometry::new(part, &kernels)).collect::<Result<Vec<_>>>()?;
        let resident =
            Resident::allocate(Arena::new(&device).limit(limit), device.info(), &plan, &geometries, pages)?;
        let logits = resident.scratch.rows(Buffer::Logits, HEAD_ROWS, plan.outputs(&plan.head));
        let gpu = Gpu {
            recorded: HashMap::new(),
            host_brief: device.allocate_pinned(resident.scratch.brief.bytes())?,
            host_logits: device.allocate_pinned(logits.bytes())?,
            stream: device.stream()?,
            reports_passes: env::PASS_REPORT.flag(false),
            reports_memory: env::VRAM.flag(false),
            plan,
            kernels,
            resident,
            device,
        };

        let Gpu { device, stream, kernels, resident, .. } = &gpu;
        let landing =
            resident.whole_scratch.part(0, geometries.iter().map(Geometry::chunk_bytes).max().unwrap_or(0));
        Uploader { device, stream, kernels, landing }.upload(
            &gpu.plan,
            &geometries,
            &resident.weights,
            progress,
        )?;
        // Kernels read past the rows and positions in use, and count arrivals from zero.
        for &region in resident.caches.iter().chain([&resident.whole_scratch]) {
            device.fill(stream, region, 0)?;
        }
        device.synchronize(stream)?;
        Ok(gpu)
    }

    fn launches(
        &self,
        brief: &Brief,
        build: impl FnOnce(&mut Launcher<D>) -> Result<()>,
    ) -> Result<Launches<D::Function>> {
        let mut launcher =
            Launcher::new(&self.plan, &self.kernels, &self.resident, self.device.info(), brief);
        build(&mut launcher)?;
        Ok(launcher.finish())
    }

    /// A few rows, with the head applied to all of them so that the launches do not depend on which are wanted.
    fn decode_launches(&self, brief: &Brief, rows: usize, want: Want) -> Result<Launches<D::Function>> {
        self.launches(brief, |launcher| {
            launcher.body(rows, 0)?;
            if want != Want::Nothing {
                launcher.head(Buffer::Residual, rows)?;
            }
            if want == Want::Greedy { launcher.greedy(0..rows) } else { Ok(()) }
        })
    }

    fn decode(
        &mut self,
        brief: &Brief,
        used: usize,
        batch: &Batch,
        want: Want,
        output: &mut Output,
    ) -> Result<()> {
        let rows = batch.rows.len();
        if !self.recorded.contains_key(&(rows, want)) {
            let graph = self.device.record(&self.decode_launches(brief, rows, want)?.all)?;
            self.recorded.insert((rows, want), graph);
        }
        if self.reports_passes {
            self.send_brief(used)?;
            report::tally(&self.device, &self.stream, rows, &[&self.decode_launches(brief, rows, want)?])?;
        }
        self.send_brief(used)?;
        self.device.replay(&self.stream, &self.recorded[&(rows, want)])?;
        self.collect(brief, want, rows, batch.wanted.iter().map(|&row| row as usize), 0, output)
    }

    fn prompt(
        &self,
        brief: &Brief,
        used: usize,
        runs: usize,
        batch: &Batch,
        want: Want,
        output: &mut Output,
    ) -> Result<()> {
        let (rows, wanted) = (batch.rows.len(), batch.wanted.len());
        let groups = || (0..wanted).step_by(HEAD_ROWS).map(|first| first..wanted.min(first + HEAD_ROWS));
        let body = self.launches(brief, |launcher| launcher.body(rows, runs))?;
        let head = |group: std::ops::Range<usize>| {
            self.launches(brief, |launcher| {
                launcher.select(rows, group.clone())?;
                launcher.head(Buffer::Selected, group.len())?;
                if want == Want::Greedy { launcher.greedy(group) } else { Ok(()) }
            })
        };
        let heads = groups().map(head).collect::<Result<Vec<_>>>()?;
        if self.reports_passes {
            self.send_brief(used)?;
            report::tally(
                &self.device,
                &self.stream,
                rows,
                &std::iter::once(&body).chain(&heads).collect::<Vec<_>>(),
            )?;
        }

        let launch = |launches: &Launches<_>| {
            launches.all.iter().try_for_each(|launch| self.device.launch(&self.stream, launch))
        };
        self.send_brief(used)?;
        launch(&body)?;
        for (group, head) in groups().zip(&heads) {
            launch(head)?;
            self.collect(brief, want, group.len(), 0..group.len(), group.start, output)?;
        }
        if heads.is_empty() { self.collect(brief, want, 0, 0..0, 0, output) } else { Ok(()) }
    }

    fn send_brief(&self, words: usize) -> Result<()> {
        let [to, from] = [self.resident.scratch.brief, self.host_brief.region()]
            .map(|buffer| Brief::region(buffer, 0..words));
        Ok(self.device.copy(&self.stream, to, from)?)
    }

    /// Waits for a head of `computed` rows, and adds the `chosen` ones to `output`. The first of them has
    /// place `first_answer` in the brief.
    fn collect(
        &self,
        brief: &Brief,
        want: Want,
        computed: usize,
        chosen: impl Iterator<Item = usize>,
        first_answer: usize,
        output: &mut Output,
    ) -> Result<()> {
        let fetch = |host: &D::Pinned, from: Region| {
            self.device.copy(&self.stream, host.region().part(0, from.bytes()), from)
        };
        let pitch = self.plan.outputs(&self.plan.head);
        if want == Want::Logits {
            fetch(&self.host_logits, self.resident.scratch.rows(Buffer::Logits, computed, pitch))?;
        }
        fetch(&self.host_brief, Brief::region(self.resident.scratch.brief, 0..brief.best.end))?;
        self.device.synchronize(&self.stream)?;

        let words: &[u32] = bytemuck::cast_slice(&self.host_brief);
        if words[brief.failed.start] != 0 {
            return Err(Error::Device("a kernel gave up waiting for its data".into()));
        }
        let logits: &[f32] = bytemuck::cast_slice(&self.host_logits);
        for row in chosen {
            match want {
                Want::Logits => {
                    output.logits.extend_from_slice(&logits[row * pitch..][..self.plan.vocabulary])
                }
                _ => output.tokens.push(brief.token(words, first_answer + row)?),
            }
        }
        Ok(())
    }
}

impl<D: Device> Backend for Gpu<D> {
    fn run(&mut self, batch: &Batch, want: Want, output: &mut Output) -> Result<()> {
        match want {
            Want::Logits => output.logits.clear(),
            Want::Greedy => output.tokens.clear(),
            Want::Nothing => {}
        }
        if self.reports_memory {
            log::info!("{} MiB of device memory are free", self.device.free_bytes()? >> 20);
        }
        let brief = Brief::new(batch.rows.len());
        let (used, runs) = brief.write(batch, bytemuck::cast_slice_mut(&mut self.host_brief))?;
        let result = match batch.rows.len() <= DECODE_ROWS {
            true => self.decode(&brief, used, batch, want, output),
            false => self.prompt(&brief, used, runs, batch, want, output),
        };
        // The next pass rewrites the brief, which work that was queued before a failure may still read.
        result.inspect_err(|_| _ = self.device.synchronize(&self.stream))
    }

    fn max_rows(&self) -> usize {
        self.resident.max_rows
    }

    fn copy_page(&mut self, from: PageId, to: PageId) -> Result<()> {
        for (cache, &heads) in self.resident.caches.iter().zip(&self.plan.kv_layers) {
            let page = |id: PageId| cache.part(id as usize * page_bytes(heads), page_bytes(heads));
            self.device.copy(&self.stream, page(to), page(from))?;
        }
        Ok(())
    }

    fn memory(&self) -> Memory {
        self.resident.usage
    }

    fn describe(&self) -> String {
        format!("{} ({})", self.device.info().name, self.device.info().chip)
    }
}

impl<D: Device> Drop for Gpu<D> {
    /// Memory must outlive the work that uses it.
    fn drop(&mut self) {
        if let Err(error) = self.device.synchronize(&self.stream) {
            log::debug!("the device's last work failed: {error}");
        }
    }
}
