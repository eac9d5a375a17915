//! Runs one rank as a thread or as a process. Either way it takes lines of JSON from a socket.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::thread::JoinHandle;

use disagg_testkit::sim_transport::SimTransport;
use disagg_transceiver::{Census, Result, Settings, TcpGroup};
use rustix::process::{self, Pid, PidfdFlags, PidfdGetfdFlags, Signal, WaitId, WaitIdOptions};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::footprint::Footprint;
use crate::scheduler::Scheduler;
use crate::{Command, Engine, Memory, PATIENCE, Spec, Usage, View, eventually};

/// Holds a child's spec and rank. It lacks the `DISAGG_` prefix, being no setting.
const SCENARIO: &str = "END_TO_END_RANK";
/// The test that calls [`serve_parent`].
const ENTRY_TEST: &str = "a_rank_in_a_process_of_its_own";

/// Input, output and error, and the folder through which they are counted.
const STANDARD_DESCRIPTORS: usize = 4;

/// How ranks run.
#[derive(Clone)]
pub enum Hosting {
    /// As threads, which prefer this simulated transport.
    Threads(SimTransport),
    /// As processes, which run this binary again.
    Processes,
}

/// The test's handle on a rank. Dropping it kills the process.
pub struct Worker {
    line: Line,
    thread: Option<JoinHandle<()>>,
    process: Option<RankProcess>,
}

struct RankProcess {
    child: Child,
    /// Its working and temporary folder.
    folder: TempDir,
}

impl Worker {
    pub(crate) fn spawn(spec: &Spec, rank: u32, hosting: &Hosting) -> Self {
        let (ours, theirs) = UnixStream::pair().expect("a socket pair");
        ours.set_read_timeout(Some(PATIENCE)).expect("a timeout");
        let mut worker = Self { line: Line(BufReader::new(ours)), thread: None, process: None };
        if let Hosting::Threads(sim) = hosting {
            let spec = spec.clone();
            let sim = sim.clone();
            let mut line = Line(BufReader::new(theirs));
            worker.thread = Some(std::thread::spawn(move || _ = serve(&spec, rank, Some(&sim), &mut line)));
            return worker;
        }
        let folder = TempDir::new().expect("a temporary folder");
        let launcher = spec.launcher.iter().map(PathBuf::from);
        let line = Vec::from_iter(launcher.chain([std::env::current_exe().expect("this binary")]));
        let child = std::process::Command::new(&line[0])
            .args(&line[1..])
            .args([ENTRY_TEST, "--exact", "--ignored", "--nocapture"])
            .env(SCENARIO, serde_json::to_string(&(spec, rank)).expect("JSON"))
            .env("TMPDIR", folder.path())
            // Two NCCL ranks share a GPU only if each believes that it has a host of its own.
            .env("NCCL_HOSTID", folder.path().file_name().expect("a name"))
            .envs(&spec.variables)
            .current_dir(&folder)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn();
        worker.process = Some(RankProcess { child: child.expect("a process"), folder });
        worker
    }

    /// Gives a command, and does not wait for its answer.
    pub fn tell(&mut self, command: &Command) {
        self.send(&Some(command));
    }

    /// The answer to the oldest command that has not had one.
    #[track_caller]
    pub fn answer(&mut self) -> Result<View> {
        self.receive()
    }

    /// Gives a command, which must succeed.
    #[track_caller]
    pub fn run(&mut self, command: &Command) -> View {
        self.attempt(command).expect("the command succeeds")
    }

    /// Gives a command, and returns what the rank made of it.
    #[track_caller]
    pub fn attempt(&mut self, command: &Command) -> Result<View> {
        self.tell(command);
        self.answer()
    }

