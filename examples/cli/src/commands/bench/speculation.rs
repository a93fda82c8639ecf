//! Times whole replies to real text, with and without speculation.

use std::fmt::Write;
use std::time::Instant;

use anyhow::{Result, ensure};
use phobos_nn::{GenerateOptions, Message, Model, Usage};
use serde::Serialize;

use super::{Output, median};

pub const CONTEXT: usize = 2048;
const MAX_TOKENS: usize = 256;

/// One asks for a text back with a few changes, and the other for new writing.
const PROMPTS: [(&str, &str); 2] = [("edit", include_str!("edit.txt")), ("prose", include_str!("prose.txt"))];

/// Rates are medians, in tokens a second from a reply's first piece to its last.
#[derive(Serialize)]
struct Row {
    prompt: &'static str,
    sampling: &'static str,
    tokens: usize,
    drafted: usize,
    accepted: usize,
    plain_ts: f64,
    speculated_ts: f64,
}

pub fn report(model: &Model, repetitions: u32, output: Output) -> Result<String> {
    let mut rows = Vec::new();
    for (sampling, options) in
        [("greedy", GenerateOptions::new().temperature(0.0)), ("default", GenerateOptions::new())]
    {
        for (prompt, text) in PROMPTS {
            note!("timing {prompt} with {sampling} sampling");
            let tokens = if model.info().has_chat_template {
                model.chat_tokens(&[Message::user(text.trim_end())])?
            } else {
                model.tokenize(text)
            };
            let options = options.clone().seed(1).max_tokens(MAX_TOKENS);
            let (mut rates, mut usage) = ([Vec::new(), Vec::new()], Usage::default());
            for _ in 0..=repetitions {
                let plain = time(model, &tokens, &options)?;
                let speculated = time(model, &tokens, &options.clone().speculate(true))?;
                ensure!(
                    plain.text == speculated.text,
                    "speculation changed the reply to the {prompt} prompt"
                );
                rates[0].push(plain.rate);
                rates[1].push(speculated.rate);
                usage = speculated.usage;
            }
            // The first round warmed up.
            let [plain_ts, speculated_ts] = rates.map(|rates| median(&rates[1..]));
            let Usage {
                generated_tokens: tokens, drafted_tokens: drafted, accepted_tokens: accepted, ..
            } = usage;
            rows.push(Row { prompt, sampling, tokens, drafted, accepted, plain_ts, speculated_ts });
        }
    }

    let (heading, [start, between, end]) = match output {
        Output::Json => return Ok(serde_json::to_string_pretty(&rows)? + "\n"),
        Output::Csv => {
            ("prompt,sampling,tokens,drafted,accepted,plain_ts,speculated_ts,gain\n", ["", ",", ""])
        }
        Output::Md => (
            "| Prompt | Sampling | Tokens | Drafted | Accepted | Plain tok/s | Speculated tok/s | Gain |\n\
             |---|---|--:|--:|--:|--:|--:|--:|\n",
            ["| ", " | ", " |"],
        ),
    };
    let mut out = String::from(heading);
    for Row { prompt, sampling, tokens, drafted, accepted, plain_ts, speculated_ts } in rows {
        let gain = speculated_ts / plain_ts;
        let cells = format!(
            "{prompt},{sampling},{tokens},{drafted},{accepted},{plain_ts:.1},{speculated_ts:.1},{gain:.3}"
        );
        writeln!(out, "{start}{}{end}", cells.replace(',', between))?;
    }
    Ok(out)
}

struct Timed {
    text: String,
    rate: f64,
    usage: Usage,
}

fn time(model: &Model, prompt: &[u32], options: &GenerateOptions) -> Result<Timed> {
    let mut session = model.session();
    let mut reply = session.generate(prompt, options)?;
    let mut text = reply.next().transpose()?.unwrap_or_default();
    let (start, before) = (Instant::now(), reply.usage().generated_tokens);
    text += &reply.text()?;
    let rate = (reply.usage().generated_tokens - before) as f64 / start.elapsed().as_secs_f64();
    Ok(Timed { text, rate, usage: reply.usage() })
}
