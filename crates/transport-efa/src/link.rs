//! What both ends of a running link do: step each rail in a task, talk over the relay, and close together.

use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use disagg_core::{Error, Latch, Result, error};
use disagg_memory::Device;
use disagg_transport::native::{Mover, Next, Progress};
use disagg_transport::onesided::Segment;
use disagg_transport::same_host::ReleaseGuard;
use disagg_transport::{Relay, drop_aside};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::fabric::{Endpoint, Key};

/// How long a rail that nothing will wake goes on polling after its last work. It is tokio's shortest sleep.
pub const SPIN: Duration = Duration::from_millis(1);
/// An idle rail is stepped this often, for the provider's housekeeping.
pub const IDLE: Next = Next::Sleep(Some(Duration::from_secs(1)));

/// The most rail messages that are under way in one direction. With a final `Ended`, they just fit a relay.
pub const MAX_RAIL_MESSAGES: usize = 63;

/// What a rail says to its other end.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RailMessage {
    /// From the receiver: the first so many writes are in its memory.
    Arrived(u64),
    /// From a receiver without a wait object: it has stopped polling. It says so once.
    Dozing,
    /// The sender's answer, once it has work.
    Wake,
    /// From the receiver: new keys for its pools, since another link's fence needs the old ones gone.
    Keys(Vec<Segment<Key>>),
    /// The sender's answer, once its writes with the old ones have ended.
    KeysTaken,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Message {
    OnRail(usize, RailMessage),
    /// From the sender: a write has crossed every rail.
    Proven,
    Ended(Error),
}

/// What one end does on a rail.
pub trait Role: Send + 'static {
    fn endpoint(&mut self) -> &mut Endpoint;
    /// Takes a message from the rail's other end.
    fn hear(&mut self, message: RailMessage) -> Result<()>;
    /// Polls the endpoint and does what is due. `say` sends a message to the rail's other end.
    fn step(&mut self, say: &mut dyn FnMut(RailMessage)) -> Result<Next>;
}

/// Dropping it ends the link.
pub struct Link {
    state: Arc<State>,
}

/// Lets a chore of a link speak for its rails.
pub struct Rails(Arc<State>);

impl Rails {
    pub fn say(&self, rail: usize, message: RailMessage) {
        self.0.say(Message::OnRail(rail, message));
    }
}

struct State {
    rails: Vec<Progress>,
    /// To the task that owns the relay.
    outgoing: mpsc::Sender<Message>,
    /// Set once [`Message::Proven`] has passed this end of the relay.
    proven: Latch,
    reason: OnceLock<Error>,
    /// Set once the link has a `reason` to end. The endpoints may still be open.
    ending: Latch,
    /// Set once all endpoints are closed. The receiver's fence relies on it.
    closed: Latch,
}

/// Every endpoint holds this until it is closed, so its drop shows that all are.
struct CloseGuard {
    closed: Latch,
    _release_guard: Option<ReleaseGuard>,
}

impl Drop for CloseGuard {
    fn drop(&mut self) {
        self.closed.set();
    }
}

impl Link {
    /// `release_guard` is dropped once all endpoints are closed.
    pub fn start(roles: Vec<impl Role>, relay: Relay, release_guard: Option<ReleaseGuard>) -> Result<Self> {
        let rails = roles.iter().map(|_| Progress::default()).collect();
        let closed = Latch::default();
        let close_guard = Arc::new(CloseGuard { closed: closed.clone(), _release_guard: release_guard });
        let (outgoing, to_send) = mpsc::channel(MAX_RAIL_MESSAGES);
        let mut inboxes = Vec::new();
        let state = State {
            rails,
            outgoing,
            proven: Latch::default(),
            reason: OnceLock::new(),
            ending: Latch::default(),
            closed,
        };
        // The link is made first, so that an error below ends the rails that have started.
        let link = Self { state: Arc::new(state) };
        for (index, mut role) in roles.into_iter().enumerate() {
            let (inbox, incoming) = mpsc::channel(MAX_RAIL_MESSAGES);
            role.endpoint().hold_until_closed(close_guard.clone());
            link.state.drive(index, role, incoming)?;
            inboxes.push(inbox);
        }
        tokio::spawn(link.state.clone().run_relay(relay, to_send, inboxes));
        Ok(link)
    }

    /// Lets the receiver's [`proven`](Self::proven) return.
    pub async fn confirm(&self) -> Result<()> {
        self.state.say(Message::Proven);
        self.proven().await
    }

    /// Waits until the sender's trial has passed. Neither end may count as made before that: the trial needs the
    /// relay, which pauses from the time one end is made until both are.
    pub async fn proven(&self) -> Result<()> {
        tokio::select! {
            () = self.state.proven.wait() => Ok(()),
            () = self.state.ending.wait() => Err(self.reason()),
        }
    }

