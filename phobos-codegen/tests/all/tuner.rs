//! The autotuner, in the simulator.

use phobos_codegen::{Compiler, Error, Outcome, Tuner, Tuning};
use phobos_ir::device::{Device, Memory};
use phobos_ir::sim::Simulator;
use phobos_ir::{Argument, Chip, Request, Scalar};

use crate::uncached;

/// Adds 1 to 32 numbers, except that each of some values of `WAY` has a fault of its own.
const SOURCE: &str = "\
@autotune(WAY in [0, 1, 2, 3, 4, 5, 6, 7, 8])
@launch(32)
@grid(1)
kernel step(x: tensor<f32>[N]) {
  require(WAY != 0, \"too large\")
  let i = if WAY == 3 { ctx.thread + N } else { ctx.thread }
  x[i] += if WAY == 2 { 2.0 } else { 1.0 }
}";

fn on_numbers<T>(device: &Simulator, length: usize, work: impl FnOnce(&[Argument]) -> T) -> T {
    let (memory, stream) = (device.allocate(4 * length).unwrap(), device.stream().unwrap());
    let (before, mut after) = (filled(5.0, length), vec![0; 4 * length]);
    device.write(&stream, memory.region(), &before).unwrap();
    let result = work(&[Argument::tensor(memory.region(), Scalar::F32, &[length])]);
    device.read(&stream, &mut after, memory.region()).unwrap();
    assert_eq!(after, before, "the tensor is left as it was");
    result
}

fn filled(value: f32, length: usize) -> Vec<u8> {
    value.to_le_bytes().repeat(length)
}

fn tune(tuner: &Tuner<Simulator>, device: &Simulator) -> Result<Tuning, Error> {
    on_numbers(device, 32, |arguments| tuner.tune(&device.stream().unwrap(), arguments, |_, _| ()))
}

fn outcome<'a>(tuning: &'a Tuning, configuration: &str) -> &'a Outcome {
    &tuning.trials.iter().find(|(each, _)| each.to_string() == configuration).unwrap().1
}

#[test]
fn unfit_wrong_and_faulty_configurations_are_dropped_and_four_race() {
    let (compiler, device, request) =
        (uncached(), Simulator::new(Chip::SM_75), Request::text("k.ph", SOURCE));
    let tuner = Tuner::new(&compiler, &device, &request);
    assert_eq!(tuner.contract().unwrap().name, "step", "though the default does not compile");
    let tuning = tune(&tuner, &device).unwrap();
    assert!(matches!(outcome(&tuning, "WAY=0"), Outcome::Unfit(why) if why.contains("too large")));
    assert!(
        matches!(outcome(&tuning, "WAY=2"), Outcome::Wrong(how) if how.contains("`x`, element 0 is 7.0"))
    );
    assert!(matches!(outcome(&tuning, "WAY=3"), Outcome::Wrong(how) if how.contains("k.ph:7")));
    let final_time =
        |(_, outcome): &(_, Outcome)| if let Outcome::Finalist(time) = *outcome { Some(time) } else { None };
    let times: Vec<_> = tuning.trials.iter().map_while(final_time).collect();
    assert!(times.len() == 4 && times.is_sorted() && tuning.winner == tuning.trials[0].0, "{tuning:?}");
    assert!(tuning.trials[4..6].iter().all(|(_, outcome)| matches!(outcome, Outcome::Slower(_))));
}

#[test]
fn expected_values_overrule_the_first_configuration() {
    let (compiler, device, request) =
        (uncached(), Simulator::new(Chip::SM_90), Request::text("k.ph", SOURCE));
    let expecting =
        |name, bytes: &[u8]| tune(&Tuner::new(&compiler, &device, &request).expect(name, bytes), &device);
    assert_eq!(expecting("x", &filled(7.0, 32)).unwrap().winner.to_string(), "WAY=2");
    for (name, bytes, words) in [
        ("x", filled(9.0, 32), "no configuration"),
        ("x", filled(7.0, 31), "124"),
        ("y", filled(7.0, 32), "`y`"),
    ] {
        let message = expecting(name, &bytes).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn a_winner_is_remembered_for_its_source_shape_and_card() {
    let folder = tempfile::tempdir().unwrap();
    let (device, request) = (Simulator::new(Chip::SM_86), Request::text("k.ph", SOURCE));
    let compiler = Compiler::new().cache_dir(folder.path());
    let winner = tune(&Tuner::new(&compiler, &device, &request), &device).unwrap().winner;
    let recall = |device: &Simulator, request: &Request, length| {
        let compiler = Compiler::new().cache_dir(folder.path());
        on_numbers(device, length, |arguments| {
            Tuner::new(&compiler, device, request).recall(arguments).unwrap()
        })
    };
    assert_eq!(recall(&device, &request, 32), Some(winner));
    assert_eq!(recall(&device, &request, 64), None);
    assert_eq!(recall(&device, &Request::text("k.ph", &SOURCE.replace("1.0", "1.5")), 32), None);
    assert_eq!(recall(&Simulator::new(Chip::SM_89), &request, 32), None);
    assert_eq!(recall(&Simulator::new(Chip::SM_86).multiprocessors(5), &request, 32), None);

    let [entry] = &compiler.cache_entries().unwrap()[..] else { panic!("there is not just one entry") };
    assert!(entry.is_winner && entry.kernel.as_deref() == Some("step"));
    std::fs::write(&entry.path, std::fs::read_to_string(&entry.path).unwrap().replace("WAY", "SAY")).unwrap();
    assert_eq!(recall(&device, &request, 32), None);
}

#[test]
fn two_rising_values_are_a_doubling_range_and_anything_else_a_list() {
    let listed = |choices: &str, settings: &[(&str, i32)]| {
        let request = Request::text("k.ph", &format!("@autotune({choices})\nkernel k() {{}}"));
        let request = settings.iter().fold(request, |request, (name, value)| request.set(name, value));
        let all = request.load().unwrap().configurations(Chip::SM_75).map_err(|error| error.to_string())?;
        let values =
            |each: Vec<(String, String)>| each.into_iter().map(|pair| pair.1).collect::<Vec<_>>().join("/");
        Ok::<_, String>(all.into_iter().map(values).collect::<Vec<_>>().join(" "))
    };
    for (choices, all) in [
        ("A in [32, 256]", "32 64 128 256"),
        ("A in [2, 6]", "2 4 6"),
        ("A in [256, 32]", "256 32"),
        ("A in [0, 4]", "0 4"),
        ("A in [1, 4, 16]", "1 4 16"),
        ("A in [1.0, 4.0], B in [true], T in [f16]", "1.0/true/f16 4.0/true/f16"),
        ("A in [1, 2], B in [A, 2 * A]", "1/1 1/2 2/2 2/4"),
    ] {
        assert_eq!(listed(choices, &[]).unwrap(), all);
    }
    assert_eq!(listed("A in [1, 2], B in [A, 2 * A]", &[("A", 5)]).unwrap(), "5 10");
    assert!(
        listed("A in [1, 1 << 20], B in [1, 1 << 20], C in [1, 1 << 20]", &[]).unwrap_err().contains("4096")
    );
}