    /// Kills the process, and waits until it is gone.
    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.child.kill().and_then(|()| process.child.wait());
        }
    }

    /// Stops the process, as a debugger or a frozen container would.
    pub fn freeze(&self) {
        process::kill_process(self.pid(), Signal::STOP).expect("stopping a child");
        let stopped =
            || process::waitid(WaitId::Pid(self.pid()), WaitIdOptions::STOPPED | WaitIdOptions::NOHANG);
        eventually(|| stopped().expect("a live child").ok_or("the process still runs"));
    }

    /// Lets it go on.
    pub fn resume(&self) {
        process::kill_process(self.pid(), Signal::CONT).expect("resuming a child");
    }

    /// What the process holds.
    pub fn usage(&self) -> Usage {
        Usage::of(self.pid().as_raw_pid() as u32)
    }

    /// Copies of the process's TCP connections, or why the system does not give them.
    pub fn connections(&self) -> std::io::Result<Vec<TcpStream>> {
        connections_of(self.pid().as_raw_pid() as u32)
    }

    pub(crate) fn send(&mut self, value: &impl Serialize) {
        self.line.send(value).expect("the rank is there");
    }

    #[track_caller]
    pub(crate) fn receive<T: DeserializeOwned>(&mut self) -> T {
        self.line.receive().expect("the rank died, or did not answer in time")
    }

    /// Waits for a rank that is ending. A process checks its own footprint first.
    pub(crate) fn join(&mut self) {
        if let Some(thread) = self.thread.take() {
            eventually(|| if thread.is_finished() { Ok(()) } else { Err("the rank's thread still runs") });
            thread.join().expect("the rank ends cleanly");
        }
        if let Some(RankProcess { child, folder }) = &mut self.process {
            let status = eventually(|| child.try_wait().expect("a child").ok_or("the process still runs"));
            assert!(status.success(), "the rank ended with {status}");
            let files: Vec<_> = folder.path().read_dir().expect("the rank's folder").collect();
            assert!(files.is_empty(), "the rank left {files:?}");
        }
    }

    /// The child has not been reaped, so the id is still its own.
    fn pid(&self) -> Pid {
        Pid::from_child(&self.process.as_ref().expect("a rank that is a process").child)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Copies of the TCP connections of the process with this `id`, or why the system does not give them.
pub fn connections_of(id: u32) -> std::io::Result<Vec<TcpStream>> {
    let process = process::pidfd_open(Pid::from_raw(id as i32).expect("a process id"), PidfdFlags::empty())?;
    let mut connections = Vec::new();
    for entry in std::fs::read_dir(format!("/proc/{id}/fd"))? {
        let number = entry?.file_name().to_string_lossy().parse().expect("a descriptor's number");
        match process::pidfd_getfd(&process, number, PidfdGetfdFlags::empty()) {
            Ok(copy) => connections.push(TcpStream::from(copy)),
            Err(rustix::io::Errno::BADF) => {}
            Err(cause) => return Err(cause.into()),
        }
    }
    connections.retain(|connection| connection.peer_addr().is_ok());
    Ok(connections)
}

/// Runs the rank that this process was started for, if any, and then checks that it left nothing behind.
pub fn serve_parent() {
    let Ok(scenario) = std::env::var(SCENARIO) else { return };
    // A parent that died before this call is noticed by its closed socket.
    let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
    let (spec, rank): (Spec, u32) = serde_json::from_str(&scenario).expect("a scenario");
    if let Some(limit) = spec.descriptor_limit {
        // The C libraries of other tests in the parent leave their sockets to every child. Those do not count.
        let inherited = Usage::of(std::process::id()).descriptors.saturating_sub(STANDARD_DESCRIPTORS);
        let limit = limit + inherited as u64;
        let limit = process::Rlimit { current: Some(limit), maximum: Some(limit) };
        process::setrlimit(process::Resource::Nofile, limit).expect("lowering a limit");
    }
    let socket = std::io::stdin().as_fd().try_clone_to_owned().expect("the parent's socket");
    let mut line = Line(BufReader::new(socket.into()));
    let beside_gpu = !matches!(spec.memory, Memory::Host | Memory::Heap | Memory::Memfd);
    let before = Footprint::now(beside_gpu, &spec.kept_by_library);
    serve(&spec, rank, None, &mut line);
    let since = std::time::Instant::now();
    eventually(|| {
        let after = Footprint::now(beside_gpu, &spec.kept_by_library);
        // It must speak before its parent runs out of patience.
        assert!(since.elapsed() < PATIENCE / 2, "the rank began with {before:?}, and left {after:?}");
        if after == before { Ok(()) } else { Err(()) }
    });
}

/// `None` if the test went away.
fn serve(spec: &Spec, rank: u32, sim: Option<&SimTransport>, line: &mut Line) -> Option<()> {
    let patient = Settings::default().group_timeout(PATIENCE);
    let group = if rank == 0 {
        let listener = TcpGroup::listen("127.0.0.1:0").expect("a free port");
        line.send(&listener.address())?;
        listener.accept(spec.ranks, &patient)
    } else {
        TcpGroup::join(line.receive::<SocketAddr>()?, rank, spec.ranks, &patient)
    };
    let mut scheduler = match group.and_then(|group| Engine::start(spec, group, sim)) {
        Ok(engine) => Scheduler::new(spec, engine),
        Err(error) => return line.send(&Err::<View, _>(error)),
    };
    line.send(&scheduler.obey(Command::Look))?;
    while let Some(command) = line.receive()? {
        line.send(&scheduler.obey(command))?;
    }
    assert_eq!(scheduler.engine.face.shutdown(), Census::default());
    Some(())
}

struct Line(BufReader<UnixStream>);

impl Line {
    fn send(&mut self, value: &impl Serialize) -> Option<()> {
        let text = serde_json::to_string(value).expect("JSON") + "\n";
        self.0.get_mut().write_all(text.as_bytes()).ok()
    }

    fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        let mut text = String::new();
        self.0.read_line(&mut text).ok().filter(|len| *len > 0)?;
        Some(serde_json::from_str(&text).expect("JSON"))
    }
}