    /// Runs `chore` until the link ends, or ends the link with the chore's error.
    pub fn run_beside<F>(&self, chore: impl FnOnce(Rails) -> F)
    where
        F: Future<Output = Error> + Send + 'static,
    {
        let state = self.state.clone();
        let chore = chore(Rails(state.clone()));
        tokio::spawn(async move {
            tokio::select! {
                () = state.ending.wait() => {}
                error = chore => state.end(error),
            }
        });
    }

    pub fn wake(&self, rail: usize) {
        self.state.rails[rail].wake();
    }

    /// Begins to close all endpoints, and tells the peer. It does not wait.
    pub fn end(&self) {
        self.state.end(closed());
    }

    /// Resolves once it has ended, and says why.
    pub async fn ending(&self) -> Error {
        self.state.ending.wait().await;
        self.reason()
    }

    /// Why it has ended.
    pub fn reason(&self) -> Error {
        self.state.reason.get().cloned().unwrap_or_else(closed)
    }

    /// Resolves once all endpoints are closed.
    pub async fn closed(&self) {
        self.state.closed.wait().await;
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.end();
    }
}

impl State {
    fn end(&self, reason: Error) {
        if self.reason.set(reason).is_ok() {
            self.ending.set();
            self.rails.iter().for_each(Progress::wake);
        }
    }

    fn say(&self, message: Message) {
        if self.outgoing.try_send(message).is_err() {
            self.end(flooded());
        }
    }

    fn note(&self, message: &Message) {
        if let Message::Proven = message {
            self.proven.set();
        }
    }

    /// Starts the task that steps one rail.
    fn drive(
        self: &Arc<Self>,
        index: usize,
        mut role: impl Role,
        mut incoming: mpsc::Receiver<RailMessage>,
    ) -> Result<()> {
        let state = self.clone();
        let device = role.endpoint().device();
        let events = role.endpoint().events().map(|events| events.try_clone_to_owned()).transpose();
        let events = events.map_err(|cause| error!(Exhausted, "cannot watch libfabric's events: {cause}"))?;
        let mover =
            if role.endpoint().nic().ends_in_the_receiver() { Mover::Processor } else { Mover::Hardware };
        let mut role = Some(role);
        self.rails[index].start(events.as_ref().map(AsFd::as_fd), mover, move || {
            let stepped = match &mut role {
                Some(role) if !state.ending.is_set() => state.step_rail(index, role, device, &mut incoming),
                _ => Err(closed()),
            };
            match stepped {
                Ok(next) => next,
                Err(error) => {
                    state.end(error);
                    // Closing waits for a card's outstanding work, and deregisters memory.
                    drop_aside(role.take());
                    Next::Stop
                }
            }
        })
    }

    fn step_rail(
        &self,
        index: usize,
        role: &mut impl Role,
        device: Device,
        incoming: &mut mpsc::Receiver<RailMessage>,
    ) -> Result<Next> {
        let _current = device.enter()?;
        while let Ok(message) = incoming.try_recv() {
            role.hear(message)?;
        }
        role.step(&mut |message| self.say(Message::OnRail(index, message)))
    }

    /// Acts on a message from the peer. `inboxes` has one queue for each rail.
    fn deliver(&self, message: Message, inboxes: &[mpsc::Sender<RailMessage>]) -> Result<()> {
        self.note(&message);
        match message {
            Message::OnRail(rail, message) => {
                let inbox =
                    inboxes.get(rail).ok_or_else(|| error!(Protocol, "the peer speaks of rail {rail}"))?;
                inbox.try_send(message).map_err(|_| flooded())?;
                self.rails[rail].wake();
                Ok(())
            }
            Message::Proven => Ok(()),
            Message::Ended(reason) => Err(error!(PeerLost, "the peer says: {reason}")),
        }
    }

    /// Passes messages both ways until the link ends, and then tells the peer why it did.
    async fn run_relay(
        self: Arc<Self>,
        mut relay: Relay,
        mut to_send: mpsc::Receiver<Message>,
        inboxes: Vec<mpsc::Sender<RailMessage>>,
    ) {
        while !self.ending.is_set() {
            let result = tokio::select! {
                () = self.ending.wait() => Ok(()),
                Some(message) = to_send.recv() => relay.send(&message).map(|()| self.note(&message)),
                message = relay.receive() => message.and_then(|message| self.deliver(message, &inboxes)),
            };
            if let Err(error) = result {
                self.end(error);
            }
        }
        let _ = relay.send(&Message::Ended(self.reason.get().cloned().unwrap_or_else(closed)));
    }
}

fn closed() -> Error {
    error!(PeerLost, "the libfabric link is closed")
}

fn flooded() -> Error {
    error!(Protocol, "the peer has more than {MAX_RAIL_MESSAGES} reports under way")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_messages_are_as_the_golden_file_has_them() {
        let file = include_str!("../tests/golden/wire-v2.json");
        disagg_testkit::golden::messages::<Message>(file, "message");
    }
}
