//! Runs a kernel on a card, or else in the simulator: `cargo run -p phobos-example --bin launch`.

use phobos_ir::device::{Device, Launch, Memory};
use phobos_ir::{Argument, Chip, Request, Scalar, sim::Simulator};

fn saxpy(device: impl Device) -> Result<(), Box<dyn std::error::Error>> {
    let request = Request::text("saxpy.ph", include_str!("../../kernels/saxpy.ph"));
    let function = device.load(&phobos_codegen::Compiler::new().compile_for(&request, device.info())?)?;

    // `Cuda::adopt_stream` and `Cuda::adopt_memory` take your own instead.
    let (stream, x, y) = (device.stream()?, device.allocate(16)?, device.allocate(16)?);
    let mut values = [10f32, 20.0, 30.0, 40.0];
    device.write(&stream, x.region(), bytemuck::bytes_of(&[1f32, 2.0, 3.0, 4.0]))?;
    device.write(&stream, y.region(), bytemuck::bytes_of(&values))?;

    let [x_all, y_all] = [&x, &y].map(|memory| Argument::tensor(memory.region(), Scalar::F32, &[4]));
    device.launch(&stream, &Launch::new(&function, &[x_all, y_all, 2f32.into()], None)?)?;
    device.read(&stream, bytemuck::bytes_of_mut(&mut values), y.region())?;
    println!("{values:?}");
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    phobos_cuda::Cuda::new(0).map_or_else(|_| saxpy(Simulator::new(Chip::SM_90)), saxpy)
}
