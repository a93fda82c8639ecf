//! Records launches as a graph, or where the driver refuses that, as a list.
//!
//! It is built node by node. To capture a stream would be shorter, but the host program could then not
//! synchronise the context meanwhile: both its call and the capture would fail.

use std::cell::Cell;
use std::marker::PhantomData;
use std::mem;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};

use cudarc::driver::sys::{self, CUgraph, CUgraphExec, CUgraphNode, CUresult};
use phobos_ir::device::{DeviceError, Function, Launch, Memory, Result};
use phobos_ir::{Contract, env};

use crate::driver::{Context, Owned, check, failure};
use crate::{CudaFunction, CudaMemory, CudaStream, function};

const ACTION: &str = "record a graph";

/// How a card's launches are recorded.
#[derive(Debug)]
pub(crate) struct Recorder {
    /// Off, or refused by the driver, a recording is replayed launch by launch.
    uses_graphs: AtomicBool,
    /// Whether a kernel that waits for its predecessor itself may start before that has finished.
    overlap: bool,
}

/// Recorded launches.
#[derive(Debug)]
pub struct CudaGraph {
    executable: Option<Executable>,
    /// They also keep the kernels loaded.
    launches: Vec<Launch<CudaFunction>>,
    /// The driver does not lock graphs, so only one thread may use this at a time.
    _not_sync: PhantomData<Cell<()>>,
}

#[derive(Debug)]
struct Executable {
    graph: Owned<CUgraphExec>,
    _grid_state: Option<CudaMemory>,
}

impl Recorder {
    pub fn new(overlap: bool) -> Self {
        Self { uses_graphs: env::GRAPHS.flag(true).into(), overlap }
    }

    pub fn record(&self, context: &Arc<Context>, launches: &[Launch<CudaFunction>]) -> CudaGraph {
        // One graph's failure, for want of memory perhaps, does not speak for the next.
        let executable = self
            .uses_graphs
            .load(Ordering::Relaxed)
            .then(|| Executable::new(context, launches, self.overlap));
        let executable = executable.and_then(|made| made.inspect_err(warn).ok());
        CudaGraph { executable, launches: launches.to_vec(), _not_sync: PhantomData }
    }

    pub fn replay(&self, context: &Arc<Context>, stream: &CudaStream, recording: &CudaGraph) -> Result<()> {
        if let Some(Executable { graph, .. }) = &recording.executable
            && self.uses_graphs.load(Ordering::Relaxed)
        {
            const ACTION: &str = "replay a graph";
            // SAFETY: both are alive, and the recording keeps its kernels loaded.
            match context.status(|| unsafe { sys::cuGraphLaunch(graph.raw(), stream.0.raw()) }) {
                // Only after a refusal is it certain that nothing was queued.
                status @ (CUresult::CUDA_ERROR_NOT_SUPPORTED | CUresult::CUDA_ERROR_NOT_PERMITTED) => {
                    warn(&failure(ACTION, status));
                    self.uses_graphs.store(false, Ordering::Relaxed);
                }
                status => return check(ACTION, status),
            }
        }
        recording.launches.iter().try_for_each(|launch| function::launch(context, stream, launch))
    }
}

fn warn(cause: &DeviceError) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| log::warn!("kernels will be launched one by one, which is slower: {cause}"));
}

impl Executable {
    fn new(context: &Arc<Context>, launches: &[Launch<CudaFunction>], overlap: bool) -> Result<Self> {
        let has_barrier = launches.iter().any(|launch| launch.function().contract().grid_barrier);
        let grid_state = has_barrier.then(|| function::new_grid_state(context)).transpose()?;
        let mut chain = Chain::new(context)?;
        for launch in launches.iter().filter(|launch| !launch.grid().contains(&0)) {
            let contract = launch.function().contract();
            let state = grid_state.as_ref().filter(|_| contract.grid_barrier).map(|it| it.region().address());
            state.into_iter().try_for_each(|state| chain.clear_grid_state(state))?;
            let may_overlap = overlap && contract.dependent && !contract.cooperative && state.is_none();
            chain.launch(launch, state, may_overlap)?;
        }
        Ok(Self { graph: chain.instantiate()?, _grid_state: grid_state })
    }
}

