//! `disagg bench --sweep`: every transport's speed, and how it takes a cancel and a killed rank.
//!
//! Each of the three is a run with processes of its own, so that one's failure spoils no other.

use disagg_transceiver::{ErrorKind, Result};
use serde::Serialize;

use super::fault_test::Recovery;
use super::job::{FaultTest, Job, Pair, PlannedFault};
use super::processes::supervise;
use super::progress::Progress;
use super::rank_placement::RankPlacement;
use super::report::{self, Report};
use super::supervisors::Supervisors;
use crate::output::{self, list, size, table, time};
use crate::{failed, invalid};

const LEGEND: [[&str; 2]; 7] = [
    ["lanes", "the devices and protocols that the transport's library chose"],
    ["path", "mapped and direct go from page to page; staged goes through buffers"],
    ["limit", "GB/s for as many bytes in one plain, contiguous copy on that link"],
    ["share", "GB/s as a share of that limit"],
    ["verified", "whether every byte that arrived was right"],
    ["cancel", "how soon the pages of a request that was cancelled midway came back"],
    ["killed rank", "how soon the death of a prefill rank was noticed, and if the pages came back"],
];

/// Scripts depend on the JSON keys.
#[derive(Serialize)]
struct Sweep {
    bytes: u64,
    memory: &'static str,
    transports: Vec<Row>,
}

#[derive(Default, Serialize)]
struct Row {
    transport: String,
    available: bool,
    passed: bool,
    /// Why it is unavailable, or why its requests failed.
    problem: Option<String>,
    /// What `bench --json` gives for it.
    bench: Option<Report>,
    share: Option<f64>,
    cancel: Option<Cancel>,
    kill: Option<Kill>,
}

#[derive(Serialize)]
struct Cancel {
    released_ms: Option<f64>,
    problem: Option<String>,
}

#[derive(Serialize)]
struct Kill {
    reported_ms: Option<f64>,
    /// `released` or `quarantined`.
    pages: Option<&'static str>,
    problem: Option<String>,
}

impl Kill {
    fn new(test: &Result<Recovery>) -> Self {
        let (pages, problem) = match test {
            Ok(Recovery { quarantined: false, .. }) => (Some("released"), None),
            Ok(_) => (Some("quarantined"), Some("its link was not fenced within shutdown_timeout_ms".into())),
            Err(error) => (None, Some(error.to_string())),
        };
        Self { reported_ms: took_ms(test), pages, problem }
    }
}

pub fn run(supervisors: &mut Supervisors, placements: &[RankPlacement], job: &Job, json: bool) -> Result<()> {
    let nothing_moves = || invalid("--sweep needs bytes to move; lower --cached-tokens");
    let pair = *job.pairs()?.first().ok_or_else(nothing_moves)?;
    let memory = if job.on_gpu { "gpu" } else { "host" };
    let mut sweep = Sweep { bytes: job.shape.bytes()?, memory, transports: Vec::new() };
    for transport in job.links.transports()? {
        let job = Job { links: job.links.only(transport.name()), ..job.clone() };
        sweep.transports.push(examine(supervisors, placements, &job, pair)?);
        // A lost supervisor is no fault of the transport's, and ends the sweep.
        supervisors.group.barrier()?;
    }
    if !supervisors.leads() {
        return Ok(());
    }
    if json { output::print_json(&sweep) } else { output::print(&sweep.to_text(job)) }?;
    sweep.verdict()
}

