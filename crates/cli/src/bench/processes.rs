//! Starts the ranks' processes, notices when one fails, and leaves none behind.

use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use disagg_transceiver::{Error, ErrorKind, Result, TcpGroup};

use super::conductor::{Measured, Progress, conduct};
use super::job::{Job, PATIENCE, World, patient};
use crate::failed;

/// One failure makes others. This long is spent hearing them, to tell the cause from its effects.
const AFTERMATH: Duration = Duration::from_millis(300);

/// The libraries pick interfaces themselves. All ranks are on this host, so unless the user says otherwise they stay here.
const LOOPBACK: [&str; 3] = ["UCX_NET_DEVICES", "FI_TCP_IFACE", "NCCL_SOCKET_IFNAME"];

enum Event {
    Conducted(Result<Measured>),
    /// A rank has closed its output, on which it leaves its error.
    Ended(usize, String),
}

/// Dropping it ends them.
struct Ranks(Vec<Child>);

impl Drop for Ranks {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|child| _ = child.kill());
        self.0.iter_mut().for_each(|child| _ = child.wait());
    }
}

pub fn supervise(job: &Job, verbose: bool, progress: &Progress) -> Result<Measured> {
    progress.phase(&format!("starting {} ranks", job.ranks()));
    let (listener, (events, inbox)) = (TcpGroup::listen("127.0.0.1:0")?, mpsc::channel());
    let (mut ranks, size) = (Ranks(Vec::new()), job.ranks() + 1);
    for index in 0..job.ranks() as usize {
        let mut command = Command::new(std::env::current_exe().map_err(failed)?);
        command.arg("bench-rank").args([
            listener.address().to_string(),
            (index + 1).to_string(),
            size.to_string(),
            std::process::id().to_string(),
        ]);
        command.args(verbose.then_some("--verbose")).stdin(Stdio::null()).stdout(Stdio::piped());
        command.envs(
            LOOPBACK.into_iter().filter(|name| std::env::var_os(name).is_none()).map(|name| (name, "lo")),
        );
        // NCCL refuses two ranks on one GPU, unless each believes that it has a host of its own.
        command.env("NCCL_HOSTID", format!("disagg-{}-{index}", std::process::id()));
        let mut child = command.spawn().map_err(|cause| failed(format!("cannot start a rank: {cause}")))?;
        let (output, events) = (child.stdout.take(), events.clone());
        ranks.0.push(child);
        std::thread::spawn(move || {
            let mut text = String::new();
            // The libraries log to this output too, and that belongs with our own log.
            for line in output
                .into_iter()
                .flat_map(|output| BufReader::new(output).split(b'\n'))
                .map_while(Result::ok)
            {
                match String::from_utf8_lossy(&line) {
                    line if line.starts_with('{') => text = line.into(),
                    line => eprintln!("{line}"),
                }
            }
            let _ = events.send(Event::Ended(index, text));
        });
    }
    let (conducted, progress) = (job.clone(), progress.clone());
    std::thread::spawn(move || {
        let measured =
            listener.accept(size, &patient()).and_then(|group| conduct(&conducted, World(group), &progress));
        let _ = events.send(Event::Conducted(measured));
    });

    let (mut measured, mut errors) = (None, Vec::new());
    while let Ok(event) = inbox.recv_timeout(if errors.is_empty() { PATIENCE * 1000 } else { AFTERMATH }) {
        match event {
            Event::Conducted(result) => measured = result.map_err(|error| errors.push(error)).ok(),
            Event::Ended(index, text) => errors.extend(
                failure(&mut ranks.0[index], &text).map(|error| error.context(name(job, index as u32))),
            ),
        }
    }
    let cause = errors.into_iter().min_by_key(|error| {
        matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Shutdown | ErrorKind::Cancelled)
    });
    cause.map_or_else(|| measured.ok_or_else(|| failed("the run ended without a result")), Err)
}

fn failure(child: &mut Child, output: &str) -> Option<Error> {
    let status = child.wait().ok().filter(|status| !status.success())?;
    Some(serde_json::from_str(output).unwrap_or_else(|_| match status.signal() {
        Some(signal) => failed(format!("its process was killed by signal {signal}")),
        None => failed(format!("its process ended with {status}")),
    }))
}

fn name(job: &Job, index: u32) -> String {
    match index.checked_sub(job.shape.context.topology.size()) {
        None => format!("context rank {index}"),
        Some(rank) => format!("generation rank {rank}"),
    }
}
