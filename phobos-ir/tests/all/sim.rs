//! The simulator as a `Device`, and the bench that its other tests share.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytemuck::Pod;
use phobos_ir::device::{Code, Device, DeviceError, Function as _, Launch, Memory as _};
use phobos_ir::sim::{Function, Memory, Simulator, Stream};
use phobos_ir::{Argument, Chip, ParameterKind, Request, Scalar};

pub struct Bench {
    pub device: Simulator,
    pub stream: Stream,
}

impl Bench {
    pub fn on(device: Simulator) -> Self {
        Self { stream: device.stream().unwrap(), device }
    }

    pub fn new(chip: Chip) -> Self {
        Self::on(Simulator::new(chip))
    }

    pub fn load(&self, request: Request) -> Function {
        let kernel = request.lower(self.device.info().chip).unwrap_or_else(|error| panic!("{error}"));
        self.device.load(&Code::Ir(Arc::new(kernel))).unwrap()
    }

    pub fn upload<T: Pod>(&self, values: &[T]) -> Memory {
        let memory = self.device.allocate(size_of_val(values)).unwrap();
        self.device.write(&self.stream, memory.region(), bytemuck::cast_slice(values)).unwrap();
        memory
    }

    pub fn download<T: Pod>(&self, memory: &Memory) -> Result<Vec<T>, DeviceError> {
        let mut values = vec![T::zeroed(); memory.region().bytes() / size_of::<T>()];
        self.device.read(&self.stream, bytemuck::cast_slice_mut(&mut values), memory.region())?;
        Ok(values)
    }

    /// Queues a kernel whose parameters are tensors of one dimension.
    pub fn launch(&self, function: &Function, tensors: &[&Memory], blocks: u32) {
        self.device.launch(&self.stream, &bind(function, tensors, blocks)).unwrap();
    }

    /// Runs one block of a kernel from `inputs` to a last tensor of `count` elements.
    pub fn compute<T: Pod>(&self, request: Request, inputs: &[&[u8]], count: usize) -> Vec<T> {
        let inputs: Vec<_> = inputs.iter().map(|bytes| self.upload(bytes)).collect();
        let output = self.device.allocate(count * size_of::<T>()).unwrap();
        self.launch(&self.load(request), &inputs.iter().chain([&output]).collect::<Vec<_>>(), 1);
        self.download(&output).unwrap_or_else(|error| panic!("{error}"))
    }
}

pub fn bind(function: &Function, tensors: &[&Memory], blocks: u32) -> Launch<Function> {
    let arguments = function.contract().parameters.iter().zip(tensors).map(|(parameter, memory)| {
        assert!(matches!(parameter.kind, ParameterKind::Tensor { .. }));
        let length = memory.region().bytes() / parameter.element.bytes() as usize;
        Argument::tensor(memory.region(), parameter.element, &[length])
    });
    Launch::new(function, &arguments.collect::<Vec<_>>(), Some([blocks, 1, 1])).unwrap()
}

pub fn source(text: &str) -> Request {
    Request::text("test.ph", text)
}

/// Checks that `error` gives `cause`, and points at exactly the lines of `text` that end in `// !`.
#[track_caller]
pub fn assert_blames(error: &DeviceError, cause: &str, text: &str) {
    let DeviceError::Failed(message) = error else { panic!("{error:?}") };
    let marked: BTreeSet<_> =
        (1..).zip(text.lines()).filter(|(_, l)| l.ends_with("// !")).map(|m| m.0).collect();
    let line = |rest: &str| rest.split(':').next().unwrap().parse::<usize>().unwrap();
    let blamed: BTreeSet<_> = message.split("--> test.ph:").skip(1).map(line).collect();
    assert!(message.contains(cause) && message.contains('^'), "expected `{cause}` in:\n{message}");
    assert_eq!(blamed, marked, "{message}");
}

const INCREMENT: &str = "
@launch(64)
kernel increment(x: tensor<i32>[N], y: tensor<i32>[N]) {
  let i = ctx.block.x * 64 + ctx.thread
  y[i] = x[i] + 1 // !
}";

#[test]
fn a_fault_names_its_kernel_block_and_thread_and_the_device_goes_on() {
    let bench = Bench::new(Chip::SM_75);
    let function = bench.load(source(INCREMENT));
    let (x, y) = (bench.upload(&[4; 127]), bench.upload(&[0; 127]));
    bench.launch(&function, &[&x, &y], 2);
    let error = bench.device.synchronize(&bench.stream).unwrap_err();
    let cause = "kernel `increment`, block [1, 0, 0], thread 63: overrun: 4 bytes at byte 508 of `x`";
    assert_blames(&error, cause, INCREMENT);

    bench.launch(&function, &[&x, &y], 1);
    assert_eq!(bench.download::<i32>(&y).unwrap()[..64], [5; 64]);
}

#[test]
fn a_failure_stays_on_its_own_stream() {
    let bench = Bench::new(Chip::SM_75);
    let other = bench.device.stream().unwrap();
    let (x, y) = (bench.upload(&[4; 8]), bench.upload(&[0; 8]));
    bench.launch(&bench.load(source(INCREMENT)), &[&x, &y], 1);
    bench.device.synchronize(&other).unwrap();
    assert!(bench.device.synchronize(&bench.stream).is_err());
    bench.device.synchronize(&bench.stream).unwrap();
}

