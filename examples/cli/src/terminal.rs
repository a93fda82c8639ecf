//! Results on standard output; notes, logs and progress on standard error. Unlike `println!`, nothing here
//! panics when a stream is closed.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use phobos_ir::env;

/// Writes a line to standard error, or to the server's dashboard while that has the screen.
macro_rules! note {
    ($($argument:tt)*) => { phobos_server::write_note(format_args!($($argument)*)) };
}

/// The reader of standard output has all it wants, as `head` does. The command ends, and has not failed.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct OutputClosed;

/// Writes to standard output at once.
pub fn print(text: impl AsRef<[u8]>) -> Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_ref()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(OutputClosed.into()),
        result => result.context("standard output"),
    }
}

/// Shows the libraries' warnings and the reports that variables turn on, or the level that `PHOBOS_LOG` asks for.
pub fn start_logging() {
    struct Logger;
    impl log::Log for Logger {
        fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
            metadata.target().starts_with("phobos")
        }

        fn log(&self, record: &log::Record<'_>) {
            match record.level() {
                _ if !self.enabled(record.metadata()) => {}
                log::Level::Error | log::Level::Warn => note!("warning: {}", record.args()),
                _ => note!("{}", record.args()),
            }
        }

        fn flush(&self) {}
    }
    if log::set_logger(&Logger).is_ok() {
        // Warnings come first, since a level that does not parse is one.
        log::set_max_level(log::LevelFilter::Warn);
        let reports = [env::TRACE, env::PASS_REPORT, env::VRAM, env::PRINT_PHASES]
            .iter()
            .any(|report| report.flag(false));
        let default = if reports { log::LevelFilter::Info } else { log::LevelFilter::Warn };
        log::set_max_level(env::LOG.parse().unwrap_or(default));
    }
}

#[derive(Clone, Copy)]
pub enum Unit {
    Bytes,
    Items,
}

/// A bar on a terminal, cleared when dropped. Elsewhere, a line at the start and then one now and then.
pub struct Progress {
    label: String,
    unit: Unit,
    bar: Option<ProgressBar>,
    last_line: Option<Instant>,
}

impl Progress {
    pub fn new(label: String, unit: Unit) -> Self {
        let bar = io::stderr().is_terminal().then(|| {
            let template = match unit {
                Unit::Bytes => "{msg} {wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}",
                Unit::Items => "{msg} {wide_bar} {pos} of {len}",
            };
            let style = ProgressStyle::with_template(template).expect("the templates are valid");
            ProgressBar::no_length().with_style(style).with_message(label.clone())
        });
        Self { label, unit, bar, last_line: None }
    }

    /// A callback for a library's count of items. The bar goes when the callback does.
    pub fn counting(label: &str) -> impl FnMut(usize, usize) + use<> {
        let mut progress = Self::new(label.into(), Unit::Items);
        move |done, total| progress.set(done as u64, Some(total as u64))
    }

    pub fn set(&mut self, done: u64, total: Option<u64>) {
        const LINE_INTERVAL: Duration = Duration::from_secs(5);
        if let Some(bar) = &self.bar {
            bar.set_length(total.unwrap_or(done));
            bar.set_position(done);
        } else if self.last_line.is_none_or(|last| last.elapsed() >= LINE_INTERVAL) {
            self.last_line = Some(Instant::now());
            let amount = |count| match self.unit {
                Unit::Bytes => HumanBytes(count).to_string(),
                Unit::Items => count.to_string(),
            };
            note!("{}: {} of {}", self.label, amount(done), total.map_or("?".into(), amount));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
    }
}
