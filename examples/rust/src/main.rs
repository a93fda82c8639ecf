//! Streams a model's answer to a question: `cargo run --release -p phobos-example -- MODEL QUESTION`.

use std::io::{Write, stdout};
use std::process::ExitCode;

use phobos_nn::{GenerateOptions, Message, Model};

fn chat() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args_os().skip(1);
    let (model, question) = arguments.next().zip(arguments.next()).ok_or("usage: chat MODEL QUESTION")?;

    let mut session = Model::load(model)?.session();
    let options = GenerateOptions::new().temperature(0.0).max_tokens(128);
    for piece in session.chat(&[Message::user(question.to_string_lossy())], &options)? {
        write!(stdout(), "{}", piece?)?;
        stdout().flush()?;
    }
    Ok(writeln!(stdout())?)
}

fn main() -> ExitCode {
    chat().inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