fn examine(
    supervisors: &mut Supervisors,
    placements: &[RankPlacement],
    job: &Job,
    pair: Pair,
) -> Result<Row> {
    let transport = job.links.transport.clone();
    let leads = supervisors.leads();
    let progress = |job: &Job, title: &str| {
        if leads { Progress::new(job, &format!("{transport}, {title}")) } else { Progress::silent() }
    };
    let measured = supervise(supervisors, placements, job, &progress(job, "speed"));
    let measured = match measured {
        Ok(measured) => measured,
        Err(error) if error.kind() == ErrorKind::Invalid => return Err(error),
        Err(error) => {
            let available = error.kind() != ErrorKind::Unavailable;
            return Ok(Row { transport, available, problem: Some(error.to_string()), ..Row::default() });
        }
    };
    let mut run_fault_test = |test, title| -> Result<Recovery> {
        let job =
            Job { requests: 0, concurrency: 1, fault_test: Some(PlannedFault { test, pair }), ..job.clone() };
        let measured = supervise(supervisors, placements, &job, &progress(&job, title))?;
        measured.verdict()?;
        Ok(measured.recovery)
    };
    let cancel = run_fault_test(FaultTest::Cancel, "a cancel");
    let kill = Kill::new(&run_fault_test(FaultTest::Kill, "a killed rank"));
    let bench = Report::new(job, job.shape.bytes()?, &measured);
    Ok(Row {
        transport,
        available: true,
        passed: measured.wrong.is_none() && cancel.is_ok() && kill.problem.is_none(),
        problem: problem(&measured.verdict()),
        share: Some(bench.share()),
        bench: Some(bench),
        cancel: Some(Cancel { released_ms: took_ms(&cancel), problem: problem(&cancel) }),
        kill: Some(kill),
    })
}

fn took_ms(fault_test: &Result<Recovery>) -> Option<f64> {
    fault_test.as_ref().ok().map(|recovery| recovery.took.as_secs_f64() * 1e3)
}

fn problem<T>(result: &Result<T>) -> Option<String> {
    result.as_ref().err().map(ToString::to_string)
}

impl Sweep {
    fn verdict(&self) -> Result<()> {
        let available = Vec::from_iter(self.transports.iter().filter(|row| row.available));
        let faulty = Vec::from_iter(available.iter().filter(|row| !row.passed).map(|row| &*row.transport));
        if available.is_empty() {
            return Err(failed("no transport that was asked for is available"));
        }
        if !faulty.is_empty() {
            return Err(failed(format!("a check failed on {}", faulty.join(", "))));
        }
        Ok(())
    }

    fn to_text(&self, job: &Job) -> String {
        let mut heading = job.shape.heading();
        heading.push(["size".into(), format!("{} a request, in {} memory", size(self.bytes), self.memory)]);
        heading.push(report::run_row(job));
        let results = table(
            ["transport", "lanes", "path", "GB/s", "limit", "share", "verified", "cancel", "killed rank"],
            self.transports.iter().map(Row::cells),
        );
        let notes: String = self.transports.iter().flat_map(Row::notes).collect();
        let legend = list(LEGEND.map(|row| row.map(String::from)));
        format!("{}\n\n{results}\n\n{legend}\n{notes}", list(heading)).trim_end().into()
    }
}

impl Row {
    fn cells(&self) -> [String; 9] {
        let name = self.transport.clone();
        let none = || String::from("-");
        let (Some(bench), Some(cancel), Some(kill)) = (&self.bench, &self.cancel, &self.kill) else {
            let verdict = if self.available { "FAILED" } else { "unavailable" };
            return [name, none(), verdict.into(), none(), none(), none(), none(), none(), none()];
        };
        let [rate, limit, share, path, verified] = bench.cells();
        let lanes = if bench.lanes.is_empty() { none() } else { bench.lanes.clone() };
        let cancel = cancel.released_ms.map(|took| format!("released in {}", time(took)));
        let kill = kill
            .reported_ms
            .zip(kill.pages)
            .map(|(took, pages)| format!("reported in {}, pages {pages}", time(took)));
        let [cancel, kill] = [cancel, kill].map(|cell| cell.unwrap_or_else(|| "FAILED".into()));
        [name, lanes, path, rate, limit, share, verified, cancel, kill]
    }

    fn notes(&self) -> impl Iterator<Item = String> {
        let problems = [
            (if self.available { "failed" } else { "is unavailable" }, self.problem.as_ref()),
            ("failed the cancel", self.cancel.as_ref().and_then(|cancel| cancel.problem.as_ref())),
            ("failed the killed rank", self.kill.as_ref().and_then(|kill| kill.problem.as_ref())),
        ];
        problems
            .into_iter()
            .filter_map(|(what, problem)| Some(format!("\n{} {what}: {}", self.transport, problem?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_that_needed_an_eviction_fail_the_killed_rank() {
        let kill = |quarantined| Kill::new(&Ok(Recovery { quarantined, ..Recovery::default() }));
        assert_eq!((kill(false).pages, kill(false).problem), (Some("released"), None));
        assert_eq!(kill(true).pages, Some("quarantined"));
        assert!(kill(true).problem.is_some());
    }
}
