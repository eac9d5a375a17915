//! Starts the ranks' processes, notices when one fails, and leaves none behind.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdout, Stdio};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use disagg_transceiver::{Error, ErrorKind, GroupListener, Result};
use disagg_transport::native::rdma_cards;
use rustix::process::Signal;

use super::all_ranks::AllRanks;
use super::conductor::{Measured, conduct};
use super::job::{FaultTest, Job, PlannedFault};
use super::library_log::LibraryLog;
use super::listen_address::Endpoint;
use super::progress::Progress;
use super::rank::Orders;
use super::rank_placement::RankPlacement;
use super::supervisors::Supervisors;
use crate::output::counted;
use crate::{failed, log, this_program};

/// How often the supervisors tell one another what has happened.
const ROUND: Duration = Duration::from_millis(100);
/// One failure makes others. This many quiet rounds are spent hearing them, to tell the cause from its effects.
const QUIET_ROUNDS: u32 = 3;
/// From the end of the measurements. A rank's own shutdown takes at most 11 s.
const EXIT_TIMEOUT: Duration = Duration::from_secs(60);

enum Event {
    Conducted(Result<Measured>),
    /// One of our ranks has written its error, or closed its output without one.
    Ended(usize, Option<Error>),
}

/// The processes that this supervisor has started. Dropping it kills them.
struct Ranks(Vec<Child>);

impl Drop for Ranks {
    fn drop(&mut self) {
        // Kill all before waiting for any, so that they end side by side.
        for child in &mut self.0 {
            let _ = child.kill();
        }
        for child in &mut self.0 {
            let _ = child.wait();
        }
    }
}

/// One run. An error is the same for all supervisors, but only the leader's measurements are filled in.
pub fn supervise(
    supervisors: &mut Supervisors,
    placements: &[RankPlacement],
    job: &Job,
    progress: &Progress,
) -> Result<Measured> {
    progress.phase(&format!("starting {} ranks", job.ranks()));
    let listening =
        if supervisors.leads() { supervisors.listen_address.listen().map(Some) } else { Ok(None) };
    let (listener, conductor) = supervisors.agree(listening)?.unzip();
    let conductor = supervisors.group.share(conductor)?;
    let mut ranks = Ranks(Vec::new());
    let (events, inbox) = mpsc::channel();
    let library_log = Arc::new(LibraryLog::new());
    let started = placements.iter().enumerate().try_for_each(|(index, placement)| {
        let mut child = start(supervisors, *placement, job, &conductor)?;
        let output = child.stdout.take();
        let events = events.clone();
        let library_log = library_log.clone();
        ranks.0.push(child);
        std::thread::spawn(move || {
            listen(output, &library_log, |said| _ = events.send(Event::Ended(index, said)))
        });
        Ok(())
    });
    supervisors.agree(started)?;
    let mut running = placements.len() + usize::from(listener.is_some());
    if let Some(listener) = listener {
        start_conductor(listener, supervisors, job, progress, events);
    }

    let mut measured = Measured::default();
    let mut errors = Vec::new();
    let mut quiet = 0;
    let mut measured_at = None;
    while quiet < QUIET_ROUNDS {
        let deadline = Instant::now() + ROUND;
        let mut news = Vec::new();
        while running > 0
            && let Ok(event) = inbox.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            running -= 1;
            match event {
                Event::Conducted(result) => {
                    measured_at = Some(Instant::now());
                    match result {
                        Ok(result) => measured = result,
                        Err(error) => news.push(error),
                    }
                }
                Event::Ended(index, said) => {
                    news.extend(failure(&mut ranks.0[index], said, job, placements[index].rank));
                }
            }
        }
        if running > 0 && measured_at.is_some_and(|end: Instant| end.elapsed() > EXIT_TIMEOUT) {
            // Report it only once.
            measured_at = None;
            news.push(failed(format!(
                "{} had not exited {EXIT_TIMEOUT:?} after the run",
                counted(running as u32, "rank")
            )));
        }
        let (all_running, all_news): (Vec<_>, Vec<_>) =
            supervisors.group.gather(&(running, news))?.into_iter().unzip();
        let news = all_news.concat();
        quiet = if errors.is_empty() || !news.is_empty() { 0 } else { quiet + 1 };
        errors.extend(news);
        if all_running.iter().all(|&running| running == 0) {
            break;
        }
    }
    // These kinds are usually the effects of another failure, so any other kind is reported first.
    let cause = errors.into_iter().min_by_key(|error| {
        matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Shutdown | ErrorKind::Cancelled)
    });
    match cause {
        Some(error) => {
            library_log.show();
            Err(error)
        }
        None => Ok(measured),
    }
}

