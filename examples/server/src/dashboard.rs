//! The server at a glance, in the terminal.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::HumanBytes;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Gauge, Paragraph, RenderDirection, Row, Sparkline, Table};
use ratatui::{DefaultTerminal, Frame};

use super::Server;
use super::activity::{Live, Snapshot};
use super::worker::Tokens;
use crate::notes;

const REDRAW: Duration = Duration::from_millis(200);
const SAMPLE: Duration = Duration::from_secs(1);
/// More samples and lines than any screen shows.
const HISTORY: usize = 512;
/// From this width on, the two charts stand side by side.
const WIDE: u16 = 80;

/// Has the screen, and the notes, until it is dropped.
pub struct Dashboard(Option<JoinHandle<()>>);

impl Dashboard {
    pub fn show(server: Arc<Server>, address: SocketAddr) -> Result<Dashboard> {
        let (mut screen, (sender, diverted)) = (ratatui::try_init()?, mpsc::channel());
        notes::divert(Some(sender));
        let mut view = View { server, address, rates: VecDeque::new(), log: VecDeque::new() };
        Ok(Dashboard(Some(thread::spawn(move || {
            let result = view.run(&mut screen, &diverted);
            notes::divert(None);
            // On a terminal that has gone, showing the cursor fails, and dropping the screen would then panic.
            _ = ratatui::try_restore().and_then(|()| screen.show_cursor());
            std::mem::forget(screen);
            if let Err(error) = result {
                log::warn!("the dashboard has closed: {error}");
            }
        }))))
    }
}

impl Drop for Dashboard {
    fn drop(&mut self) {
        notes::divert(None);
        _ = self.0.take().map(JoinHandle::join);
    }
}

struct View {
    server: Arc<Server>,
    address: SocketAddr,
    /// Tokens generated and read in each second. Here and in the log, the latest is first.
    rates: VecDeque<[u64; 2]>,
    log: VecDeque<String>,
}

impl View {
    fn run(&mut self, screen: &mut DefaultTerminal, notes: &Receiver<String>) -> std::io::Result<()> {
        let (mut sampled, mut counted) = (Instant::now(), [0; 2]);
        loop {
            self.log.truncate(HISTORY);
            match notes.try_recv() {
                Ok(note) => {
                    self.log.push_front(note);
                    continue;
                }
                Err(TryRecvError::Disconnected) => return Ok(()),
                Err(TryRecvError::Empty) => {}
            }
            let now = self.server.activity.snapshot();
            if sampled.elapsed() >= SAMPLE {
                let Tokens { prompt, cached, generated, .. } = now.totals;
                let (counts, seconds) = ([generated, prompt - cached], sampled.elapsed().as_secs_f64());
                self.rates
                    .push_front([0, 1].map(|kind| ((counts[kind] - counted[kind]) as f64 / seconds) as u64));
                self.rates.truncate(HISTORY);
                (sampled, counted) = (Instant::now(), counts);
            }
            screen.draw(|frame| self.draw(frame, &now))?;
            // With the terminal raw, Ctrl-C is a key like any other.
            if event::poll(REDRAW)?
                && let Event::Key(key) = event::read()?
                && key.is_press()
                && matches!(
                    (key.code, key.modifiers),
                    (KeyCode::Char('q'), _) | (KeyCode::Char('c'), KeyModifiers::CONTROL)
                )
            {
                self.server.quit.notify_one();
            }
        }
    }

