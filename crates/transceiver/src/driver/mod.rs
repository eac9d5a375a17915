//! Gives the sans-I/O [`Node`] its sockets, its clock and its copies.
//!
//! Whichever thread has an input locks the node, and afterwards carries out what the node asked for, so a request
//! crosses as few threads as it can. The engine's threads bring its calls. The [`Poller`] brings messages, signals and
//! the ends of a GPU's copies. Tokio brings handshakes, the time, and a staged link's chunks.

mod backoff;
mod connection;
mod handshake;
mod inbox;
mod link;
mod listener;
mod meters;
mod negotiation;
mod outbox;
mod peer;
mod reader;
mod shutdown;
mod signals;
mod status;
mod watchdog;

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use disagg_core::cache::{Occupancy, Pages};
use disagg_core::request::{Grant, RequestId};
use disagg_core::session::{Action, ChecksumJob, HeldGrant, HeldSource, Note, PeerId, SessionId, Time};
use disagg_core::wire::{Greeting, Secrets};
use disagg_core::{Latch, Node, Result, error};
use disagg_memory::Poller;
use disagg_memory::process::{OwningProcess, no_thread};
use disagg_transport::Transport;
use disagg_transport::entrance::{self, Entrance};
use disagg_transport::pipeline::Resources;
use event_listener::{Event, Listener};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore};

use crate::Settings;
use backoff::Backoff;
use meters::Meters;
pub(crate) use meters::Trace;
use peer::Peer;
use signals::Signals;
pub(crate) use status::SharedStatus;

/// Long enough to flush a connection that works.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the poller spins after the last open request has ended, in case the next follows at once.
const LULL: Duration = Duration::from_millis(2);
/// A census looks at every session, so the gauges follow no more closely than this.
const GAUGE_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct Driver {
    pub greeting: Greeting,
    pub settings: Settings,
    /// Fires when any session has an outcome or releases its pages, and on every step once the rank is draining.
    pub news: Event,
    pub poller: Poller,
    /// How long the poller spins after news of an open request.
    spin: Duration,
    pub meters: Meters,
    /// In a forked child, any of our locks may be held for good.
    pub process: OwningProcess,
    occupancy: Arc<Occupancy>,
    secrets: Secrets,
    backoff: Backoff,
    entrance: Arc<Entrance>,
    /// Tells the task that keeps the gauges that they are out of date.
    pub recount: Notify,
    /// Bounds the threads that compute checksums.
    checksum_threads: Semaphore,
    /// They go with the threads, since whoever holds the driver last may drop it while the process exits.
    transports: Weak<[Arc<dyn Transport>]>,
    resources: Resources,
    /// Serves the control connections. It is apart from the chunks' runtime so that they never delay it.
    control: Handle,
    state: Mutex<State>,
    epoch: Instant,
    timer: Notify,
    signals: Arc<Signals>,
    stopping: Latch,
    /// The listener and the connections that are still open.
    sockets: AtomicUsize,
}

struct State {
    node: Node,
    peers: HashMap<PeerId, Arc<Peer>>,
    sessions: HashMap<SessionId, (Arc<SharedStatus>, Option<Trace>)>,
    /// When the timer task will next wake by itself.
    timer_at: Option<Time>,
}

/// What a step does once it has let go of the lock, in the order of urgency.
#[derive(Default)]
struct Errands {
    actions: Vec<(Action, Option<Arc<Peer>>)>,
    watches: Vec<(Arc<SharedStatus>, bool)>,
    flushes: Vec<Arc<Peer>>,
}

impl Driver {
    #[allow(clippy::too_many_arguments)]
    pub fn start(
        greeting: Greeting,
        occupancy: Arc<Occupancy>,
        settings: Settings,
        transports: Weak<[Arc<dyn Transport>]>,
        resources: Resources,
        control: Handle,
        poller: Poller,
        listener: std::net::TcpListener,
    ) -> Result<Arc<Self>> {
        let _runtime = control.enter();
        let listener = entrance::Listener::new(listener)?;
        let node = Node::new(greeting.clone(), settings.limits());
        let meters = Meters::new(&greeting.member()?.endpoint);
        let secrets = settings.read_secrets()?;
        let driver = Arc::new_cyclic(|driver| Self {
            meters,
            greeting,
            poller,
            spin: settings.spin_on(resources.engine.device()),
            secrets,
            backoff: Backoff::default(),
            entrance: listener.entrance().clone(),
            recount: Notify::new(),
            checksum_threads: Semaphore::new(settings.ring().streams as usize),
            settings,
            news: Event::new(),
            occupancy,
            process: OwningProcess::current(),
            transports,
            resources,
            control: control.clone(),
            state: Mutex::new(State::new(node)),
            epoch: Instant::now(),
            timer: Notify::new(),
            signals: Arc::new(Signals::new(driver.clone())),
            stopping: Latch::default(),
            sockets: AtomicUsize::new(0),
        });
        driver.poller.add(driver.signals.clone());
        tokio::spawn(listener::accept(driver.clone(), listener, driver.open_socket()));
        tokio::spawn(driver.clone().keep_time());
        tokio::spawn(driver.clone().keep_gauges());
        Ok(driver)
    }

