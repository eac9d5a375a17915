//! Starts the ranks' processes, notices when one fails, and leaves none behind.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use disagg_transceiver::{Error, ErrorKind, GroupListener, Result};
use rustix::process::Signal;

use super::conductor::{Measured, Progress, conduct};
use super::crew::Crew;
use super::job::{Drill, Job};
use super::rank::Orders;
use super::seat::Seat;
use super::site::Endpoint;
use super::world::World;
use crate::failed;

/// How often the supervisors tell one another what has happened.
const ROUND: Duration = Duration::from_millis(100);
/// One failure makes others. This many quiet rounds are spent hearing them, to tell the cause from its effects.
const AFTERMATH: u32 = 3;
/// From the end of the measurements. A rank's own shutdown takes at most 11 s.
const EXIT_TIMEOUT: Duration = Duration::from_secs(60);

/// The libraries pick interfaces themselves. Ranks that meet on loopback stay there, unless the user says otherwise.
const LOOPBACK: [&str; 3] = ["UCX_NET_DEVICES", "FI_TCP_IFACE", "NCCL_SOCKET_IFNAME"];

enum Event {
    Conducted(Result<Measured>),
    /// One of our ranks has written its error, or closed its output without one.
    Ended(usize, Option<Error>),
}

/// Dropping it ends them.
struct Ranks(Vec<Child>);

impl Drop for Ranks {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| _ = child.kill());
        self.0.iter_mut().for_each(|child| _ = child.wait());
    }
}

/// One run. An error is the same for the whole crew, but only the leader's measurements are filled in.
pub fn supervise(crew: &mut Crew, seats: &[Seat], job: &Job, progress: &Progress) -> Result<Measured> {
    progress.phase(&format!("starting {} ranks", job.ranks()));
    let (listener, world) = crew.agree(crew.leads().then(|| crew.site.listen()).transpose())?.unzip();
    let world = crew.group.share(world)?;
    let mut ranks = Ranks(Vec::new());
    let (events, inbox) = mpsc::channel();
    let started = seats.iter().enumerate().try_for_each(|(index, seat)| {
        let mut child = start(crew, *seat, job, &world)?;
        let output = child.stdout.take();
        let events = events.clone();
        ranks.0.push(child);
        std::thread::spawn(move || listen(output, |said| _ = events.send(Event::Ended(index, said))));
        Ok(())
    });
    crew.agree(started)?;
    let mut running = seats.len() + usize::from(listener.is_some());
    if let Some(listener) = listener {
        start_conductor(listener, crew, job, progress, events);
    }

    let mut measured = Measured::default();
    let mut errors = Vec::new();
    let mut quiet = 0;
    let mut measured_at = None;
    while quiet < AFTERMATH {
        let deadline = Instant::now() + ROUND;
        let mut news = Vec::new();
        while running > 0
            && let Ok(event) = inbox.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            running -= 1;
            news.extend(match event {
                Event::Conducted(result) => {
                    measured_at = Some(Instant::now());
                    result.map(|result| measured = result).err()
                }
                Event::Ended(index, said) => failure(&mut ranks.0[index], said, job, seats[index].rank),
            });
        }
        if running > 0 && measured_at.take_if(|end: &mut Instant| end.elapsed() > EXIT_TIMEOUT).is_some() {
            news.push(failed(format!("{running} ranks had not exited {EXIT_TIMEOUT:?} after the run")));
        }
        let (all_running, all_news): (Vec<_>, Vec<_>) =
            crew.group.gather(&(running, news))?.into_iter().unzip();
        let news = all_news.concat();
        quiet = if errors.is_empty() || !news.is_empty() { 0 } else { quiet + 1 };
        errors.extend(news);
        if all_running.iter().all(|&running| running == 0) {
            break;
        }
    }
    let cause = errors.into_iter().min_by_key(|error| {
        matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Shutdown | ErrorKind::Cancelled)
    });
    cause.map_or(Ok(measured), Err)
}

fn start(crew: &Crew, seat: Seat, job: &Job, world: &Endpoint) -> Result<Child> {
    let orders = Orders { job: job.clone(), seat, site: crew.site.clone(), world: world.clone() };
    let orders = serde_json::to_vec(&orders).map_err(failed)?;
    let mut command = Command::new(std::env::current_exe().map_err(failed)?);
    command.args(["bench-rank", &std::process::id().to_string()]).args(crew.verbose.then_some("--verbose"));
    if crew.launch.is_some() {
        command.env("DISAGG_BIND", crew.site.bind.to_string());
    }
    if crew.site.bind.is_loopback() {
        command.envs(
            LOOPBACK.into_iter().filter(|name| std::env::var_os(name).is_none()).map(|name| (name, "lo")),
        );
    }
    // NCCL refuses two ranks on one GPU, unless each believes that it has a host of its own.
    if seat.shares_gpu {
        command.env("NCCL_HOSTID", format!("disagg-{}-{}", std::process::id(), seat.rank));
    }
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut child = child.map_err(|cause| failed(format!("cannot start a rank: {cause}")))?;
    // A rank that does not take its orders has ended, and is reported for that.
    let _ = child.stdin.take().map(|mut input| input.write_all(&orders));
    Ok(child)
}

fn start_conductor(
    listener: GroupListener,
    crew: &Crew,
    job: &Job,
    progress: &Progress,
    events: mpsc::Sender<Event>,
) {
    let site = crew.site.clone();
    let job = job.clone();
    let progress = progress.clone();
    let run = move || {
        let settings = job.links.settings()?;
        conduct(&job, World::new(listener.accept(job.ranks() + 1, &settings)?, site, settings)?, &progress)
    };
    std::thread::spawn(move || {
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run));
        events.send(Event::Conducted(result.unwrap_or_else(|_| Err(failed("the conductor panicked"))))).ok()
    });
}

fn listen(output: Option<ChildStdout>, ended: impl FnOnce(Option<Error>)) {
    let lines = output.into_iter().flat_map(|output| BufReader::new(output).split(b'\n'));
    // The libraries log to this output too, and that belongs with our own log.
    let mut errors = lines.map_while(Result::ok).filter_map(|line| {
        serde_json::from_slice(&line).map_err(|_| eprintln!("{}", String::from_utf8_lossy(&line))).ok()
    });
    ended(errors.next());
    errors.for_each(drop);
}

fn failure(child: &mut Child, said: Option<Error>, job: &Job, rank: u32) -> Option<Error> {
    let is_victim = matches!(job.drill, Some((Drill::Kill, pair)) if pair.sender == rank);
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
