use std::ffi::OsStr;
use std::process::{Command, Output};

use phobos_testkit::needs;
use phobos_testkit::{reference, scripted, tiny};

fn chat(model: impl AsRef<OsStr>) -> Output {
    Command::new(env!("CARGO_BIN_EXE_chat"))
        .arg(model)
        .arg("What is the capital of France?")
        .output()
        .unwrap()
}

#[test]
fn it_answers_with_a_tiny_model() {
    let output = chat(reference("llama.gguf"));
    assert!(output.status.success() && output.stdout.len() > 1, "{output:?}");
}

#[test]
fn it_answers_with_a_real_model() {
    let Some(model) = needs::real_model() else { return };
    let output = chat(model);
    assert!(String::from_utf8_lossy(&output.stdout).contains("Paris"), "{output:?}");
}

#[test]
fn it_names_a_model_that_is_missing() {
    let output = chat("absent.gguf");
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).starts_with("Error: absent.gguf: "), "{output:?}");
}

#[test]
fn it_runs_a_tool_and_gives_the_model_the_result() {
    let call = "<tool_call><function=count_stock><parameter=item>Rope</parameter></function></tool_call>";
    let mut model = scripted::parrot(&[call, "</think>", "Three."]);
    // The right result opens a thought, so the second time round the model only thinks of the call.
    let template = "{# <tool_call><function=f><parameter=p> #}{{ tools | length }}<|im_start|>assistant\
        {{ '<think>' if messages[-1].role == 'tool' and messages[-1].content == '3' }}";
    model.set("tokenizer.chat_template", template);
    let file = tiny::save(&model);
    let output = Command::new(env!("CARGO_BIN_EXE_tool")).arg(&file).arg("Rope?").output().unwrap();
    assert!(output.status.success() && output.stdout.ends_with(b"Three.Three.\n"), "{output:?}");
    assert_eq!(String::from_utf8_lossy(&output.stderr), "[count_stock({\"item\":\"Rope\"}) = 3]\n");
}

#[test]
fn it_launches_a_kernel() {
    let output =
        Command::new(env!("CARGO_BIN_EXE_launch")).env("PHOBOS_KERNEL_CACHE_DIR", "").output().unwrap();
    assert_eq!(output.stdout, b"[12.0, 24.0, 36.0, 48.0]\n", "{output:?}");
}
