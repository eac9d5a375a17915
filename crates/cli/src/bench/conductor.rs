//! Goes through the ranks' steps with them, shows the progress, and collects their timings.

use std::collections::BTreeSet;
use std::time::Duration;

use disagg_transceiver::{Device, LinkInfo, Path, RequestParams, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::drill::{self, Aftermath};
use super::job::{Drill, Job, Part, Timing, Wave, WaveKind};
use super::limit;
use super::world::{Team, World};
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
    /// The most that any rank has grown.
    pub growth: Option<u64>,
    /// The first wrong byte.
    pub wrong: Option<String>,
    /// How far a rank's clock may have been from the conductor's, if they differ.
    pub clock_error: Option<Duration>,
    pub aftermath: Aftermath,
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
    world.split(Team::Conductor)?;
    world.share::<RequestParams>(None)?;
    progress.phase("connecting");
    world.gather(&())?;
    let mut measured = Measured::default();
    let mut links = Vec::new();
    let mut first_link = None;
    for wave in job.waves() {
        progress.phase(match wave.kind {
            WaveKind::WarmUp => "warming up",
            WaveKind::Timed => "moving and checking requests",
            WaveKind::Streamed => "streaming and checking requests",
        });
        let timings = measured.follow(&mut world, &wave)?;
        links.extend(timings.iter().flat_map(|timing| timing.links.clone()));
        first_link = first_link.or(timings[1 + job.first_ranks().receiver as usize].links.first().cloned());
        progress.0.iter().for_each(|bar| bar.inc(wave.requests.end - wave.requests.start));
    }
    match job.drill {
        Some((Drill::Cancel, _)) => {
            measured.aftermath = drill::watch_cancel(&mut world)?;
            measured.follow(&mut world, &drill::SEQUEL)?;
        }
        Some((Drill::Kill, _)) => measured.aftermath = drill::watch_kill(&mut world)?,
        None => {}
    }
    links.sort_by(|a, b| a.transport.cmp(&b.transport));
    // With the whole prompt cached nothing moves, and the links say what it would have taken.
    measured.path = measured.path.or(links.iter().map(|link| link.path).reduce(Path::and));
    links.dedup();
    if job.requests > 0 {
        progress.phase("measuring the link's limit");
        let link = first_link.or(links.first().cloned());
        measured.limit_gb_per_s = limit::measure(&mut world, job, Part::Onlooker, Device::Host, link)?;
    }
    Ok(Measured { links, clock_error: world.clock.error, ..measured })
}

impl Measured {
    pub fn verdict(&self) -> Result<()> {
        self.wrong.as_ref().map_or(Ok(()), |wrong| Err(failed(format!("verification failed: {wrong}"))))
    }

    /// The distinct values of one of the links' texts.
    pub fn describe(&self, text: impl Fn(&LinkInfo) -> &str) -> String {
        Vec::from_iter(self.links.iter().map(text).collect::<BTreeSet<_>>()).join("+")
    }

    fn follow(&mut self, world: &mut World, wave: &Wave) -> Result<Vec<Timing>> {
        world.agree_on_start()?;
        let timings = world.gather(&Timing::default())?;
        self.add(wave.kind, &timings);
        self.growth = timings.iter().map(|timing| timing.growth).fold(self.growth, Ord::max);
        self.wrong = self.wrong.take().or(world.collect(None)?.into_iter().next());
        Ok(timings)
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
