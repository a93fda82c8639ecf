//! Where `run` takes its prompt from.

use std::fs::File;
use std::io::Write;

use phobos_nn::Message;

use crate::models::{GREEDY, answer};
use crate::{Home, Outcome};

#[test]
fn piped_text_a_file_and_an_argument_make_one_prompt() {
    let home = Home::new();
    home.write("word", "\u{FEFF}The word is\r\nPINEAPPLE.\r\n");
    home.write("more", "one two\n");
    let word = "The word is\nPINEAPPLE.";
    for (flags, prompt) in [
        ("Repeat.", format!("{word}\n\nRepeat.")),
        ("-f - Repeat.", format!("{word}\n\nRepeat.")),
        ("-f -", word.into()),
        ("-f more Repeat.", format!("{word}\n\none two\n\nRepeat.")),
        ("-f more --no-stdin Repeat.", "one two\n\nRepeat.".into()),
        ("--no-stdin Repeat.", "Repeat.".into()),
        #[cfg(unix)]
        ("-f /dev/stdin", word.into()),
    ] {
        let (pipe, mut writer) = std::io::pipe().unwrap();
        writer.write_all(&std::fs::read(home.path("word")).unwrap()).unwrap();
        drop(writer);
        let (line, expected) = (format!("{GREEDY} {flags}"), answer(&[Message::user(&prompt)]));
        assert_eq!(home.phobos(&line).stdin(pipe).succeeds(), expected, "{flags}");
        assert_eq!(
            home.phobos(&line).stdin(File::open(home.path("word")).unwrap()).succeeds(),
            expected,
            "{flags}"
        );
    }
    let raw = |flags: &[&str]| home.phobos(GREEDY).arg("--raw").args(flags).succeeds();
    assert_eq!(raw(&["-f", "more", "three"]), raw(&["one two\nthree"]));
    home.phobos(GREEDY).args(["-f", "-"]).is_refused(&["standard input", "no text"]);
    home.write("empty", "");
    home.phobos(GREEDY).args(["-f", "empty", "Repeat."]).is_refused(&["empty", "no text"]);
}

#[test]
#[cfg(unix)]
fn a_slow_pipeline_is_waited_for() {
    let (home, mut shell) = (Home::new(), std::process::Command::new("sh"));
    shell.args(["-c", "(sleep 4; echo late) | \"$0\" \"$@\"", env!("CARGO_BIN_EXE_phobos")]);
    let output = home.run(shell, &format!("{GREEDY} cat")).succeeds();
    assert_eq!(output, answer(&[Message::user("late\n\ncat")]));
}

#[test]
#[cfg(target_os = "linux")]
fn a_pipe_that_the_caller_leaves_idle_is_left_out() {
    let (pipe, _writer) = std::io::pipe().unwrap();
    let (output, notes) = Home::new().phobos(GREEDY).arg("cat").stdin(pipe).streams();
    assert!(output == answer(&[Message::user("cat")]) && notes.contains("--no-stdin"), "{notes}");
}
