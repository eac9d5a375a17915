//! One step of the node: an input under its lock, and afterwards the work that the node asked for.

use std::collections::HashMap;
use std::sync::Arc;

use disagg_core::session::{Action, Note, Path, PeerId, SessionId, Status, Time};
use disagg_core::{Node, Result, error};
use parking_lot::MutexGuard;

use super::egress::Egress;
use super::meters::{Meters, Trace};
use super::peer::{self, Peer};
use super::{Driver, SharedStatus};

/// They take about 100 µs.
const LOCK_TRIES: u32 = 2000;

/// What the node's lock guards.
pub(super) struct State {
    pub node: Node,
    pub peers: HashMap<PeerId, Arc<Peer>>,
    sessions: HashMap<SessionId, OpenSession>,
    /// When the timer task will next wake by itself.
    pub timer_at: Option<Time>,
}

/// Where a session's reports go, until it has released its pages.
struct OpenSession {
    status: Arc<SharedStatus>,
    trace: Option<Trace>,
}

/// What a step does once it has let go of the lock, in the order of urgency.
#[derive(Default)]
struct Deferred {
    /// Each with the peer that it concerns, if that is still there.
    actions: Vec<(Action, Option<Arc<Peer>>)>,
    wake_ups: Vec<WakeUp>,
    flushes: Vec<Arc<Peer>>,
}

struct WakeUp {
    /// `None` if nobody waits for this session alone.
    status: Option<Arc<SharedStatus>>,
    has_outcome: bool,
}

impl Driver {
    /// Gives the node one input, and carries out what follows from it.
    pub fn step<T>(self: &Arc<Self>, input: impl FnOnce(&mut Node) -> T) -> T {
        self.step_state(|state| input(&mut state.node))
    }

    /// A step that opens a session. Its status is shared from the very first report.
    pub fn open(
        self: &Arc<Self>,
        trace: Option<Trace>,
        open: impl FnOnce(&mut Node) -> Result<SessionId>,
    ) -> Result<(SessionId, Arc<SharedStatus>)> {
        self.process.check()?;
        self.step_state(|state| {
            let id = open(&mut state.node)?;
            let session = state.sessions.entry(id).or_insert(OpenSession { status: Arc::default(), trace });
            Ok((id, session.status.clone()))
        })
    }

    pub(super) fn step_state<T>(self: &Arc<Self>, input: impl FnOnce(&mut State) -> T) -> T {
        if self.process.is_inherited() {
            // The requests are the parent's, so a forked child gets a node that has none and that reaches nobody.
            let node = Node::new(self.greeting.clone(), self.settings.limits());
            return input(&mut State::new(node));
        }
        let mut state = self.lock_state();
        let was_idle = state.node.is_idle();
        let sessions_before = state.sessions.len();
        state.node.at(self.epoch.elapsed());
        let output = input(&mut state);
        let deferred = state.take_actions(&self.meters, &self.egress);
        let sessions = state.sessions.len();
        let is_draining = state.node.is_draining();
        let has_become_idle = !was_idle && state.node.is_idle();
        if let Some(deadline) = state.node.deadline()
            && state.timer_at.is_none_or(|at| deadline < at)
        {
            state.timer_at = Some(deadline);
            self.timer.notify_one();
        }
        drop(state);

        let has_news =
            sessions > sessions_before || !deferred.actions.is_empty() || !deferred.wake_ups.is_empty();
        let has_writes = deferred.actions.iter().any(|(action, _)| matches!(action, Action::Write(..)));
        for (action, peer) in deferred.actions {
            self.perform(action, peer);
        }
        // The GPU then works while this step's messages go out and the other connections are read.
        if has_writes {
            self.resources.engine.launch_early();
        }
        for wake_up in &deferred.wake_ups {
            if let Some(status) = &wake_up.status {
                status.wake(wake_up.has_outcome);
            }
        }
        if is_draining || deferred.wake_ups.iter().any(|wake_up| wake_up.has_outcome) {
            self.news.notify(usize::MAX);
        }
        for peer in &deferred.flushes {
            peer.outbox.flush();
        }
        if has_news || has_become_idle {
            self.recount.notify_one();
        }
        // It spins after the last request too, since a core that has slept takes several times as long over the next.
        if has_news && sessions_before + sessions > 0 && !self.spin.is_zero() {
            self.poller.spin_for(self.spin);
        }
        output
    }

