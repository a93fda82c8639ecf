use std::io::{self, BufRead, IsTerminal, Read, Write};

use anyhow::{Context, Result};
use clap::builder::BoolishValueParser;
use phobos_nn::{Error, Event, FinishReason, GenerateOptions, Message, Reply, Session};

use crate::files;
use crate::options::{self, Loading, With, parse_setting};
use crate::prompt::Prompt;
use crate::terminal::print;

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    prompt: Prompt,
    /// The system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// Whether the model thinks before it answers [default: as its template says]
    #[arg(long, value_name = "on|off", conflicts_with = "raw", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    thinking: Option<bool>,
    /// How much it thinks: none, minimal, low, medium, high, xhigh or max [default: as its template says]
    #[arg(long, value_name = "LEVEL", conflicts_with = "raw")]
    reasoning_effort: Option<String>,
    /// Set a variable of the chat template, to JSON or else to text; repeatable
    #[arg(long, value_name = "NAME=VALUE", conflicts_with = "raw", value_parser = parse_setting)]
    template_var: Vec<(String, String)>,
    #[command(flatten)]
    loading: Loading,
    #[command(flatten)]
    sampling: Sampling,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct Sampling {
    /// The most tokens in an answer [default: until the context is full]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Temperature; 0 is greedy [default: the model's, or 0.8]
    #[arg(long, value_name = "T")]
    temp: Option<f32>,
    /// Keep the K likeliest tokens; 0 keeps all [default: the model's, or 40]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Keep the likeliest tokens whose probabilities sum to P [default: the model's, or 0.95]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Keep tokens at least P times as likely as the likeliest [default: the model's, or 0.05]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Divides a recent token's logit [default: the model's, or 1]
    #[arg(long, value_name = "X")]
    repeat_penalty: Option<f32>,
    /// Taken from a recent token's logit for each time it appeared [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// Taken once from a recent token's logit [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// How many tokens count as recent [default: the model's, or 64]
    #[arg(long, value_name = "N")]
    repeat_last_n: Option<usize>,
    /// Makes sampling repeatable [default: random]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// End the answer before this text; repeatable
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Guess ahead where the answer repeats earlier text; the answer stays the same
    #[arg(long)]
    speculate: bool,
}

impl Sampling {
    pub fn options(&self) -> GenerateOptions {
        (self.stop.iter().fold(GenerateOptions::new(), GenerateOptions::stop))
            .with(self.max_tokens, GenerateOptions::max_tokens)
            .with(self.temp, GenerateOptions::temperature)
            .with(self.top_k, GenerateOptions::top_k)
            .with(self.top_p, GenerateOptions::top_p)
            .with(self.min_p, GenerateOptions::min_p)
            .with(self.repeat_penalty, GenerateOptions::repeat_penalty)
            .with(self.frequency_penalty, GenerateOptions::frequency_penalty)
            .with(self.presence_penalty, GenerateOptions::presence_penalty)
            .with(self.repeat_last_n, GenerateOptions::penalty_window)
            .with(self.seed, GenerateOptions::seed)
            .speculate(self.speculate)
    }
}

impl Run {
    fn generate_options(&self) -> GenerateOptions {
        let options = self.template_var.iter().fold(self.sampling.options(), |options, (name, value)| {
            let is_json = serde_json::from_str::<serde::de::IgnoredAny>(value).is_ok();
            let json = if is_json { value.clone() } else { serde_json::json!(value).to_string() };
            options.template_variable(name, &json)
        });
        options
            .with(self.thinking, GenerateOptions::thinking)
            .with(self.reasoning_effort.as_deref(), GenerateOptions::reasoning_effort)
    }

    pub fn run(self) -> Result<()> {
        let options = self.loading.options()?;
        let prompt = self.prompt.read(self.raw)?;
        let mut conversation = Conversation {
            session: options::load(&self.loading.locate()?, options)?.session(),
            options: self.generate_options(),
            messages: self.system.into_iter().map(Message::system).collect(),
            raw: self.raw,
        };
        let Some(prompt) = prompt else { return conversation.chat() };
        conversation.answer(&prompt)?;
        // A pipe gets the answer alone.
        if io::stdout().is_terminal() { print("\n") } else { Ok(()) }
    }
}

struct Conversation {
    session: Session,
    messages: Vec<Message>,
    options: GenerateOptions,
    raw: bool,
}

impl Conversation {
    fn chat(&mut self) -> Result<()> {
        let is_interactive = io::stdin().is_terminal();
        let opening = self.messages.len();
        if is_interactive {
            note!("Type a message and press Enter. /clear starts again, and Ctrl-D ends the chat.");
        }
        loop {
            if is_interactive {
                write!(io::stderr(), "> ")?;
            }
            let mut line = String::new();
            if io::stdin()
                .lock()
                .take(files::MAX_TEXT_BYTES)
                .read_line(&mut line)
                .context("standard input")?
                == 0
            {
                return Ok(());
            }
            match line.trim_start_matches('\u{FEFF}').trim_end_matches(['\r', '\n']) {
                "" => {}
                "/clear" => self.messages.truncate(opening),
                prompt => match self.answer(prompt) {
                    Err(error)
                        if is_interactive
                            && matches!(error.downcast_ref(), Some(Error::ContextExceeded { .. })) =>
                    {
                        self.messages.pop();
                        note!("{error}: /clear starts again");
                    }
                    result => result.and_then(|()| print("\n"))?,
                },
            }
        }
    }

    fn answer(&mut self, prompt: &str) -> Result<()> {
        if self.raw {
            return stream(self.session.complete(prompt, &self.options)?).map(drop);
        }
        self.messages.push(Message::user(prompt));
        let answer = stream(self.session.chat(&self.messages, &self.options)?)?;
        self.messages.push(answer);
        Ok(())
    }
}

/// Prints a reply as it comes, with any thinking on standard error, and returns all of it.
fn stream(mut reply: Reply<'_>) -> Result<Message> {
    let mut is_thinking = false;
    while let Some(event) = reply.next_event() {
        match event? {
            Event::Reasoning(piece) => {
                is_thinking = true;
                _ = write!(io::stderr(), "{piece}");
            }
            Event::Text(piece) => {
                if std::mem::take(&mut is_thinking) {
                    note!("\n");
                }
                print(piece)?;
            }
            _ => {}
        }
    }
    if reply.finish_reason() == Some(FinishReason::ContextFull) {
        note!("\nthe answer was cut off because the context is full; --ctx sets its size");
    }
    Ok(reply.message().clone())
}
