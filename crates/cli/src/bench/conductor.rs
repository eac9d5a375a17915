//! Goes through the ranks' steps with them, shows the progress, and collects their timings.

use std::collections::BTreeSet;
use std::time::Duration;

use disagg_transceiver::{Device, LinkInfo, Path, RequestParams, Result};

use super::all_ranks::{AllRanks, Team};
use super::fault_test::{self, Recovery};
use super::job::{FaultTest, Job, Part, PlannedFault, Timing, Wave, WaveKind};
use super::limit;
use super::progress::Progress;
use crate::failed;

#[derive(Default)]
pub struct Measured {
    /// For each timed request: from the first rank's receive call to the last one's success.
    pub latencies: Vec<Duration>,
    /// The timed waves' durations, added up.
    pub wall_time: Duration,
    /// What all ranks have put on their links in those waves.
    pub wire_bytes: u64,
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
    pub recovery: Recovery,
}

pub fn conduct(job: &Job, mut all_ranks: AllRanks, progress: &Progress) -> Result<Measured> {
    // Each collective here matches one in `Rank::start` or `Rank::run`, in the same order.
    all_ranks.split(Team::Conductor)?;
    all_ranks.share::<RequestParams>(None)?;
    progress.phase("connecting");
    all_ranks.gather(&())?;
    let mut measured = Measured::default();
    let mut links = Vec::new();
    let mut first_link = None;
    for wave in job.waves() {
        progress.phase(match wave.kind {
            WaveKind::WarmUp => "warming up",
            WaveKind::Timed => "moving and checking requests",
            WaveKind::Streamed => "streaming and checking requests",
        });
        let timings = measured.follow(&mut all_ranks, &wave)?;
        links.extend(timings.iter().flat_map(|timing| timing.links.clone()));
        first_link = first_link.or(timings[1 + job.first_ranks().receiver as usize].links.first().cloned());
        progress.count(wave.requests.end - wave.requests.start);
    }
    match job.fault_test {
        Some(PlannedFault { test: FaultTest::Cancel, .. }) => {
            measured.recovery = fault_test::watch_cancel(&mut all_ranks)?;
            measured.follow(&mut all_ranks, &fault_test::FOLLOW_UP)?;
        }
        Some(PlannedFault { test: FaultTest::Kill, .. }) => {
            measured.recovery = fault_test::watch_kill(&mut all_ranks)?
        }
        None => {}
    }
    links.sort_by(|a, b| a.transport.cmp(&b.transport));
    // With the whole prompt cached nothing moves, and the links say what it would have taken.
    measured.path = measured.path.or(links.iter().map(|link| link.path).reduce(Path::and));
    links.dedup();
    if job.requests > 0 {
        progress.phase("measuring the link's limit");
        let link = first_link.or(links.first().cloned());
        measured.limit_gb_per_s = limit::measure(&mut all_ranks, job, Part::Onlooker, Device::Host, link)?;
    }
    Ok(Measured { links, clock_error: all_ranks.clock.error, ..measured })
}

impl Measured {
    pub fn verdict(&self) -> Result<()> {
        match &self.wrong {
            Some(wrong) => Err(failed(format!("verification failed: {wrong}"))),
            None => Ok(()),
        }
    }

    /// The distinct values of one of the links' texts.
    pub fn describe(&self, text: impl Fn(&LinkInfo) -> &str) -> String {
        Vec::from_iter(self.links.iter().map(text).collect::<BTreeSet<_>>()).join("+")
    }

    /// The conductor's part in one wave. Returns each process's timing, its own empty one first.
    fn follow(&mut self, all_ranks: &mut AllRanks, wave: &Wave) -> Result<Vec<Timing>> {
        all_ranks.agree_on_start()?;
        let timings = all_ranks.gather(&Timing::default())?;
        self.add(wave.kind, &timings);
        self.growth = timings.iter().map(|timing| timing.growth).fold(self.growth, Ord::max);
        self.wrong = self.wrong.take().or(all_ranks.collect(None)?.into_iter().next());
        Ok(timings)
    }

    fn add(&mut self, kind: WaveKind, timings: &[Timing]) {
        let mut receivers =
            timings.iter().map(|timing| &timing.requests).filter(|requests| !requests.is_empty());
        let mut requests = receivers.next().cloned().unwrap_or_default();
        // A request lasts from its earliest start on any rank to its latest end.
        for (index, span) in receivers.flat_map(|rank| rank.iter().enumerate()) {
            requests[index] = requests[index].start.min(span.start)..requests[index].end.max(span.end);
        }
        let start = requests.iter().map(|request| request.start).min().unwrap_or_default();
        let end = requests.iter().map(|request| request.end).max().unwrap_or_default();
        match kind {
            WaveKind::WarmUp => {}
            WaveKind::Timed => {
                self.latencies.extend(requests.iter().map(|request| request.end - request.start));
                self.wall_time += end - start;
                self.wire_bytes += timings.iter().map(|timing| timing.wire_bytes).sum::<u64>();
                self.path =
                    timings.iter().filter_map(|timing| timing.path).chain(self.path).reduce(Path::and);
            }
            WaveKind::Streamed => {
                if let Some(prefill_end) = timings.iter().filter_map(|timing| timing.prefill_end).max() {
                    self.tails.push(end.saturating_sub(prefill_end));
                }
            }
        }
    }
}