    /// Gives the node one input, and carries out what follows from it.
    pub fn step<T>(self: &Arc<Self>, input: impl FnOnce(&mut Node) -> T) -> T {
        self.step_state(|state| input(&mut state.node))
    }

    /// A step that opens a session, which is watched from its very first report.
    pub fn open(
        self: &Arc<Self>,
        trace: Option<Trace>,
        open: impl FnOnce(&mut Node) -> Result<SessionId>,
    ) -> Result<(SessionId, Arc<SharedStatus>)> {
        self.process.check()?;
        self.step_state(|state| {
            let id = open(&mut state.node)?;
            Ok((id, state.sessions.entry(id).or_insert((Arc::default(), trace)).0.clone()))
        })
    }

    /// Readies a request's pages for the node.
    pub fn hold_source(&self, request: RequestId, pages: &Pages) -> Result<HeldSource> {
        self.process.check()?;
        Ok(HeldSource::new(request, pages.clone(), &self.occupancy))
    }

    /// Readies a grant for the node.
    pub fn hold_grant(&self, request: RequestId, grant: Grant) -> Result<HeldGrant> {
        self.process.check()?;
        Ok(HeldGrant::new(request, self.time_grant(grant)?, &self.occupancy))
    }

    /// Blocks until `done`, which is asked again after all [`news`](Self::news), or for at most `timeout`.
    pub fn wait_until(&self, timeout: Duration, mut done: impl FnMut() -> bool) {
        if self.process.is_inherited() {
            return;
        }
        let deadline = Instant::now() + timeout;
        self.poller.help_until(|| done() || Instant::now() >= deadline);
        loop {
            let news = self.news.listen();
            if done() || news.wait_deadline(deadline).is_none() {
                return;
            }
        }
    }

    fn step_state<T>(self: &Arc<Self>, input: impl FnOnce(&mut State) -> T) -> T {
        if self.process.is_inherited() {
            // The requests are the parent's, so a forked child gets a node that has none and that reaches nobody.
            let node = Node::new(self.greeting.clone(), self.settings.limits());
            return input(&mut State::new(node));
        }
        let mut state = self.state.lock();
        let was_idle = state.node.is_idle();
        let was_open = state.sessions.len();
        state.node.at(self.epoch.elapsed());
        let output = input(&mut state);
        let errands = state.take_errands(&self.meters);
        if state.sessions.is_empty() {
            self.poller.spin_at_most(LULL);
        }
        let has_news =
            state.sessions.len() > was_open || !errands.actions.is_empty() || !errands.watches.is_empty();
        let is_draining = state.node.is_draining();
        let has_retired = !was_idle && state.node.is_idle();
        let stays_busy = has_news && !state.sessions.is_empty();
        if let Some(deadline) =
            state.node.deadline().filter(|&deadline| state.timer_at.is_none_or(|at| deadline < at))
        {
            state.timer_at = Some(deadline);
            self.timer.notify_one();
        }
        drop(state);

        errands.actions.into_iter().for_each(|(action, peer)| self.perform(action, peer));
        errands.watches.iter().for_each(|(watch, settled)| watch.wake(*settled));
        if is_draining || errands.watches.iter().any(|(_, settled)| *settled) {
            self.news.notify(usize::MAX);
        }
        errands.flushes.iter().for_each(|peer| peer.outbox.flush());
        if has_news || has_retired {
            self.recount.notify_one();
        }
        if stays_busy && !self.spin.is_zero() {
            self.poller.spin_for(self.spin);
        }
        output
    }