    /// A rank that spins anyway spins for the lock too, since a thread that parks takes many steps' time to wake.
    fn lock_state(&self) -> MutexGuard<'_, State> {
        let tries = if self.spin.is_zero() { 0 } else { LOCK_TRIES };
        for _ in 0..tries {
            if let Some(state) = self.state.try_lock() {
                return state;
            }
            std::hint::spin_loop();
        }
        self.state.lock()
    }

    pub fn expect_a_copy(&self) {
        self.resources.engine.warm_up();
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
            Action::Checksum(job) => _ = self.resources.runtime.spawn(self.clone().checksum(job)),
            Action::PollSignal(wait, signal, halt) => {
                self.signals.add(wait, signal, halt);
                self.poller.wake();
            }
            Action::Close(_) => {
                if let Some(peer) = peer {
                    peer.closing.set();
                }
            }
            // These were dealt with under the lock.
            Action::Send(..) | Action::Report(..) | Action::Note(_) => {}
        }
    }
}

impl State {
    pub fn new(node: Node) -> Self {
        Self { node, peers: HashMap::new(), sessions: HashMap::new(), timer_at: None }
    }

    /// Tells those who wait for the sessions that no news can come any more.
    pub fn abandon_sessions(&mut self) {
        for (_, session) in self.sessions.drain() {
            session.status.abandon();
        }
    }

    /// Messages and reports are recorded under the lock, which keeps each in the order that the node chose.
    fn take_actions(&mut self, meters: &Meters, egress: &Egress) -> Deferred {
        let mut deferred = Deferred::default();
        while let Some(action) = self.node.next_action() {
            match action {
                Action::Send(id, message) => {
                    let Some(peer) = self.peers.get(&id) else { continue };
                    if peer.outbox.push(message) {
                        deferred.flushes.push(peer.clone());
                    }
                }
                Action::Report(id, status) => deferred.wake_ups.extend(self.record(id, status, meters)),
                Action::Note(note) => self.measure(note, meters, egress),
                Action::Write(id, _) => deferred.actions.push((action, self.peers.get(&id).cloned())),
                Action::Close(id) => deferred.actions.push((action, self.peers.remove(&id))),
                _ => deferred.actions.push((action, None)),
            }
        }
        deferred
    }

    fn record(&mut self, id: SessionId, status: Status, meters: &Meters) -> Option<WakeUp> {
        let session = self.sessions.get_mut(&id)?;
        if let Some(trace) = &mut session.trace {
            meters.report(trace, &status);
        }
        let has_outcome = status.state.is_final();
        let is_released = status.released;
        let is_awaited = session.status.record(status);
        let wake_up = WakeUp { status: is_awaited.then(|| session.status.clone()), has_outcome };
        if is_released {
            self.sessions.remove(&id);
        }
        Some(wake_up)
    }

    fn measure(&self, note: Note, meters: &Meters, egress: &Egress) {
        match note {
            Note::LeaseExpired => meters.lease_expired(),
            Note::Moved(id, bytes, path) => {
                if let Some(peer) = self.peers.get(&id) {
                    peer.meters.moved(bytes, path);
                    // A copy into a mapping is the one path that does not go through the outlet.
                    if path == Path::Mapped && peer.link.sender().is_some() {
                        egress.count(bytes);
                    }
                }
            }
            Note::Waited(id, awaited, time) => {
                if let Some(peer) = self.peers.get(&id) {
                    peer.meters.waited(awaited, time);
                }
            }
        }
    }
}