/// A graph in which each node follows the one that was added before it.
struct Chain<'a> {
    context: &'a Arc<Context>,
    graph: Owned<CUgraph>,
    last: Option<CUgraphNode>,
}

impl<'a> Chain<'a> {
    fn new(context: &'a Arc<Context>) -> Result<Self> {
        // SAFETY: the two calls are a pair.
        let graph = unsafe { Owned::new(context, |raw| sys::cuGraphCreate(raw, 0), sys::cuGraphDestroy) };
        Ok(Self { context, graph: graph.map_err(|status| failure(ACTION, status))?, last: None })
    }

    fn clear_grid_state(&mut self, address: u64) -> Result<()> {
        let width = Contract::GRID_STATE_BYTES;
        let fill = sys::CUDA_MEMSET_NODE_PARAMS {
            dst: address,
            pitch: width,
            value: 0,
            elementSize: 1,
            width,
            height: 1,
        };
        let mut node = null_mut();
        // SAFETY: the state is as long as this, and lives as long as the graph.
        self.context.call(ACTION, || unsafe {
            sys::cuGraphAddMemsetNode(&mut node, self.graph.raw(), null(), 0, &fill, self.context.raw())
        })?;
        self.append(node, false)
    }

    fn launch(
        &mut self,
        launch: &Launch<CudaFunction>,
        grid_state: Option<u64>,
        overlap: bool,
    ) -> Result<()> {
        let (contract, grid, graph) = (launch.function().contract(), launch.grid(), self.graph.raw());
        let mut node = null_mut();
        function::with_parameters(self.context, launch, grid_state, |parameters| {
            let kernel = sys::CUDA_KERNEL_NODE_PARAMS {
                func: launch.function().entry(),
                gridDimX: grid[0],
                gridDimY: grid[1],
                gridDimZ: grid[2],
                blockDimX: contract.threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: contract.shared_bytes,
                kernelParams: parameters,
                extra: null_mut(),
                kern: null_mut(),
                ctx: null_mut(),
            };
            // SAFETY: the launch has a value for each parameter of the contract, and the driver copies them.
            unsafe { sys::cuGraphAddKernelNode_v2(&mut node, graph, null(), 0, &kernel) }
        })?;
        if contract.cooperative {
            // SAFETY: the value is plain data, and the node is the graph's.
            self.context.call(ACTION, || unsafe {
                let mut value: sys::CUlaunchAttributeValue = mem::zeroed();
                value.cooperative = 1;
                let attribute = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
                sys::cuGraphKernelNodeSetAttribute(node, attribute, &value)
            })?;
        }
        self.append(node, overlap)
    }

    /// Only two kernels may `overlap`.
    fn append(&mut self, node: CUgraphNode, overlap: bool) -> Result<()> {
        let (Some(previous), graph) = (self.last.replace(node), self.graph.raw()) else { return Ok(()) };
        let early = sys::CUgraphEdgeData {
            from_port: sys::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8,
            to_port: 0,
            type_: sys::CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as u8,
            reserved: [0; 5],
        };
        // SAFETY: both nodes are the graph's.
        self.context.call(ACTION, || unsafe {
            if overlap {
                sys::cuGraphAddDependencies_v2(graph, &previous, &node, &early, 1)
            } else {
                sys::cuGraphAddDependencies(graph, &previous, &node, 1)
            }
        })
    }

    fn instantiate(self) -> Result<Owned<CUgraphExec>> {
        let (context, stream) = (self.context, CudaStream::new(self.context, 0)?);
        // SAFETY: the first two calls are a pair, and every handle is alive.
        unsafe {
            let instantiate = |raw| sys::cuGraphInstantiateWithFlags(raw, self.graph.raw(), 0);
            let executable = Owned::new(context, instantiate, sys::cuGraphExecDestroy)
                .map_err(|status| failure(ACTION, status))?;
            // Otherwise the first replay would pay for this.
            context.call("upload a graph", || sys::cuGraphUpload(executable.raw(), stream.0.raw()))?;
            context.call("upload a graph", || sys::cuStreamSynchronize(stream.0.raw()))?;
            Ok(executable)
        }
    }
}
