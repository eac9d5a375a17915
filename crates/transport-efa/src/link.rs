//! What both ends of a running link do: step each rail in a task, talk over the relay, and close together.

use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use disagg_core::{Error, Latch, Result, error};
use disagg_transport::native::{Next, Progress};
use disagg_transport::same_host::ReleaseGuard;
use disagg_transport::{Relay, drop_aside};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::fabric::Endpoint;

/// How long a rail that nothing will wake goes on polling after its last work. It is tokio's shortest sleep.
pub const SPIN: Duration = Duration::from_millis(1);
/// An idle rail is stepped this often, for the provider's housekeeping.
pub const IDLE: Next = Next::Sleep(Some(Duration::from_secs(1)));

/// The most words that are under way in one direction. With a last message, they fit a relay.
pub const MAX_WORDS: usize = 63;

/// What a rail says to its other end.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Word {
    /// From the receiver: the first so many writes are in its memory.
    Arrived(u64),
    /// From a receiver without a wait object: it has stopped polling. It says so once.
    Dozing,
    /// The sender's answer, once it has work.
    Wake,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Message {
    OnRail(usize, Word),
    /// From the sender: a write has crossed every rail.
    Proven,
    Ended(Error),
}

/// What one end does on a rail.
pub trait Role: Send + 'static {
    fn endpoint(&mut self) -> &mut Endpoint;
    fn hear(&mut self, word: Word) -> Result<()>;
    fn step(&mut self, say: &mut dyn FnMut(Word)) -> Result<Next>;
}

/// Dropping it ends the link.
pub struct Link(Arc<State>);

struct State {
    rails: Vec<Progress>,
    mouth: mpsc::Sender<Message>,
    /// Set once [`Message::Proven`] has passed this end of the relay.
    proven: Latch,
    reason: OnceLock<Error>,
    ending: Latch,
    closed: Latch,
}

/// Every endpoint holds this until it is closed.
struct Witness {
    closed: Latch,
    _release_guard: Option<ReleaseGuard>,
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.closed.set();
    }
}

impl Link {
    /// `release_guard` is dropped once all endpoints are closed.
    pub fn start(roles: Vec<impl Role>, relay: Relay, release_guard: Option<ReleaseGuard>) -> Result<Self> {
        let rails = roles.iter().map(|_| Progress::default()).collect();
        let closed = Latch::default();
        let witness = Arc::new(Witness { closed: closed.clone(), _release_guard: release_guard });
        let (mouth, said) = mpsc::channel(MAX_WORDS);
        let mut ears = Vec::new();
        let (proven, reason, ending) = Default::default();
        let link = Self(Arc::new(State { rails, mouth, proven, reason, ending, closed }));
        for (index, mut role) in roles.into_iter().enumerate() {
            let (ear, heard) = mpsc::channel(MAX_WORDS);
            role.endpoint().hold_until_closed(witness.clone());
            link.0.drive(index, role, heard)?;
            ears.push(ear);
        }
        tokio::spawn(link.0.clone().talk(relay, said, ears));
        Ok(link)
    }

    /// Lets the receiver's [`proven`](Self::proven) return.
    pub async fn confirm(&self) -> Result<()> {
        self.0.say(Message::Proven);
        self.proven().await
    }

    /// Waits for the sender's trial. The relay pauses from the time one end is made until both are.
    pub async fn proven(&self) -> Result<()> {
        tokio::select! {
            () = self.0.proven.wait() => Ok(()),
            () = self.0.ending.wait() => Err(self.reason()),
        }
    }

    pub fn wake(&self, rail: usize) {
        self.0.rails[rail].wake();
    }

    /// Has all endpoints closed, and tells the peer. It does not wait.
    pub fn end(&self) {
        self.0.end(closed());
    }

    /// Resolves once it has ended, and says why.
    pub async fn ending(&self) -> Error {
        self.0.ending.wait().await;
        self.reason()
    }

    /// Why it has ended.
    pub fn reason(&self) -> Error {
        self.0.reason.get().cloned().unwrap_or_else(closed)
    }

    /// Resolves once all endpoints are closed.
    pub async fn closed(&self) {
        self.0.closed.wait().await;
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
        self.mouth.try_send(message).unwrap_or_else(|_| self.end(flooded()));
    }

    fn note(&self, message: &Message) {
        if let Message::Proven = message {
            self.proven.set();
        }
    }

    fn drive(
        self: &Arc<Self>,
        index: usize,
        mut role: impl Role,
        mut heard: mpsc::Receiver<Word>,
    ) -> Result<()> {
        let state = self.clone();
        let device = role.endpoint().device();
        let events = role.endpoint().events().map(|events| events.try_clone_to_owned()).transpose();
        let events = events.map_err(|cause| error!(Exhausted, "cannot watch libfabric's events: {cause}"))?;
        let mut role = Some(role);
        self.rails[index].start(events.as_ref().map(AsFd::as_fd), move || {
            let mut say = |word| state.say(Message::OnRail(index, word));
            let stepped =
                role.as_mut().filter(|_| !state.ending.is_set()).ok_or_else(closed).and_then(|role| {
                    let _current = device.enter()?;
                    std::iter::from_fn(|| heard.try_recv().ok()).try_for_each(|word| role.hear(word))?;
                    role.step(&mut say)
                });
            stepped.unwrap_or_else(|error| {
                state.end(error);
                // Closing waits for a card's outstanding work, and deregisters memory.
                drop_aside(role.take());
                Next::Stop
            })
        })
    }

    async fn talk(
        self: Arc<Self>,
        mut relay: Relay,
        mut said: mpsc::Receiver<Message>,
        ears: Vec<mpsc::Sender<Word>>,
    ) {
        let pass_on = |message| match message {
            Message::OnRail(rail, word) => {
                let ear = ears.get(rail).ok_or_else(|| error!(Protocol, "the peer speaks of rail {rail}"))?;
                ear.try_send(word).map(|()| self.rails[rail].wake()).map_err(|_| flooded())
            }
            Message::Proven => Ok(()),
            Message::Ended(reason) => Err(error!(PeerLost, "the peer says: {reason}")),
        };
        while !self.ending.is_set() {
            let result = tokio::select! {
                () = self.ending.wait() => Ok(()),
                Some(message) = said.recv() => relay.send(&message).map(|()| self.note(&message)),
                message = relay.receive() => message.inspect(|message| self.note(message)).and_then(pass_on),
            };
            result.unwrap_or_else(|error| self.end(error));
        }
        let _ = relay.send(&Message::Ended(self.reason.get().cloned().unwrap_or_else(closed)));
    }
}

fn closed() -> Error {
    error!(PeerLost, "the libfabric link is closed")
}

fn flooded() -> Error {
    error!(Protocol, "the peer has more than {MAX_WORDS} reports under way")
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