    fn perform(self: &Arc<Self>, action: Action, peer: Option<Arc<Peer>>) {
        match action {
            Action::Write(id, write) => {
                let driver = self.clone();
                let written = write.clone();
                let done = move |result| driver.step(|node| node.on_written(id, &written, result));
                match peer.as_ref().and_then(|peer| peer.link.sender()) {
                    Some(sender) => sender.write(write, done),
                    None => done(Err(error!(PeerLost, "the link is gone"))),
                }
            }
            Action::Discover { endpoint } => _ = self.control.spawn(peer::discover(self.clone(), endpoint)),
            Action::Dial { peer, endpoint, expected } => {
                _ = self.control.spawn(peer::dial(self.clone(), peer, endpoint, expected))
            }
            Action::Checksum(digest) => _ = self.resources.runtime.spawn(self.clone().digest(digest)),
            Action::PollSignal(wait, signal, halt) => {
                self.signals.add(wait, signal, halt);
                self.poller.wake();
            }
            Action::Close(_) => peer.iter().for_each(|peer| peer.closing.set()),
            Action::Send(..) | Action::Report(..) | Action::Note(_) => {}
        }
    }

    async fn digest(self: Arc<Self>, digest: ChecksumJob) {
        let _turn = self.checksum_threads.acquire().await;
        let digest = Arc::new(digest);
        let driver = self.clone();
        let asked = digest.clone();
        let work = move || {
            let Resources { pools, engine, .. } = &driver.resources;
            let sums = engine.checksums(pools, &asked.pages, &asked.halt);
            driver.step(|node| node.on_checksummed(&asked, sums));
        };
        // The pool spares a request the start of a thread, but panics if it has none and cannot start one.
        match catch_unwind(AssertUnwindSafe(|| tokio::task::spawn_blocking(work))) {
            Ok(working) => _ = working.await,
            Err(_) => self.step(|node| node.on_checksummed(&digest, Err(no_thread("the system refused")))),
        }
    }

    async fn keep_gauges(self: Arc<Self>) {
        loop {
            self.recount.notified().await;
            tokio::time::sleep(GAUGE_INTERVAL).await;
            self.meters.census(self.state.lock().node.census());
        }
    }

    async fn keep_time(self: Arc<Self>) {
        loop {
            // The poller may be held up in the GPU's driver, and a peer must not pass for silent because of that.
            self.poller.help();
            let next = self.step_state(|state| {
                state.node.on_time();
                state.timer_at = state.node.deadline();
                state.timer_at
            });
            match next {
                Some(next) => {
                    _ = tokio::time::timeout_at((self.epoch + next).into(), self.timer.notified()).await
                }
                None => self.timer.notified().await,
            }
        }
    }

    fn transports(&self) -> Arc<[Arc<dyn Transport>]> {
        self.transports.upgrade().unwrap_or_default()
    }

    fn open_socket(self: &Arc<Self>) -> OpenSocket {
        self.sockets.fetch_add(1, Ordering::Relaxed);
        OpenSocket(self.clone())
    }
}

impl State {
    fn new(node: Node) -> Self {
        Self { node, peers: HashMap::new(), sessions: HashMap::new(), timer_at: None }
    }

    /// Messages and reports are recorded under the lock, which keeps each in the order that the node chose.
    fn take_errands(&mut self, meters: &Meters) -> Errands {
        let mut errands = Errands::default();
        while let Some(action) = self.node.next_action() {
            match action {
                Action::Send(id, message) => {
                    let Some(peer) = self.peers.get(&id) else { continue };
                    if peer.outbox.push(message) {
                        errands.flushes.push(peer.clone());
                    }
                }
                Action::Report(id, status) => {
                    let Some((watch, trace)) = self.sessions.get_mut(&id) else { continue };
                    let settled = status.state.is_final();
                    let released = status.released;
                    trace.iter_mut().for_each(|trace| meters.report(trace, &status));
                    watch.record(status);
                    errands.watches.push((watch.clone(), settled));
                    if released {
                        self.sessions.remove(&id);
                    }
                }
                Action::Note(Note::LeaseExpired) => meters.lease_expired(),
                Action::Note(Note::Moved(id, bytes, path)) => {
                    _ = self.peers.get(&id).map(|peer| peer.meters.moved(bytes, path))
                }
                Action::Note(Note::Waited(id, awaited, time)) => {
                    _ = self.peers.get(&id).map(|peer| peer.meters.waited(awaited, time))
                }
                Action::Write(id, _) => errands.actions.push((action, self.peers.get(&id).cloned())),
                Action::Close(id) => errands.actions.push((action, self.peers.remove(&id))),
                _ => errands.actions.push((action, None)),
            }
        }
        errands
    }
}

/// Keeps shutdown waiting while a socket is open.
struct OpenSocket(Arc<Driver>);

impl Drop for OpenSocket {
    fn drop(&mut self) {
        self.0.sockets.fetch_sub(1, Ordering::Release);
        self.0.news.notify(usize::MAX);
    }
}
