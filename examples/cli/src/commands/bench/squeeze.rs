//! Times decode while another program takes a part of the card, holds it, and leaves.

use std::io::{BufRead, BufReader, Lines, Write, stdin};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use phobos_cuda::Cuda;
use phobos_ir::device::{Device as _, Memory};
use phobos_nn::{Device, Model, Session};

use super::hit_rate_between;
use crate::terminal::print;

const PIECE_BYTES: usize = 256 << 20;
const PIECE_PERIOD: Duration = Duration::from_millis(250);
/// What the cache keeps free. A piece has been given back once that much is free again.
const RESERVE_BYTES: usize = 512 << 20;
/// The rival stops waiting for a piece, or for its return, after this long.
const PATIENCE: Duration = Duration::from_secs(10);
/// The length of each phase that is timed.
const PHASE: Duration = Duration::from_secs(3);
/// The last rate is timed until so long after the release.
const RECOVERY: Duration = Duration::from_secs(5);
/// The tokens between two looks at the clock.
const STEPS: usize = 8;

/// The other program. It prints a line when it is ready, and takes its memory on reading one. It then prints the
/// bytes that it got and the longest that any took to come back, in seconds, and stays until its input ends.
#[derive(clap::Args)]
pub struct Rival {
    card: usize,
    bytes: usize,
    /// First fill the card until only this much is free
    leave: Option<usize>,
}

impl Rival {
    pub fn run(self) -> Result<()> {
        let card = Cuda::new(self.card)?;
        let (stream, free) = (card.stream()?, card.free_bytes()?);
        let _filling = self.leave.map(|leave| card.allocate(free.saturating_sub(leave))).transpose()?;
        print("ready\n")?;
        if stdin().read_line(&mut String::new())? == 0 {
            return Ok(());
        }
        let write_to = |pieces: &[_]| {
            pieces.iter().try_for_each(|piece| card.fill(&stream, Memory::region(piece), 1))?;
            card.synchronize(&stream)
        };
        let (mut pieces, mut taken, mut slowest) = (Vec::<phobos_cuda::CudaMemory>::new(), 0, Duration::ZERO);
        while taken < self.bytes && slowest < PATIENCE {
            let (start, bytes) = (Instant::now(), PIECE_BYTES.min(self.bytes - taken));
            let mut piece = None;
            while (piece.is_none() || card.free_bytes()? < RESERVE_BYTES) && start.elapsed() < PATIENCE {
                piece = piece.or_else(|| card.allocate(bytes).ok());
                thread::sleep(Duration::from_millis(5));
            }
            slowest = slowest.max(start.elapsed());
            taken += piece.as_ref().map_or(0, |_| bytes);
            pieces.extend(piece);
            write_to(&pieces)?;
            thread::sleep(PIECE_PERIOD.saturating_sub(start.elapsed()));
        }
        print(format!("{taken} {}\n", slowest.as_secs_f64()))?;
        let listener = thread::spawn(|| stdin().lines().count());
        while !listener.is_finished() {
            write_to(&pieces)?;
            thread::sleep(PIECE_PERIOD);
        }
        // The filling stays, so only the squeeze's memory comes free.
        drop(pieces);
        print("released\n")?;
        thread::sleep(RECOVERY + PHASE);
        Ok(())
    }
}

/// How decode went for a while. The hit rate tells a cache that has not recovered from a host that has slowed.
struct Phase {
    rate: f64,
    hit_rate: f64,
    /// At its end.
    slots: f64,
}

/// A running [`Rival`].
pub struct Squeeze {
    rival: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Squeeze {
    /// Comes before the model is loaded, so that the cache is sized beside the rival's context.
    pub fn prepare(device: &Device, size: ByteSize, leave: Option<ByteSize>) -> Result<Squeeze> {
        let card = match device {
            Device::Auto => 0,
            Device::Cuda(card) => *card as u64,
            _ => bail!("--squeeze needs a card"),
        };
        let numbers = [card, size.as_u64()].into_iter().chain(leave.map(|size| size.as_u64()));
        let mut rival = (Command::new(std::env::current_exe()?).arg("rival"))
            .args(numbers.map(|number| number.to_string()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let lines = BufReader::new(rival.stdout.take().context("the rival has no output")?).lines();
        let mut squeeze = Squeeze { rival, lines };
        squeeze.line()?;
        Ok(squeeze)
    }

    fn line(&mut self) -> Result<String> {
        Ok(self.lines.next().context("the process that squeezes the card has failed")??)
    }

    /// Decodes random tokens throughout, in answers of `length`.
    pub fn measure(mut self, model: &Model, length: usize) -> Result<Vec<(String, f64)>> {
        ensure!(model.expert_cache().is_some(), "only a cache of experts can yield: see --expert-cache");
        let (mut random, mut sessions) = (fastrand::Rng::with_seed(1), [model.session()]);
        let cache = || model.expert_cache().unwrap_or_default();
        let mut decode_until = |done: &dyn Fn(Duration) -> bool| -> Result<Phase> {
            let (at_start, start, mut count) = (cache(), Instant::now(), 0);
            while count == 0 || !done(start.elapsed()) {
                if sessions[0].tokens().len() + STEPS > length.max(STEPS) {
                    sessions = [model.session()];
                }
                Session::feed_steps(
                    &mut sessions,
                    &[(); STEPS].map(|()| random.u32(..model.info().vocab_size as u32)),
                )?;
                count += STEPS;
            }
            let rate = count as f64 / start.elapsed().as_secs_f64();
            Ok(Phase { rate, hit_rate: hit_rate_between(at_start, cache()), slots: cache().slots as f64 })
        };

        let _warm_up = decode_until(&|time| time > PHASE)?;
        let before = decode_until(&|time| time > PHASE)?;
        let mut input = self.rival.stdin.take().context("the rival has no input")?;
        writeln!(input)?;
        let said = thread::scope(|scope| {
            let said = scope.spawn(|| self.line());
            decode_until(&|_| said.is_finished())?;
            said.join().ok().context("the thread that listens failed")?
        })?;
        let (taken, slowest) = said.split_once(' ').context("the rival's report is garbled")?;
        let during = decode_until(&|time| time > PHASE)?;
        drop(input);
        self.line()?;
        decode_until(&|time| time > RECOVERY - PHASE)?;
        let after = decode_until(&|time| time > PHASE)?;
        let figures = [
            ("taken_mib", taken.parse::<f64>()? / f64::from(1 << 20)),
            ("slowest_return_s", slowest.parse()?),
            ("before_ts", before.rate),
            ("during_ts", during.rate),
            ("after_ts", after.rate),
            ("part_during", during.rate / before.rate),
            ("part_after", after.rate / before.rate),
            ("slots_before", before.slots),
            ("slots_during", during.slots),
            ("slots_after", after.slots),
            ("hit_rate_before", before.hit_rate),
            ("hit_rate_during", during.hit_rate),
            ("hit_rate_after", after.hit_rate),
        ];
        Ok(figures.map(|(name, value)| (name.to_owned(), value)).into())
    }
}

impl Drop for Squeeze {
    fn drop(&mut self) {
        _ = self.rival.kill();
        _ = self.rival.wait();
    }
}
