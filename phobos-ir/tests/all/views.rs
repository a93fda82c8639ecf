//! Strided, tabled and huge tensors in the simulator, and the launches that their contracts refuse.

use phobos_ir::Scalar::{F16, F32, I32};
use phobos_ir::device::{Code, Device, Launch, Memory};
use phobos_ir::sim::Simulator;
use phobos_ir::{Argument, Chip, ParameterKind, Request};
use phobos_testkit::tiles::views::*;

use crate::sim::{Bench, source};

fn for_chip(chip: Chip) -> impl Fn(&Request) -> Code {
    move |request| Code::Ir(request.lower(chip).unwrap_or_else(|error| panic!("{error}")).into())
}

#[test]
fn strides_and_tables_reach_the_right_elements() {
    for chip in [Chip::SM_75, Chip::SM_80, Chip::SM_90] {
        check_strides_and_tables(&Simulator::new(chip), &for_chip(chip));
        assert!(source(PRODUCT).lower(chip).unwrap().tally.pipeline_buffers > 1);
    }
}

#[test]
fn offsets_past_4_gib_do_not_wrap() {
    check_huge_tensors(&Simulator::new(Chip::SM_80).memory_bytes(6 << 30), &for_chip(Chip::SM_80)).unwrap();
}

#[test]
fn a_launch_with_a_wrong_stride_table_or_grid_is_refused() {
    let bench = Bench::new(Chip::SM_80);
    let text = "@aligned(LD = 4) @grid(M)
        kernel k(a: tensor<f32>[M, 6] stride LD, b: tensor<f32>[2, 6] stride 8, c: tensor<f32>[2, 6], t: table<f16>[3]) {}";
    let (function, memory) = (bench.load(source(text)), bench.upload(&[0u32; 14]));
    let tensor = |stride| Argument::tensor(memory.region(), F32, &[2, 6]).row_stride(stride);
    let sound = [tensor(8), tensor(8), tensor(6), Argument::table(memory.region(), F16, &[3])];
    assert!(Launch::new(&function, &sound, None).is_ok());
    for (position, argument, cause) in [
        (0, tensor(4), "are 6 long but 4 apart"),
        (0, tensor(7), "LD is 7, and @aligned asks for a multiple of 4"),
        (0, tensor(12), "`a` needs 72 bytes and has 56"),
        (1, tensor(6), "the rows of `b` must be 8 apart"),
        (2, tensor(8), "`c` is declared without `stride`"),
        (3, Argument::tensor(memory.region(), F16, &[3]), "`t` must be a table of addresses"),
        (3, Argument::table(memory.region().part(0, 16), F16, &[3]), "`t` needs 24 bytes and has 16"),
    ] {
        let mut arguments = sound.clone();
        arguments[position] = argument;
        let message = Launch::new(&function, &arguments, None).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    let message = Launch::new(&function, &sound, Some([3, 1, 1])).unwrap_err().to_string();
    assert!(message.contains("allows 2 blocks along x, not 3"), "{message}");
}

#[test]
fn the_simulator_checks_the_tensors_of_a_table() {
    let bench = Bench::new(Chip::SM_80);
    let kernel = source(RAGGED).lower(Chip::SM_80).unwrap();
    assert!(matches!(kernel.contract.parameters[0].kind, ParameterKind::Table { written: true, .. }));
    let (function, x) = (bench.load(source(RAGGED)), bench.upload(&[1f32; 8]));
    let at = x.region().address();
    for (addresses, length, cause) in [
        ([at, at + 4], 4, "entry 1 of `tensors` is not"),
        ([at, at + (1 << 20)], 4, "entry 1 of `tensors` is not"),
        ([at + 16, 0], 4, "overrun"),
        ([at + 16, at + 16], 5, "overrun"),
        ([at, at], 4, "race"),
    ] {
        let (table, lengths) = (bench.upload(&addresses), bench.upload(&[length; 2]));
        let arguments =
            [Argument::table(table.region(), F32, &[2]), Argument::tensor(lengths.region(), I32, &[2])];
        bench.device.launch(&bench.stream, &Launch::new(&function, &arguments, None).unwrap()).unwrap();
        let message = bench.device.synchronize(&bench.stream).unwrap_err().to_string();
        assert!(message.contains(cause), "expected `{cause}` in:\n{message}");
    }
}
