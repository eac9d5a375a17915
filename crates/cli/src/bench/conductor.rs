//! Goes through the ranks' steps with them, shows the progress, and collects their timings.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use disagg_transceiver::{LinkInfo, Path, RequestParams, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::job::{Job, Timing, WaveKind, World};
use super::limit::{self, Part};
use crate::failed;

#[derive(Default)]
pub struct Measured {
    /// For each timed request: from the first rank's receive call to the last one's success.
    pub latencies: Vec<Duration>,
    /// The timed waves' durations, added up.
    pub wall_time: Duration,
    /// For each streamed request: from the end of the last layer to the last rank's success.
    pub tails: Vec<Duration>,
    /// One of each kind.
    pub links: Vec<LinkInfo>,
    pub limit_gb_per_s: f64,
    pub path: Option<Path>,
    /// The first wrong byte.
    pub wrong: Option<String>,
}

/// A bar on a terminal, and a line for each phase elsewhere.
#[derive(Clone)]
pub struct Progress(Option<ProgressBar>);

impl Progress {
    pub fn new(job: &Job) -> Self {
        let requests = 1 + u64::from(job.requests) * if job.streaming.is_some() { 2 } else { 1 };
        let style = ProgressStyle::with_template("{spinner} {bar:30} {pos}/{len} requests, {msg}");
        let bar =
            ProgressBar::new(requests).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        Self(Some(bar.with_finish(ProgressFinish::AndClear)))
    }

    pub fn silent() -> Self {
        Self(None)
    }

    pub fn phase(&self, phase: &str) {
        let Some(bar) = &self.0 else { return };
        if bar.is_hidden() && bar.message() != phase {
            eprintln!("{phase}");
        }
        bar.set_message(phase.to_owned());
    }
}

pub fn conduct(job: &Job, mut world: World, progress: &Progress) -> Result<Measured> {
    world.share(Some(job.clone()))?;
    world.collect::<SocketAddr>(None)?;
    world.share::<RequestParams>(None)?;
    let (mut measured, mut links) = (Measured::default(), Vec::new());
    for wave in job.waves() {
        progress.phase(match wave.kind {
            WaveKind::WarmUp => "warming up",
            WaveKind::Timed => "moving and checking requests",
            WaveKind::Streamed => "streaming and checking requests",
        });
        world.agree_on_start()?;
        let timings = world.gather(&Timing::default())?;
        links.extend(timings.iter().flat_map(|timing| timing.links.clone()));
        measured.add(wave.kind, &timings);
        measured.wrong = measured.wrong.or(world.collect(None)?.into_iter().next());
        progress.0.iter().for_each(|bar| bar.inc(wave.requests.end - wave.requests.start));
    }
    links.sort_by(|a, b| a.transport.cmp(&b.transport));
    // With the whole prompt cached nothing moves, and the links say what it would have taken.
    measured.path = measured.path.or(links.iter().map(|link| link.path).reduce(Path::and));
    links.dedup();
    if job.requests > 0 {
        progress.phase("measuring the link's limit");
        measured.limit_gb_per_s = limit::measure(&mut world, job, Part::Onlooker, links.first().cloned())?;
    }
    measured.links = links;
    Ok(measured)
}

impl Measured {
    pub fn verdict(&self) -> Result<()> {
        self.wrong.as_ref().map_or(Ok(()), |wrong| Err(failed(format!("verification failed: {wrong}"))))
    }

    /// The distinct values of one of the links' texts.
    pub fn describe(&self, text: impl Fn(&LinkInfo) -> &str) -> String {
        Vec::from_iter(self.links.iter().map(text).collect::<BTreeSet<_>>()).join("+")
    }

    fn add(&mut self, kind: WaveKind, timings: &[Timing]) {
        let mut receivers =
            timings.iter().map(|timing| &timing.requests).filter(|requests| !requests.is_empty());
        let mut requests = receivers.next().cloned().unwrap_or_default();
        for (all, one) in receivers.flat_map(|rank| rank.iter().enumerate()) {
            requests[all] = requests[all].start.min(one.start)..requests[all].end.max(one.end);
        }
        let start = requests.iter().map(|request| request.start).min().unwrap_or_default();
        let end = requests.iter().map(|request| request.end).max().unwrap_or_default();
        match kind {
            WaveKind::WarmUp => {}
            WaveKind::Timed => {
                self.latencies.extend(requests.iter().map(|request| request.end - request.start));
                self.wall_time += end - start;
                self.path =
                    timings.iter().filter_map(|timing| timing.path).chain(self.path).reduce(Path::and);
            }
            WaveKind::Streamed => self.tails.extend(
                timings
                    .iter()
                    .filter_map(|timing| timing.prefill_end)
                    .max()
                    .map(|last| end.saturating_sub(last)),
            ),
        }
    }
}
