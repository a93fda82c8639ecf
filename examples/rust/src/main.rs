use std::io::{Write, stdout};

use phobos_nn::{GenerateOptions, Message, Model};

fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args_os().collect();
    let [_, model, question] = &arguments[..] else { anyhow::bail!("usage: chat MODEL QUESTION") };
    let mut session = Model::load(model)?.session();
    let options = GenerateOptions::new().temperature(0.0).max_tokens(128);
    for piece in session.chat(&[Message::user(question.to_string_lossy())], &options)? {
        write!(stdout(), "{}", piece?)?;
        stdout().flush()?;
    }
    Ok(writeln!(stdout())?)
}
