//! The `phobos` command: flags, and dispatch to the libraries, `phobos-server` and `phobos-visualizer`.

#[macro_use]
mod terminal;
mod commands;
mod files;
mod hub;
mod options;
mod prompt;
mod tensors;

use std::process::ExitCode;

use clap::Parser;

/// Runs language models, and compiles and launches GPU kernels.
#[derive(Parser)]
#[command(name = "phobos", version)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    terminal::start_logging();
    match cli.command.run() {
        Err(error) if !error.is::<terminal::OutputClosed>() => {
            note!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
