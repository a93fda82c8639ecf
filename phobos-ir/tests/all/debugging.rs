//! `print` and `assert` in the simulator.

use phobos_ir::Chip;
use phobos_ir::device::{Device, Launch};
use phobos_testkit::tiles::printing::{PRINTED, SOURCE};

use crate::sim::{Bench, source};

#[test]
fn a_kernel_prints_as_printf_does_and_a_false_assertion_names_its_line() {
    let bench = Bench::new(Chip::SM_75);
    let function = bench.load(source(SOURCE));
    let run = |n: i32| {
        bench.device.launch(&bench.stream, &Launch::new(&function, &[n.into()], None).unwrap()).unwrap();
        bench.device.synchronize(&bench.stream).map_err(|fault| fault.to_string())
    };
    assert_eq!(run(3), Ok(()));
    assert_eq!(bench.device.take_printed(), PRINTED);
    assert_eq!(bench.device.take_printed(), "");
    let message = run(5).unwrap_err();
    assert!(
        message.contains("thread 40: assertion failed: n is small") && message.contains("test.ph:11:"),
        "{message}"
    );
    let message = run(-1).unwrap_err();
    assert!(message.contains("assertion failed") && message.contains("test.ph:4:"), "{message}");
}
