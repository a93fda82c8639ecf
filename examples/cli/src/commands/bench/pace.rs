//! Times a model that shares its card with a game.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use phobos_nn::{Device, Error, Model, Session};

use super::median;

const FRAME: Duration = Duration::from_nanos(1_000_000_000 / 60);

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// Rates are medians in tokens a second, and times are the longest seen.
pub fn measure(
    model: &Model,
    slice_ms: f64,
    prompt: usize,
    reply: usize,
    repetitions: u32,
) -> Result<Vec<(String, f64)>> {
    ensure!(model.device().device != Device::Cpu, "the CPU is not paced: --pace needs a card");
    let slice = Duration::try_from_secs_f64(slice_ms / 1e3).context("--pace")?;
    let mut random = fastrand::Rng::with_seed(1);
    let tokens: Vec<u32> =
        (0..prompt.max(reply)).map(|_| random.u32(..model.info().vocab_size as u32)).collect();
    let (prompt, reply) = (&tokens[..prompt], &tokens[..reply]);
    let mut figures = Vec::new();
    let mut prompt_time = Duration::ZERO;
    for (name, is_prompt) in [("prompt", true), ("decode", false)] {
        note!("timing {name}");
        let tokens = if is_prompt { prompt } else { reply };
        let run = || -> Result<f64> {
            let (mut sessions, start) = ([model.session()], Instant::now());
            if is_prompt {
                sessions[0].feed(tokens)?;
            } else {
                Session::feed_steps(&mut sessions, tokens)?;
            }
            Ok(tokens.len() as f64 / start.elapsed().as_secs_f64())
        };
        // The first run warms up, but its slices count.
        let rate = || {
            Ok::<_, anyhow::Error>(median(
                &(0..=repetitions).map(|_| run()).collect::<Result<Vec<_>>>()?[1..],
            ))
        };
        model.clear_pace();
        let free = rate()?;
        model.set_pace(slice, FRAME)?;
        let (paced, slices) = (rate()?, model.slices());
        if is_prompt {
            prompt_time = Duration::from_secs_f64(tokens.len() as f64 / paced);
        }
        let measured = [
            ("unpaced_ts", free),
            ("paced_ts", paced),
            ("part_of_share", paced / (free * slice.div_duration_f64(FRAME))),
            ("mean_slice_ms", milliseconds(slices.total) / slices.count.max(1) as f64),
            ("longest_slice_ms", milliseconds(slices.longest)),
        ];
        figures.extend(measured.map(|(figure, value)| (format!("{name}_{figure}"), value)));
    }

    note!("timing cancels and a pause");
    let mut longest = Duration::ZERO;
    for _ in 0..4 * repetitions {
        longest = longest.max(cancel(model, prompt, prompt_time.mul_f64(random.f64() / 2.0))?);
    }
    figures.push(("cancel_ms".into(), milliseconds(longest)));
    let mut session = model.session();
    session.feed(prompt)?;
    for (name, call) in [("pause_ms", Model::pause as fn(&Model) -> _), ("resume_ms", Model::resume)] {
        let start = Instant::now();
        call(model)?;
        figures.push((name.into(), milliseconds(start.elapsed())));
    }

    Ok(figures)
}

/// The time from a cancel, so far into a prompt, until the thread that waits for that prompt returns.
fn cancel(model: &Model, prompt: &[u32], after: Duration) -> Result<Duration> {
    // This finishes the pass that the last cancel left.
    model.session().feed(&prompt[..1])?;
    let mut session = model.session();
    let canceller = session.canceller();
    thread::scope(|scope| {
        let cancelling = scope.spawn(|| {
            thread::sleep(after);
            let asked = Instant::now();
            canceller.cancel();
            asked
        });
        let (result, returned) = (session.feed(prompt), Instant::now());
        let asked = cancelling.join().map_err(|_| anyhow!("the thread that cancels failed"))?;
        match result {
            Err(Error::Cancelled) => Ok(returned.saturating_duration_since(asked)),
            // The cancel came before the call or after it.
            Ok(_) => Ok(Duration::ZERO),
            Err(error) => bail!(error),
        }
    })
}