#[test]
fn a_graph_replays_its_launches_in_order() {
    let bench = Bench::new(Chip::SM_90);
    let function = bench.load(source(INCREMENT));
    let (x, y) = (bench.upload(&[0; 128]), bench.device.allocate(512).unwrap());
    let launches =
        [bind(&function, &[&x, &y], 2), bind(&function, &[&x, &x], 0), bind(&function, &[&y, &x], 2)];
    let graph = bench.device.record(&launches).unwrap();
    assert!(bench.device.take_launched().is_empty());
    (0..3).for_each(|_| bench.device.replay(&bench.stream, &graph).unwrap());
    assert_eq!(bench.download::<i32>(&x).unwrap(), [6; 128]);
    assert_eq!(bench.device.take_launched(), ["increment"; 6]);
}

#[test]
fn a_launch_must_meet_the_contract_and_lie_in_live_memory() {
    let bench = Bench::new(Chip::SM_80);
    let function = bench.load(source(INCREMENT));
    let (x, y) = (bench.upload(&[0; 64]), bench.upload(&[0; 64]));
    let tensor = |memory: &Memory, length| Argument::tensor(memory.region(), Scalar::I32, &[length]);
    let error = Launch::new(&function, &[tensor(&x, 64), tensor(&y, 32)], Some([1; 3])).unwrap_err();
    assert!(matches!(error, DeviceError::Contract(_)), "{error}");

    let launch = bind(&function, &[&x, &y], 1);
    drop(x);
    bench.device.launch(&bench.stream, &launch).unwrap();
    let error = bench.device.synchronize(&bench.stream).unwrap_err().to_string();
    assert!(error.contains("`x` is not in allocated memory"), "{error}");
}

#[test]
fn code_for_another_chip_or_for_a_card_is_refused() {
    let kernel = source(INCREMENT).lower(Chip::SM_90).unwrap();
    let ptx = Code::Ptx { text: String::new(), contract: kernel.contract.clone() };
    assert!(Simulator::new(Chip::SM_90).load(&ptx).unwrap_err().to_string().contains("not PTX"));
    let error = Simulator::new(Chip::SM_75).load(&Code::Ir(Arc::new(kernel))).unwrap_err();
    assert!(error.to_string().contains("compiled for sm_90"), "{error}");
}

#[test]
fn memory_runs_out_and_comes_back() {
    let device = Simulator::new(Chip::SM_86).memory_bytes(1000);
    let first = device.allocate(700).unwrap();
    assert_eq!(first.region().address() % 256, 0);
    assert!(matches!(device.allocate(301), Err(DeviceError::OutOfMemory { requested: 301, free: 300 })));
    drop(first);
    assert_eq!(device.free_bytes().unwrap(), 1000);
    device.allocate(1000).unwrap();
}

#[test]
fn fills_and_copies_count_as_writing_exactly_their_bytes() {
    let bench = Bench::new(Chip::SM_75);
    let function = bench.load(source(INCREMENT));
    let (x, y) = (bench.device.allocate(256).unwrap(), bench.upload(&[0; 64]));
    bench.device.fill(&bench.stream, x.region().part(0, 255), 1).unwrap();
    bench.launch(&function, &[&x, &y], 1);
    assert_blames(&bench.download::<i32>(&y).unwrap_err(), "thread 63: reads unwritten", INCREMENT);

    bench.device.copy(&bench.stream, x.region().part(255, 1), x.region().part(0, 1)).unwrap();
    bench.launch(&function, &[&x, &y], 1);
    assert_eq!(bench.download::<i32>(&y).unwrap(), [0x0101_0102; 64]);
    assert!(bench.device.copy(&bench.stream, x.region(), y.region().part(0, 8)).is_err());
    assert!(bench.device.write(&bench.stream, x.region(), &[0; 257]).is_err());
}

#[test]
fn kernels_reach_pinned_memory_and_the_host_sees_it_after_waiting() {
    let bench = Bench::new(Chip::SM_89);
    let (device, stream) = (&bench.device, &bench.stream);
    let (mut x, y) = (device.allocate_pinned(256).unwrap(), device.allocate_pinned(256).unwrap());
    x.copy_from_slice(bytemuck::cast_slice(&[41; 64]));
    let arguments = [x.region(), y.region()].map(|region| Argument::tensor(region, Scalar::I32, &[64]));
    let launch = Launch::new(&bench.load(source(INCREMENT)), &arguments, Some([1; 3])).unwrap();
    let start = device.mark(stream).unwrap();
    device.launch(stream, &launch).unwrap();
    let end = device.mark(stream).unwrap();
    device.wait(&start).unwrap();
    assert_eq!(y[..], [0; 256]);
    assert!(device.elapsed(&start, &end).is_err());

    device.wait(&end).unwrap();
    assert_eq!(&y[..], bytemuck::cast_slice::<i32, u8>(&[42; 64]));
    device.elapsed(&start, &end).unwrap();
}

#[test]
fn the_seed_decides_the_order_of_warps() {
    let tickets = |seed| {
        let bench = Bench::on(Simulator::new(Chip::SM_75).seed(seed));
        let text = "@launch(256)
            kernel draw(next: tensor<i32>[1], tickets: tensor<i32>[8]) {
              if ctx.lane == 0 { tickets[ctx.warp] = atomic_add(next[0], 1) }
            }";
        bench.compute::<i32>(source(text), &[&[0; 4]], 8)
    };
    assert_eq!(tickets(1), tickets(1));
    assert_ne!(tickets(1), tickets(2));
}