    fn draw(&self, frame: &mut Frame, now: &Snapshot) {
        let (gauges, is_wide) = (self.gauges(), frame.area().width >= WIDE);
        let heights =
            [Length(2), Fill(if is_wide { 2 } else { 3 }), Length(gauges.len() as u16 + 1), Fill(2), Fill(1)];
        let [heading, charts, usage, requests, log] = Layout::vertical(heights).areas(frame.area());
        let title = Line::from(vec![
            self.server.name.as_str().bold(),
            format!("  http://{}/v1", self.address).into(),
            "  q quits".dim(),
        ]);
        let device = Line::from(self.server.model.device().description.as_str()).dim();
        frame.render_widget(Paragraph::new(vec![title, device]), heading);

        let halves = if is_wide { Layout::horizontal([Fill(1); 2]) } else { Layout::vertical([Fill(1); 2]) };
        for (kind, area) in halves.areas::<2>(charts).into_iter().enumerate() {
            let rates: Vec<u64> =
                self.rates.iter().take(area.width.into()).map(|rates| rates[kind]).collect();
            let (latest, peak) = (rates.first().unwrap_or(&0), rates.iter().max().unwrap_or(&0));
            let title = format!(" {}: {latest} tok/s, peak {peak} ", ["Generated", "Read"][kind]);
            let chart = Sparkline::default().data(&rates).direction(RenderDirection::RightToLeft);
            frame.render_widget(
                chart.fg([Color::Green, Color::Cyan][kind]).block(Block::bordered().title(title)),
                area,
            );
        }

        for ((name, part, label), line) in gauges.into_iter().zip(usage.rows()) {
            let [left, right] = Layout::horizontal([Length(9), Fill(1)]).areas(line);
            frame.render_widget(name, left);
            match part {
                Some(part) => frame.render_widget(
                    Gauge::default().ratio(part.clamp(0.0, 1.0)).label(label).gauge_style(Color::Blue),
                    right,
                ),
                None => frame.render_widget(label, right),
            }
        }
        self.draw_requests(frame, requests, now);
        let lines = self.log.iter().take(log.height.saturating_sub(2).into()).rev();
        let lines = Paragraph::new(Vec::from_iter(lines.map(|line| Line::from(line.as_str()))));
        frame.render_widget(lines.block(Block::bordered().title(" Log ")), log);
    }

    /// Each with its name, how full it is if that is known, and its label.
    fn gauges(&self) -> Vec<(&'static str, Option<f64>, String)> {
        let (kv, memory) = (self.server.model.cache_use(), self.server.model.memory());
        let part = |part: usize, whole: usize| Some(part as f64 / whole.max(1) as f64);
        let [total, weights, cache] = [memory.total(), memory.weights, memory.kv_cache].map(HumanBytes);
        let mut gauges = vec![
            ("Memory", None, format!("{total}: weights {weights}, KV cache {cache}")),
            (
                "Context",
                part(kv.held + kv.reusable, kv.capacity),
                format!("{} held, {} kept, of {}", kv.held, kv.reusable, kv.capacity),
            ),
        ];
        gauges.extend(self.server.model.expert_cache().map(|cache| {
            let label = format!(
                "{} of {}, {}, {:.0}% hits",
                cache.slots,
                cache.experts,
                HumanBytes(cache.bytes),
                100.0 * cache.hit_rate()
            );
            ("Experts", part(cache.slots, cache.experts), label)
        }));
        gauges
    }

    fn draw_requests(&self, frame: &mut Frame, area: Rect, now: &Snapshot) {
        // The last columns go first.
        const COLUMNS: [(&str, u16); 8] = [
            ("#", 6),
            ("State", 7),
            ("In", 6),
            ("Out", 6),
            ("Time", 6),
            ("Cached", 6),
            ("Tok/s", 6),
            ("Route", 20),
        ];
        let ends =
            COLUMNS.iter().scan(2, |end, (_, width)| Some(std::mem::replace(end, *end + width + 1) + width));
        let columns = &COLUMNS[..ends.take_while(|&end| end <= area.width).count()];
        let row = |(number, Live { route, came, started, first_token, tokens, .. }): (&u64, &Live)| {
            let state = if first_token.is_some() {
                "writing"
            } else if started.is_some() {
                "reading"
            } else {
                "waiting"
            };
            let rate = first_token
                .filter(|_| tokens.generated > 1)
                .map(|first| (tokens.generated - 1) as f64 / first.elapsed().as_secs_f64());
            Row::new([
                number.to_string(),
                state.into(),
                tokens.prompt.to_string(),
                tokens.generated.to_string(),
                format!("{} s", came.elapsed().as_secs()),
                tokens.cached.to_string(),
                rate.map(|rate| format!("{rate:.0}")).unwrap_or_default(),
                route.to_string(),
            ])
        };
        let waiting = now.live.values().filter(|request| request.started.is_none()).count();
        let title =
            format!(" {} running, {waiting} waiting, {} in all ", now.live.len() - waiting, now.requests);
        let table = Table::new(now.live.iter().map(row), columns.iter().map(|&(_, width)| width));
        let header = Row::new(columns.iter().map(|&(name, _)| name)).bold();
        frame.render_widget(table.header(header).block(Block::bordered().title(title)), area);
    }
}
