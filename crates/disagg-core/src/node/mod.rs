//! One rank's whole protocol state: its sessions, its peers and their deadlines.
//!
//! Start at [`Node`]. Its methods are in `calls` (from the engine), `inputs` (from the driver), `healing` and
//! `introspection`.

mod calls;
mod directory;
mod endings;
mod healing;
mod inputs;
mod introspection;
mod peers;
mod receiving;
mod sending;
mod spent;
#[cfg(test)]
mod tests;
mod warmups;

use std::collections::BTreeMap;
use std::time::Duration;

use directory::Directory;
pub use introspection::Census;
use peers::Peers;
use receiving::Receiving;
use sending::Sending;
use warmups::Warmups;

use crate::request::RequestKey;
use crate::session::{Action, Effects, Limits, Origin, Serial, SessionId, Time};
use crate::wire::Greeting;
use crate::{Error, Result, error};

/// Deadlines are found by looking at every session, so they are honoured no more finely than this.
const TIMER_STEP: Duration = Duration::from_millis(5);

/// The protocol state of one rank: its sessions, its peers and their deadlines.
///
/// A node does no I/O and reads no clock. Its *driver* does both: the transceiver's with real sockets, and the
/// simulator's on virtual time. For each event, the driver does the following, in this order:
///
/// 1. It calls [`at`](Self::at) with the current time.
/// 2. It gives one input, which is one of these:
///    - A call from the engine. To send, these are [`open_send`](Self::open_send),
///      [`push_slice`](Self::push_slice) for each slice, and [`finish`](Self::finish). To receive, they are
///      [`open_receive`](Self::open_receive) and, if that was given no pages, [`grant`](Self::grant).
///      [`abort`](Self::abort) ends either kind of session.
///    - An event on a connection: [`accept`](Self::accept), [`on_connected`](Self::on_connected),
///      [`on_message`](Self::on_message), [`on_link_broken`](Self::on_link_broken) or
///      [`on_disconnected`](Self::on_disconnected). A staged chunk takes two: [`place`](Self::place), and then
///      [`on_placed`](Self::on_placed).
///    - The result of an earlier [`Action`]. Each action names the method that takes its result.
///    - [`on_time`](Self::on_time), once the deadline has passed.
/// 3. It calls [`next_action`](Self::next_action) until that returns `None`, and starts each action in order. A
///    session's progress and outcome come out this way too, as an [`Action::Report`].
/// 4. It sets its timer to [`deadline`](Self::deadline), which any input may have changed.
///
/// # States
///
/// A node starts out *serving*. After [`drain`](Self::drain) it refuses new requests, and lets the open ones end.
/// After [`shut_down`](Self::shut_down) it fails those too. It never goes back. The driver must go on giving inputs
/// after a shutdown, since a failed session keeps its pages until nothing can write them. The
/// [`session`](crate::session) module says why no page is released early.
///
/// # Cost
///
/// A driver keeps the node under one lock, so no input may cost more for a longer prompt. Whatever looks at each page
/// is done outside the lock, by [`HeldSource`](crate::session::HeldSource), [`HeldGrant`](crate::session::HeldGrant)
/// and the result of [`prepare_slice`](Self::prepare_slice).
pub struct Node {
    greeting: Greeting,
    effects: Effects,
    /// How far the driver's clock has run ahead of ours, which stops while the rank is paused.
    paused: Duration,
    peers: Peers,
    directory: Directory,
    sending: Sending,
    receiving: Receiving,
    warmups: Warmups,
    /// The number of the latest session id.
    last_serial: u64,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Serving,
    Draining,
    ShutDown,
}

impl Phase {
    /// The error with which a new request is refused; `None` while serving.
    fn refusal(self) -> Option<Error> {
        match self {
            Self::Serving => None,
            Self::Draining => Some(error!(Shutdown, "the transceiver is draining, and takes no new request")),
            Self::ShutDown => Some(error!(Shutdown, "the transceiver has shut down")),
        }
    }
}

impl Node {
    /// A rank that introduces itself with `greeting`.
    pub fn new(greeting: Greeting, limits: Limits) -> Self {
        let origin = Origin::of(&greeting);
        Self {
            greeting,
            effects: Effects::new(limits),
            paused: Duration::ZERO,
            peers: Peers::default(),
            directory: Directory::default(),
            sending: Sending::new(origin),
            receiving: Receiving::default(),
            warmups: Warmups::default(),
            last_serial: 0,
            phase: Phase::Serving,
        }
    }

    /// Sets the time of the next input.
    ///
    /// If this rank's own heartbeats are long overdue, its process was paused and could hear nobody. The length of
    /// the pause then counts towards no deadline.
    pub fn at(&mut self, now: Time) -> &mut Self {
        let now = now.saturating_sub(self.paused);
        let latest = self.peers.paused_after(&self.effects).unwrap_or(now);
        self.paused += now.saturating_sub(latest);
        self.effects.now = now.min(latest);
        self
    }

    /// The next thing for the driver to do.
    pub fn next_action(&mut self) -> Option<Action> {
        loop {
            match self.effects.actions.pop_front()? {
                // The connection's `Close` has been handed out already.
                Action::Send(peer, _) if !self.peers.accepts_messages(peer) => {}
                Action::Close(peer) => {
                    self.peers.forget(peer);
                    self.effects.broken.remove(&peer);
                    return Some(Action::Close(peer));
                }
                action => return Some(action),
            }
        }
    }

    /// When [`on_time`](Self::on_time) is next due. It may be early, and then nothing happens.
    pub fn deadline(&self) -> Option<Time> {
        let due = self.sending.deadline().into_iter().chain(self.peers.deadline()).min()?;
        Some(due + self.paused)
    }

    fn next_id(&mut self, key: RequestKey) -> SessionId {
        self.last_serial += 1;
        SessionId::new(key, Serial(self.last_serial))
    }

    /// Tells a receiving session which context ranks to ask, or why its context instance could not be discovered.
    fn route(&mut self, id: SessionId, discovered: Result<()>) {
        let directory = &mut self.directory;
        let peers = &mut self.peers;
        self.receiving.with(id, &mut self.effects, |session, effects| {
            session.route(discovered.and_then(|()| directory.senders(&session.params, peers, effects)));
        });
    }

    fn route_warmups(&mut self, endpoint: &str, discovered: &Result<()>) {
        self.warmups.route(endpoint, &mut self.effects, |params, effects| {
            discovered.clone()?;
            self.directory.senders(params, &mut self.peers, effects)
        });
    }
}

/// The keys of `map`, so that its entries can be changed and removed one by one.
fn keys<K: Copy, V>(map: &BTreeMap<K, V>) -> Vec<K> {
    map.keys().copied().collect()
}