fn start(
    supervisors: &Supervisors,
    placement: RankPlacement,
    job: &Job,
    conductor: &Endpoint,
) -> Result<Child> {
    let orders = Orders {
        job: job.clone(),
        placement,
        listen_address: supervisors.listen_address.clone(),
        conductor: conductor.clone(),
    };
    let orders = serde_json::to_vec(&orders).map_err(failed)?;
    let mut command = this_program()?;
    command
        .args(["bench-rank", &std::process::id().to_string()])
        .args(log::is_verbose().then_some("--verbose"));
    if supervisors.launch.is_some() {
        command.env("DISAGG_BIND", supervisors.listen_address.bind.to_string());
    } else {
        // No firewall lies between ranks on one host, and a server that runs here may hold all of its `ports`.
        command.env("DISAGG_PORTS", "0");
    }
    if supervisors.listen_address.bind.is_loopback() {
        command.envs(keeping_to_this_host().into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
    }
    command.envs(job.variables.iter().cloned());
    // NCCL refuses two ranks on one GPU, unless each believes that it has a host of its own.
    if placement.shares_gpu {
        command.env("NCCL_HOSTID", format!("disagg-{}-{}", std::process::id(), placement.rank));
    }
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut child = child.map_err(|cause| failed(format!("cannot start a rank: {cause}")))?;
    // A rank that does not take its orders has ended, and is reported for that.
    if let Some(mut input) = child.stdin.take() {
        let _ = input.write_all(&orders);
    }
    Ok(child)
}

/// The libraries pick interfaces themselves. Ranks that meet on loopback stay there, or loop through an RDMA card.
fn keeping_to_this_host() -> [(&'static str, String); 3] {
    let mut devices = vec!["lo".to_owned()];
    devices.extend(rdma_cards().into_iter().flat_map(|card| card.ports));
    [
        ("UCX_NET_DEVICES", devices.join(",")),
        ("FI_TCP_IFACE", "lo".into()),
        ("NCCL_SOCKET_IFNAME", "lo".into()),
    ]
}

fn start_conductor(
    listener: GroupListener,
    supervisors: &Supervisors,
    job: &Job,
    progress: &Progress,
    events: mpsc::Sender<Event>,
) {
    let listen_address = supervisors.listen_address.clone();
    let job = job.clone();
    let progress = progress.clone();
    let run = move || {
        let settings = job.links.settings()?;
        conduct(
            &job,
            AllRanks::new(listener.accept(job.ranks() + 1, &settings)?, listen_address, settings)?,
            &progress,
        )
    };
    std::thread::spawn(move || {
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run));
        events.send(Event::Conducted(result.unwrap_or_else(|_| Err(failed("the conductor panicked"))))).ok()
    });
}

/// Reads a rank's output to its end. Calls `ended` with the first error there, or with `None` at the end.
fn listen(output: Option<ChildStdout>, library_log: &LibraryLog, ended: impl FnOnce(Option<Error>)) {
    let lines = output.into_iter().flat_map(|output| BufReader::new(output).split(b'\n'));
    // The libraries log to this output too.
    let mut errors = lines.map_while(Result::ok).filter_map(|line| {
        let error = serde_json::from_slice(&line).ok();
        if error.is_none() {
            library_log.add(String::from_utf8_lossy(&line).into_owned());
        }
        error
    });
    ended(errors.next());
    // Go on reading the log.
    errors.for_each(drop);
}

/// Why a rank failed, if it did: the error that it `said`, or else how its process ended.
fn failure(child: &mut Child, said: Option<Error>, job: &Job, rank: u32) -> Option<Error> {
    let is_victim =
        matches!(job.fault_test, Some(PlannedFault { test: FaultTest::Kill, pair }) if pair.sender == rank);
    let error = said.or_else(|| {
        let status = child.wait().ok().filter(|status| !status.success())?;
        match status.signal() {
            Some(signal) if is_victim && signal == Signal::KILL.as_raw() => None,
            Some(signal) => Some(failed(format!("its process was killed by signal {signal}"))),
            None => Some(failed(format!("its process ended with {status}"))),
        }
    })?;
    Some(match rank.checked_sub(job.shape.context.topology.size()) {
        None => error.context(format_args!("context rank {rank}")),
        Some(rank) => error.context(format_args!("generation rank {rank}")),
    })
}
